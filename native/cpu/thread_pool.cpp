#include "thread_pool.hpp"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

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

void pin([[maybe_unused]] int cpu) {
#if defined(__linux__)
  if (cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  // The mask may have narrowed since the pool was made, as in a forked child.
  if (sched_getaffinity(0, sizeof set, &set) || !CPU_ISSET(cpu, &set)) return;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);  // if refused, the thread just stays unpinned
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
  explicit Worker(int seat, int cpu) : thread_([=, this] { serve(seat, cpu); }) {}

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

  void serve(int seat, int cpu) {
    sigset_t all;  // leave the process's signals to its own threads, and keep only faults
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    if (cpu >= 0) pin(cpu);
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
  const int here = std::find(cpus_.begin(), cpus_.end(), current_cpu()) - cpus_.begin();
  const int own = std::min(here, seats - 1);

  crew.workers.resize(size_);
  for (int seat = 0; seat < seats; ++seat) {
    if (seat == own || crew.workers[seat]) continue;
    crew.workers[seat] = std::make_unique<Worker>(seat, cpus_.empty() ? -1 : cpus_[seat]);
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
