// Where offline work stops for online work. Kernels call `give_way` before each row, and each pass
// over a panel, which is at most some tens of microseconds of work. No tile holds anything there.
#pragma once

#include "tiles.hpp"

namespace crosslane::CROSSLANE_ISA {

// With the tiles released, a switch to the query's thread has 8 KiB less to save.
__attribute__((noinline, cold)) inline void wait_at(const Stop& stop) {
  tiles::release();
  stop.pass(stop.gate);
  tiles::configure();
}

CROSSLANE_INLINE void give_way(const Stop* stop) {
  if (stop && __atomic_load_n(stop->word, __ATOMIC_RELAXED)) wait_at(*stop);
}

}  // namespace crosslane::CROSSLANE_ISA
