#include "threads.hpp"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

namespace crosslane {
namespace {

std::atomic<int> forks;
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

// The process's mask may have narrowed since the pool was made, as in a forked child.
CpuSet::CpuSet(const std::vector<int>& cpus) {
  cpu_set_t allowed;
  CPU_ZERO(&set_);
  if (sched_getaffinity(getpid(), sizeof allowed, &allowed)) return;
  for (int cpu : cpus) {
    if (cpu < CPU_SETSIZE && CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &set_);
  }
}

void settle_thread(const std::vector<int>& cpus) {
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  CpuSet(cpus).enter();
}

int fork_count() { return forks; }

}  // namespace crosslane
