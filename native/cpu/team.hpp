// Threads that go through steps together, each step cut into one part for each seat.
//
// A step ends when its parts are done, not when every thread has arrived. A thread takes its own
// part first, which keeps its weights in its cache. If another part is still unclaimed a moment
// later, it takes that too. So nobody waits for a thread that is still waking.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "thread_pool.hpp"

namespace crosslane {

class Team {
 public:
  explicit Team(int seats) : parts_(seats) {}

  int size() const { return parts_.size(); }

  // Every member calls this for steps 0, 1, 2 and so on. It returns once the step is done. While it
  // waits it calls `idle`, which returns whether it found a little work to do.
  void step(int index, int seat, auto work, auto idle) {
    auto attempt = [&](int part) {
      auto& [claimed, done] = parts_[part];
      int expected = index;
      if (claimed.load(std::memory_order_relaxed) != index) return;
      if (!claimed.compare_exchange_strong(expected, index + 1, std::memory_order_relaxed)) return;
      work(part);
      done.store(index + 1, std::memory_order_release);
    };

    attempt(seat);
    const int seats = size();
    for (int spins = 0; slowest() <= index; ++spins) {
      if (spins == kSpinsBeforeTaking) {
        for (int i = 1; i < seats; ++i) {
          const int part = (seat + i) % seats;
          if (parts_[part].done.load(std::memory_order_relaxed) <= index) attempt(part);
        }
      }
      if (idle()) continue;
      spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
    }
  }

 private:
  static constexpr int kSpinsBeforeTaking = 64, kSpinsBeforeYield = 2000;

  // Counts of steps. Every member watches the second, so a claim there would wait for them all.
  struct Part {
    alignas(kUnshared) std::atomic<int> claimed = 0;
    alignas(kUnshared) std::atomic<int> done = 0;
  };

  // With no early exit, the cache misses overlap.
  int slowest() const {
    int least = INT32_MAX;
    for (const Part& part : parts_) {
      least = std::min(least, part.done.load(std::memory_order_acquire));
    }
    return least;
  }

  std::vector<Part> parts_;
};

}  // namespace crosslane
