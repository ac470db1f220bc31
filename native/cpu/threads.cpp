#include "threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

namespace crosslane {
namespace {

std::atomic<int> forks;
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { ++forks; });

void stay_within([[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  // The process's mask may have narrowed since the pool was made, as in a forked child.
  cpu_set_t allowed, set;
  if (sched_getaffinity(getpid(), sizeof allowed, &allowed)) return;
  CPU_ZERO(&set);
  for (int cpu : cpus) {
    if (cpu < CPU_SETSIZE && CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &set);
  }
  sched_setaffinity(0, sizeof set, &set);  // if empty or refused, the thread stays as it is
#endif
}

}  // namespace

void settle_thread(const std::vector<int>& cpus) {
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  stay_within(cpus);
}

int fork_count() { return forks; }

}  // namespace crosslane
