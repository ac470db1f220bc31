// What the online and offline pools have in common.
#pragma once

#include <sched.h>

#include <atomic>
#include <memory>
#include <vector>

namespace crosslane {

// Those of some CPUs that the process may use, when this is made.
class CpuSet {
 public:
  explicit CpuSet(const std::vector<int>& cpus);

  // Keeps the calling thread within them. If there are none, or it is refused, it stays as it is.
  void enter() const { sched_setaffinity(0, sizeof set_, &set_); }

 private:
  cpu_set_t set_;
};

// A pool's thread calls this first. It leaves the process's signals to other threads, and keeps
// this one within `cpus`.
void settle_thread(const std::vector<int>& cpus);

int fork_count();

// Threads do not survive a fork, and locks may be left held. A child abandons the T that has them,
// and makes another.
template <class T>
class PerProcess {
 public:
  PerProcess() : current_(new Stamped) {}
  ~PerProcess() {
    if (current_.load()->fork == fork_count()) delete current_;
  }

  T& get() {
    Stamped* current = current_;
    if (current->fork != fork_count()) {
      auto fresh = std::make_unique<Stamped>();
      if (current_.compare_exchange_strong(current, fresh.get())) current = fresh.release();
    }
    return current->value;
  }

 private:
  struct Stamped {
    const int fork = fork_count();
    T value;
  };

  std::atomic<Stamped*> current_;
};

}  // namespace crosslane
