// Where offline work stops for online work. Kernels call `give_way` before each row, and each pass
// over a panel, which is at most some tens of microseconds of work. No tile holds anything there.
#pragma once

#include <sched.h>
#include <time.h>

#include "tiles.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr uint64_t kTicksBetweenYields = 200'000;  // about 0.1 ms

// About two to the nanosecond.
CROSSLANE_INLINE uint64_t ticks() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#else
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 2 * (time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec);
#endif
}

// With the tiles released, a switch to the query's thread has 8 KiB less to save.
__attribute__((noinline, cold)) inline void wait_at(const Stop& stop) {
  tiles::release();
  stop.pass(stop.gate);
  tiles::configure();
}

CROSSLANE_INLINE void give_way(const Stop* stop) {
  if (!stop) return;
  if (__atomic_load_n(stop->word, __ATOMIC_RELAXED)) wait_at(*stop);
  // Now and then Linux picks an idle-class thread ahead of a query's, and leaves it the core until
  // the next tick, up to 4 ms later. A yield makes it choose again.
  if (ticks() - stop->yielded_at > kTicksBetweenYields) {
    sched_yield();
    stop->yielded_at = ticks();
  }
}

}  // namespace crosslane::CROSSLANE_ISA
