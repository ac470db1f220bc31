#include "thread_pool.hpp"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace crosslane {
namespace {

// Long enough to span the tokenizing between two queries that come back to back.
constexpr std::chrono::microseconds kSpinTime(300);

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

int current_cpu() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

class alignas(kUnshared) Worker {
 public:
  Worker(int seat, std::vector<int> cpus) : thread_([=, this] { serve(seat, cpus); }) {}

  ~Worker() {
    signal(kQuit);
    thread_.join();
  }

  void offer(const ThreadPool::Job& job) {
    job_ = &job;
    signal(kOffered);
  }

  // Take back an offer that is still open, or else wait for the job to end.
  void withdraw() {
    State offered = kOffered;
    if (state_.compare_exchange_strong(offered, kIdle)) return;
    for (int spins = 0; state_.load(std::memory_order_acquire) != kIdle; ++spins) {
      spins < 1000 ? relax() : std::this_thread::yield();
    }
  }

 private:
  enum State { kIdle, kOffered, kWorking, kQuit };

  void signal(State state) {
    state_ = state;
    if (!asleep_) return;
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_one();
  }

  void await_signal() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; state_.load(std::memory_order_relaxed) == kIdle; ++spins) {
      relax();
      if (spins % 32 || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      asleep_ = true;
      if (state_ == kIdle) wake_.wait(lock);
      asleep_ = false;
      return;
    }
  }

  void serve(int seat, const std::vector<int>& cpus) {
    sigset_t all;  // leave the process's signals to its own threads, and keep only faults
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    stay_within(cpus);
    while (true) {
      await_signal();
      State seen = kOffered;
      if (state_.compare_exchange_strong(seen, kWorking)) {
        (*job_)(seat);
        state_.store(kIdle, std::memory_order_release);
      } else if (seen == kQuit) {
        return;
      }
    }
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<bool> asleep_ = false;
  const ThreadPool::Job* job_ = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;  // last, so that the rest exists when it starts
};

}  // namespace

// Threads do not survive a fork, and locks may be left held. A child abandons the whole crew.
struct ThreadPool::Crew {
  const int fork = forks;
  std::mutex turn;
  std::vector<std::unique_ptr<Worker>> workers;  // by seat, started on first use
};

ThreadPool::ThreadPool(int size, std::vector<int> cpus)
    : size_(size), cpus_(std::move(cpus)), crew_(new Crew) {}

ThreadPool::~ThreadPool() {
  if (crew_.load()->fork == forks) delete crew_;
}

ThreadPool::Crew& ThreadPool::crew() {
  Crew* crew = crew_;
  if (crew->fork != forks) {
    auto fresh = std::make_unique<Crew>();
    if (crew_.compare_exchange_strong(crew, fresh.get())) crew = fresh.release();
  }
  return *crew;
}

void ThreadPool::run(int seats, const Job& job) {
  Crew& crew = this->crew();
  std::lock_guard turn(crew.turn);

  // The caller sits in for the thread that is pinned where it runs, so the two never compete.
  const bool pinned = int(cpus_.size()) == size_;
  const int here =
      pinned ? std::find(cpus_.begin(), cpus_.end(), current_cpu()) - cpus_.begin() : 0;
  const int own = std::min(here, seats - 1);

  crew.workers.resize(size_);
  for (int seat = 0; seat < seats; ++seat) {
    if (seat == own || crew.workers[seat]) continue;
    crew.workers[seat] = std::make_unique<Worker>(seat, pinned ? std::vector{cpus_[seat]} : cpus_);
  }
  for (int seat = 0; seat < seats; ++seat) {
    if (seat != own) crew.workers[seat]->offer(job);
  }
  job(own);
  for (int seat = 0; seat < seats; ++seat) {
    if (seat != own) crew.workers[seat]->withdraw();
  }
}

}  // namespace crosslane
