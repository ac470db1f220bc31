#include "thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "../clock.hpp"

namespace crosslane {
namespace {

// Long enough to span the tokenizing between two queries that come back to back.
constexpr double kSpinTime = 300e-6;
constexpr double kTurnSpinTime = 2e-3;
constexpr double kAcceptTime = 20e-6;  // within which a thread that is standing by takes a job
constexpr double kWakeTime = 150e-6;   // and one that is asleep
constexpr int kLinesAtOnce = 64;       // of a drill, between two looks for a job
constexpr int kLooksBetweenYields = 32;

int current_cpu() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return -1;
#endif
}

struct Standby {
  std::shared_ptr<const Drill> current() {
    if (now() >= until) return nullptr;
    std::lock_guard lock(mutex);
    return drill && !drill->is_off() ? drill : nullptr;
  }

  std::atomic<double> until = 0;
  std::mutex mutex;
  std::shared_ptr<const Drill> drill;
};

class alignas(kUnshared) Worker {
 public:
  Worker(int seat, std::vector<int> cpus, Standby& standby)
      : standby_(standby), thread_([=, this] { serve(seat, cpus); }) {}

  ~Worker() {
    signal(kQuit);
    thread_.join();
  }

  void offer(const ThreadPool::Job& job, int seat) {
    job_ = &job, seat_ = seat;
    signal(kOffered);
  }

  bool is_awake() const { return !asleep_; }

  // Take back an offer that is still open after `patience`, or else wait for the job to end.
  // Returns whether the job was run.
  bool withdraw(double patience = 0) {
    if (patience) {
      for (const double until = now() + patience; state_ == kOffered && now() < until;) relax();
    }
    State offered = kOffered;
    if (state_.compare_exchange_strong(offered, kIdle)) return false;
    for (int spins = 0; state_.load(std::memory_order_acquire) != kIdle; ++spins) {
      spins < 1000 ? relax() : std::this_thread::yield();
    }
    return true;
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

  bool idle() const { return state_.load(std::memory_order_relaxed) == kIdle; }

  void await_signal(int seat) {
    const double deadline = now() + kSpinTime;
    for (int spins = 1; idle(); ++spins) {
      relax();
      if (spins % 32 || now() < deadline) continue;
      if (auto drill = standby_.current(); drill && size_t(seat) < drill->weights.size()) {
        go_through(*drill, seat);
        continue;
      }
      std::unique_lock lock(mutex_);
      asleep_ = true;
      if (state_ == kIdle) wake_.wait(lock);
      asleep_ = false;
      return;
    }
  }

  // It yields often, so that any other thread that wants this CPU gets it.
  void go_through(const Drill& drill, int seat) const {
    int looks = 0;
    for (auto [at, end] : drill.weights[seat]) {
      while (at < end && idle()) {
        for (int i = 0; i < kLinesAtOnce; ++i, at += kLine) __builtin_prefetch(at, 0, 2);
        drill.exercise();
        if (++looks % kLooksBetweenYields == 0) std::this_thread::yield();
      }
    }
  }

  void serve(int seat, const std::vector<int>& cpus) {
    settle_thread(cpus);
    while (true) {
      await_signal(seat);
      State seen = kOffered;
      if (state_.compare_exchange_strong(seen, kWorking)) {
        (*job_)(seat_);
        state_.store(kIdle, std::memory_order_release);
      } else if (seen == kQuit) {
        return;
      }
    }
  }

  std::atomic<State> state_ = kIdle;
  std::atomic<bool> asleep_ = false;
  const ThreadPool::Job* job_ = nullptr;
  int seat_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  Standby& standby_;
  std::thread thread_;  // last, so that the rest exists when it starts
};

}  // namespace

struct ThreadPool::Crew {
  std::mutex turn;
  Standby standby;
  std::vector<std::unique_ptr<Worker>> workers;  // by seat, started on first use
};

ThreadPool::ThreadPool(int size, std::vector<int> cpus) : size_(size), cpus_(std::move(cpus)) {}

ThreadPool::~ThreadPool() = default;

std::unique_lock<std::mutex> ThreadPool::take_turn(bool spin) {
  if (!spin) return std::unique_lock(crew_.get().turn);
  std::unique_lock lock(crew_.get().turn, std::try_to_lock);
  for (const double until = lock ? 0 : now() + kTurnSpinTime; !lock;) {
    std::this_thread::yield();
    now() < until ? void(lock.try_lock()) : lock.lock();
  }
  return lock;
}

void ThreadPool::stand_by(double seconds, std::shared_ptr<const Drill> drill) {
  Standby& standby = crew_.get().standby;
  std::lock_guard lock(standby.mutex);
  standby.drill = std::move(drill);
  standby.until = now() + seconds;
}

void ThreadPool::run(int seats, const Job& job, bool fills_caches) {
  Crew& crew = crew_.get();

  // The caller sits in for the thread that is pinned where it runs, so the two never compete.
  const bool pinned = int(cpus_.size()) == size_;
  const int here =
      pinned ? std::find(cpus_.begin(), cpus_.end(), current_cpu()) - cpus_.begin() : 0;
  const int own = std::min(here, seats - 1);

  crew.workers.resize(size_);
  auto start = [&](int index) -> Worker& {
    auto& worker = crew.workers[index];
    if (!worker) {
      worker =
          std::make_unique<Worker>(index, pinned ? std::vector{cpus_[index]} : cpus_, crew.standby);
    }
    return *worker;
  };

  // It leaves even that seat to a deputy that can keep the weights in its cache: one that has been
  // standing by on another CPU, or a spare one when jobs come back to back.
  const bool stands_by = bool(crew.standby.current());
  const Worker* mate = seats > 1 ? crew.workers[own ? 0 : 1].get() : nullptr;
  const bool uses_spare = fills_caches && pinned && seats < size_ && mate && mate->is_awake();
  const bool has_deputy = stands_by ? here >= seats : uses_spare;
  Worker* deputy = has_deputy ? &start(here >= seats ? own : seats) : nullptr;

  for (int seat = 0; seat < seats; ++seat) {
    if (seat != own) start(seat);
  }
  if (deputy) deputy->offer(job, own);
  for (int seat = 0; seat < seats; ++seat) {
    if (seat != own) crew.workers[seat]->offer(job, seat);
  }
  if (!deputy || !deputy->withdraw(stands_by ? kAcceptTime : kWakeTime)) job(own);
  for (int seat = 0; seat < seats; ++seat) {
    if (seat != own) crew.workers[seat]->withdraw();
  }
}

}  // namespace crosslane
