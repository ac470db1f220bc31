// Where a Linear finds its rows. Each is made before the barrier, and loaded after it.
#pragma once

#include "team.cuh"

// Of a lane's first eight in a slot. Its row is g, and `at` counts from both.
DEVICE int own_depth() {
  return 32 * warp() + lane() % 4 * 8;
}

// As they lie in the arena.
template <int kWidth>
class Plain {
 public:
  DEVICE Plain(const Pass& pass, const Phase& phase, bool)
      : x_(static_cast<const u16*>(phase.x) + (pass.share.first_row + lane() / 4) * kWidth +
           own_depth()) {}

  DEVICE void load() const {}
  DEVICE Pairs<4> at(int row, int depth) const {
    return Pairs<4>::at(x_ + (row * kWidth + depth), 0);
  }

 private:
  const u16* x_;
};

// In shared memory, where the phase before left them.
template <int kWidth>
struct Kept {
  Kept() = default;
  DEVICE Kept(const Pass&, const Phase&, bool) {}

  DEVICE void load() const { meet_workers(); }  // its sums have been read

  DEVICE Pairs<4> at(int row, int depth) const {
    const char* own = shared().input + lane() / 4 * stride_of(kWidth) + 2 * own_depth();
    return Pairs<4>::at(own + (row * stride_of(kWidth) + 2 * depth), 0);
  }
};

// Every block norms its rows for itself, which is quicker than a barrier. If later phases read the
// result, the groups write a few rows of it each. A thread has some columns of two rows.
template <int kWidth, class In, class Out, bool kCentred, u32 kEpsilonBits>
class Normed : public Kept<kWidth> {
 public:
  DEVICE Normed(const Pass& pass, const Phase& phase, bool is_needed) {
    const Share& share = pass.share;
    const int start = (share.first_row + row()) * kWidth + column(0);
    const bool has_rows = phase.normed && !share.is_idle() && share.group < kRows / 2;
    is_needed_ = is_needed || has_rows, x_ = static_cast<const In*>(phase.x) + start;
    const bool writes = has_rows && row() / 2 % share.groups == share.group;
    out_ = writes ? static_cast<Out*>(phase.normed) + start : nullptr;
    UNROLL for (int i = 0; i < kEach; ++i) {
      gain_[i] = shift_[i] = {};
      if (!is_needed_ || !has(i)) continue;
      gain_[i] = Floats<4>::at(phase.gain, column(i));
      shift_[i] = Floats<4>::at(phase.shift, column(i));
    }
  }

  DEVICE void load() const {
    if (!is_needed_) return;
    Stored<In, 4> x[2][kEach] = {};
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int i = 0; i < kEach; ++i) {
        if (has(i)) x[r][i] = Stored<In, 4>::at(x_, r * kWidth + 4 * kAcross * i);
      }
    }
    const Floats<4> sums = sums_of(x);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float mean = sums[r] * (1.f / kWidth);
      const float variance = sums[2 + r] * (1.f / kWidth) - mean * mean;
      const float unit = rsqrtf((variance < 0 ? 0 : variance) + __uint_as_float(kEpsilonBits));
      UNROLL for (int i = 0; i < kEach; ++i) {
        if (!has(i)) break;
        Floats<4> y;
        UNROLL for (int j = 0; j < 4; ++j) {
          y[j] = (x[r][i][j] * unit - mean * unit) * gain_[i][j] + shift_[i][j];
        }
        store<u16>(shared().input + (row() + r) * stride_of(kWidth), column(i), y);
        if (out_) store<Out>(out_, r * kWidth + 4 * kAcross * i, y);
      }
    }
    meet_workers();
  }

 private:
  static constexpr int kAcross = 2 * kWorkers / kRows;  // threads to a pair of rows
  static constexpr int kEach = (kWidth / 4 + kAcross - 1) / kAcross;
  static_assert(kAcross == 32 || kAcross == kWorkers);

  DEVICE static int row() { return thread() / kAcross * 2; }
  DEVICE static int column(int i) { return 4 * (i * kAcross + thread() % kAcross); }
  DEVICE static bool has(int i) { return 4 * (i + 1) * kAcross <= kWidth || column(i) < kWidth; }

  // Of each row, or zero if it is not centred, and then of their squares.
  DEVICE static Floats<4> sums_of(const Stored<In, 4> (&x)[2][kEach]) {
    Floats<4> sums = {};
    UNROLL for (int i = 0; i < 4 * kEach; ++i) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const float each = x[r][i / 4][i % 4];
        if (kCentred) sums[r] += each;
        sums[2 + r] += each * each;
      }
    }
    UNROLL for (int k = kCentred ? 0 : 2; k < 4; ++k) sums[k] = sum_of<32>(sums[k]);
    if constexpr (kAcross > 32) {
      if (lane() == 0) shared().moments[warp()] = sums;
      meet_workers();
      sums = {};
      UNROLL for (int i = 0; i < kWarps; ++i) {
        const Floats<4> part = shared().moments[i];
        UNROLL for (int k = kCentred ? 0 : 2; k < 4; ++k) sums[k] += part[k];
      }
    }
    return sums;
  }

  bool is_needed_;
  const In* x_;
  Out* out_;
  Floats<4> gain_[kEach], shift_[kEach];
};

// A norm that no Linear follows.
template <class Input>
DEVICE void norm(Pass& pass, const Phase& phase) {
  const Input input(pass, phase, false);
  pass.grid.wait();
  input.load();
}
