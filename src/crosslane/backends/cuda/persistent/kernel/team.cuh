// What the kernel is given, and how its blocks keep in step.
#pragma once

#include "numbers.cuh"

// A block has workers, and after them warps that only fetch weights.
constexpr int kWarps = 8, kWorkers = 32 * kWarps, kThreads = kWorkers + 32 * kFetchingWarps;
constexpr int kStrip = 8;  // columns of a Linear's result, which are rows of its weights
constexpr int kBatch = 4;  // strips whose sums a block holds at once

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
  Ring* ring;                // only in resident mode
  const u64* wanted_until;  // in the gate's page
  int phase_count, rows, field_words;
  int tokens, offsets, tiles, tiles_stride, slots, picks, pages;  // where each is in the fields
};

struct Shared {
  char slots[kSlots][kStrip][stride_of(kSlotDepth)];
  char input[kInputBytes];
  float gain[kNormWidth], shift[kNormWidth];
  Floats<2> sums[kBatch][kWarps][kRows * 4];
  Floats<2> moments[kWarps];
  Signal filled[kSlots], emptied[kSlots];
  u64 order;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE int warp() { return thread() / 32; }
DEVICE int lane() { return thread() % 32; }
DEVICE void meet_workers() { meet<1, kWorkers>(); }
DEVICE void meet_block() { meet<0, kThreads>(); }

// For work that is dealt out by the warp. Neighbours are in different blocks.
DEVICE int warp_in_grid() { return warp() * blocks() + block(); }
DEVICE int warps_in_grid() { return kWarps * blocks(); }

// The barrier of all the workers. It is in two halves, so that a phase can start its loads between
// them. Every block must be on an SM at once, which a cooperative launch promises.
class Grid {
 public:
  DEVICE explicit Grid(u32* barrier) : arrivals_(barrier), awaited_(barrier[32]) {}

  template <bool kWroteToHost = false>
  DEVICE void arrive() {
    meet_workers();
    if (thread() == 0) {
      if (kWroteToHost) fence_with_host();
      count_up(arrivals_);
    }
    awaited_ += blocks();
    is_open_ = true;
  }

  // It also waits for the block's copies. Thread 0 is still in its fence, so another one looks.
  DEVICE void wait() {
    if (!is_open_) return;
    if (thread() == 32) {
      while (int(acquire(arrivals_) - awaited_) < 0) continue;
    }
    await_copies();
    meet_workers();
    is_open_ = false;
  }

  // Call it after a `wait`, by when every block has read the last launch's.
  DEVICE void note_for_next_launch() const {
    if (block() == 0 && thread() == 0) arrivals_[32] = awaited_;
  }

 private:
  u32* const arrivals_;
  u32 awaited_;
  bool is_open_ = false;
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
  DEVICE void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }

  int slot = 0;
  u32 parity = 0;
};

// One forward pass, as a worker sees it.
struct Pass {
  DEVICE int field(int index) const { return arguments.fields[index]; }

  const Arguments& arguments;
  Grid& grid;
  Cursor& cursor;
  const int* source;
  int rows;
  Share share;
};

enum Count { kTokens, kSequences, kTiles, kPoolFrom, kPicks };  // the first of the fields
