// A pool of threads that spin briefly for the next job, and then sleep.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "steps.hpp"
#include "threads.hpp"

namespace crosslane {

// Two cache lines, since Intel's cores fetch them in pairs.
constexpr size_t kUnshared = 128;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// What an idle team does so that its next query runs as fast as one that follows another.
struct Drill {
  // By seat. They are only prefetched, so they may be gone.
  std::vector<std::vector<Bytes>> weights;
  void (*exercise)();
  std::function<bool()> is_off;  // while offline work wants the idle time
};

class ThreadPool {
 public:
  using Job = std::function<void(int seat)>;

  // If `cpus` names one for each thread, they are pinned. Otherwise they stay within any it names.
  ThreadPool(int size, std::vector<int> cpus);
  ~ThreadPool();

  int size() const { return size_; }

  // It may spin a while first: behind a query, the wait is shorter than a thread takes to wake.
  std::unique_lock<std::mutex> take_turn(bool spin);

  // Offer `job` to seats 0 to `seats` - 1. The caller takes one seat itself, and never waits for a
  // sleeping thread: one that wakes after the caller has finished does not run the job at all. So
  // a job must get done whichever seats turn up. The caller holds the turn.
  //
  // A job `fills_caches` if what the caller does between two would evict its seat's weights. A
  // spare thread may then have that seat, and is given a moment to wake while the others work.
  void run(int seats, const Job& job, bool fills_caches = false);

  // For so long, threads that would sleep after a job go through the drill instead.
  void stand_by(double seconds, std::shared_ptr<const Drill> drill);

 private:
  struct Crew;

  const int size_;
  const std::vector<int> cpus_;
  PerProcess<Crew> crew_;
};

}  // namespace crosslane
