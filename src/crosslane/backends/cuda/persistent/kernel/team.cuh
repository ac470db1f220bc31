// What the kernel is given, and how its blocks keep in step.
#pragma once

#include "numbers.cuh"

// A block has workers, then warps that fetch weights, one that keeps the barrier, and a spare.
constexpr int kWarps = 8, kFetchingWarps = 2, kKeepingWarp = kWarps + kFetchingWarps;
constexpr int kWorkers = 32 * kWarps, kThreads = kWorkers + 128;
constexpr int kStrip = 8;  // columns of a Linear's result, which are rows of its weights
constexpr int kBatch = 4;  // slots that a worker has in its registers at once

// The bytes of a row in shared memory, such that two neighbours have no bank in common.
constexpr int stride_of(int depth) { return 2 * depth + (depth % 64 ? 0 : 64); }

// One op, or a few that are fused. `kernel.py` has this and Arguments again.
struct Phase {
  int kind;            // which case of `run_phase`
  int ends_stage;      // the next phase reads what other blocks have written
  int columns, depth;  // of `weight`, if that is to be fetched
  void *out, *normed, *cache;
  const void *x, *weight, *bias, *gate, *residual, *gain, *shift;
};

struct Ring;

struct Arguments {
  const Phase* phases;
  u32* barrier;  // the arrivals so far. Then, 128 bytes apart: those before this launch, an order.
  int* fields;   // as `staging.py` and `paging.py` draw them, on the device
  const int* sources[2];  // the fields in each port
  float* sinks[2];
  Ring* ring;               // only in resident mode
  const u64* wanted_until;  // in the gate's page
  const u32* online_launches;
  int phase_count, stage_count, rows, field_words;
  int tokens, offsets, tiles, tiles_stride, slots, picks, pages;  // where each is in the fields
};

struct Shared {
  char slots[kSlots][kStrip][stride_of(kSlotDepth)];
  char input[kInputBytes];
  Floats<2> sums[kBatch][kWarps][kRows * 4];
  Floats<4> moments[kWarps];
  int ids[3 * kRows + 1];
  Signal filled[kSlots], emptied[kSlots];
  u64 order;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE int warp() { return thread() >> 5; }
DEVICE int lane() { return thread() & 31; }
DEVICE void meet_workers() { meet<1, kWorkers>(); }
DEVICE void meet_block() { meet<0, kThreads>(); }

// For work that is dealt out by the warp. Neighbours are in different blocks.
DEVICE int warp_in_grid() {
  return warp() * blocks() + block();
}
DEVICE int warps_in_grid() { return kWarps * blocks(); }

// The barrier of the whole grid, to a worker. It is in two halves, so that a phase can start its
// loads between them.
class Grid {
 public:
  DEVICE void arrive() { call_at<2, kWorkers + 32>(), is_open_ = true; }

  DEVICE void wait() {
    if (is_open_) meet<3, kWorkers + 32>();
    is_open_ = false;
  }

 private:
  bool is_open_ = false;
};

// The warp that stands for its block at that barrier, so that no worker sits out a fence. Every
// block must be on an SM at once, which a cooperative launch promises.
class Keeper {
 public:
  DEVICE explicit Keeper(u32* barrier) : arrivals_(barrier), awaited_(barrier[32]) {}

  DEVICE void await_workers() const { meet<2, kWorkers + 32>(); }
  DEVICE void release_workers() const { call_at<3, kWorkers + 32>(); }

  DEVICE void await_grid() {
    awaited_ += blocks();
    if (lane() == 0) {
      count_up(arrivals_);
      while (int(acquire(arrivals_) - awaited_) < 0) continue;
    }
    meet_warp();
  }

  // After a barrier, by when every block has read the last launch's.
  DEVICE void note_for_next_launch() const {
    if (block() == 0 && lane() == 0) arrivals_[32] = awaited_;
  }

 private:
  u32* const arrivals_;
  u32 awaited_;
};

struct Range {
  int begin, end;
};

// A block's part of every Linear: kRows rows, and one group's run of strips.
struct Share {
  DEVICE explicit Share(int rows) {
    const int tiles = (rows + kRows - 1) / kRows;
    first_row = block() % tiles * kRows, group = block() / tiles, groups = blocks() / tiles;
  }

  DEVICE bool is_idle() const { return group >= groups; }

  DEVICE Range strips(int columns) const {
    if (is_idle()) return {0, 0};
    const u32 count = columns / kStrip;
    return {int(count * group / groups), int(count * (group + 1) / groups)};
  }

  int first_row, group, groups;
};

// A place in the ring of slots that the weights come through.
struct Cursor {
  // By at most a lap.
  DEVICE Cursor operator+(int count) const {
    return slot + count < kSlots ? Cursor{slot + count, parity}
                                 : Cursor{slot + count - kSlots, parity ^ 1};
  }

  int slot = 0;
  u32 parity = 0;
};

// One forward pass, as a worker sees it.
struct Pass {
  DEVICE int field(int index) const { return arguments.fields[index]; }

  const Arguments& arguments;
  Cursor& cursor;
  const int* source;
  int rows;
  Share share;
  Grid grid;
};

enum Count { kTokens, kSequences, kTiles, kPoolFrom, kPicks };  // the first of the fields
