// Linear, with the norm before it.
//
// Weights depend on nothing, so the fetching warps run ahead of the barriers, by as many slots as
// shared memory holds. A slot is some depths of one strip. Every worker warp takes its own depths
// of each slot, and the warps' sums are added in a fixed order.
#pragma once

#include "team.cuh"

// Each of a slot's rows has a thread to fetch it. The order is that of `multiply_batch`.
DEVICE void fetch_weights(const Arguments& arguments, const Share& share, Cursor& cursor) {
  constexpr int kLanes = kStrip / kFetchingWarps;
  if (lane() >= kLanes) return;
  const int row = (warp() - kWarps) * kLanes + lane();
  Shared& s = shared();
  for (int index = 0; index < arguments.phase_count; ++index) {
    const Phase& phase = arguments.phases[index];
    const int depth = phase.depth;
    const u16* weight = static_cast<const u16*>(phase.weight) + long(row) * depth;
    const Range strips = share.strips(phase.columns);
    for (int first = strips.begin; first < strips.end; first += kBatch) {
      for (int start = 0; start < depth; start += kSlotDepth) {
        for (int strip = first; strip < min(first + kBatch, strips.end); ++strip) {
          s.emptied[cursor.slot].await(cursor.parity ^ 1);
          s.filled[cursor.slot].send(s.slots[cursor.slot][row],
                                     weight + long(strip) * kStrip * depth + start,
                                     2 * min(kSlotDepth, depth - start));
          cursor.advance();
        }
      }
    }
  }
}

// How a Linear's rows get to `Shared::input`: `prepare` comes before the barrier, `load` after it.

struct Kept {  // by the phase before, which had the same
  DEVICE static void prepare(const Phase&) {}
  DEVICE static void load(const Pass&, const Phase&, bool) {}
};

template <int kWidth>
struct Copied {
  DEVICE static void prepare(const Phase&) {}

  DEVICE static void load(const Pass& pass, const Phase& phase, bool is_needed) {
    if (!is_needed) return;
    const u16* x = static_cast<const u16*>(phase.x) + pass.share.first_row * kWidth;
    UNROLL for (int start = 0; start < kRows * kWidth; start += 8 * kWorkers) {
      const int at = start + 8 * thread();
      if (at >= kRows * kWidth) break;
      start_copy(shared().input + at / kWidth * stride_of(kWidth) + at % kWidth * 2, x + at);
    }
    await_copies();
  }
};

// Every block norms its rows for itself, which is quicker than a barrier. If later phases read the
// result, the groups write a few rows of it each.
template <int kWidth, class In, class Out, bool kCentred, u32 kEpsilonBits>
struct Normed {
  DEVICE static void prepare(const Phase& phase) {
    for (int column = 4 * thread(); column < kWidth; column += 4 * kWorkers) {
      start_copy(shared().gain + column, static_cast<const float*>(phase.gain) + column);
      start_copy(shared().shift + column, static_cast<const float*>(phase.shift) + column);
    }
  }

  DEVICE static void load(const Pass& pass, const Phase& phase, bool is_needed) {
    const Share& share = pass.share;
    if (!is_needed && (!phase.normed || share.is_idle() || share.group >= kRows)) return;
    const int row = thread() / kAcross, first = thread() % kAcross * 8;
    const int start = (share.first_row + row) * kWidth;
    const bool writes = phase.normed && row % share.groups == share.group;

    Stored<In, 8> x[kEach] = {};
    UNROLL for (int i = 0; i < kEach; ++i) {
      const int column = first + i * 8 * kAcross;
      if (column < kWidth) x[i] = Stored<In, 8>::at(phase.x, start + column);
    }
    const Floats<2> moments = moments_of(x);
    const float mean = kCentred ? moments[0] : 0, variance = moments[1] - mean * mean;
    const float unit = rsqrtf((variance < 0 ? 0 : variance) + __uint_as_float(kEpsilonBits));
    UNROLL for (int i = 0; i < kEach; ++i) {
      const int column = first + i * 8 * kAcross;
      if (column >= kWidth) break;
      const auto gain = Floats<8>::at(shared().gain, column);
      Floats<8> y = Floats<8>::at(shared().shift, column);
      UNROLL for (int j = 0; j < 8; ++j) y[j] += (x[i][j] - mean) * unit * gain[j];
      store<u16>(shared().input + row * stride_of(kWidth), column, y);
      if (writes) store<Out>(phase.normed, start + column, y);
    }
  }

 private:
  static constexpr int kAcross = kWorkers / kRows;  // threads to a row
  static constexpr int kEach = (kWidth / 8 + kAcross - 1) / kAcross;

  // The means of the row and of its squares.
  DEVICE static Floats<2> moments_of(const Stored<In, 8> (&x)[kEach]) {
    Floats<2> sums = {};
    UNROLL for (int i = 0; i < kEach; ++i) {
      float sum = 0, squares = 0;
      UNROLL for (int j = 0; j < 8; ++j) sum += x[i][j], squares += x[i][j] * x[i][j];
      sums[0] += sum, sums[1] += squares;
    }
    UNROLL for (int k = 0; k < 2; ++k) sums[k] = sum_of<(kAcross < 32 ? kAcross : 32)>(sums[k]);
    if constexpr (kAcross > 32) {
      if (lane() == 0) shared().moments[warp()] = sums;
      meet_workers();
      const Floats<2>* parts = shared().moments + thread() / kAcross * (kAcross / 32);
      sums = {};
      UNROLL for (int i = 0; i < kAcross / 32; ++i) sums[0] += parts[i][0], sums[1] += parts[i][1];
    }
    return {sums[0] * (1.f / kWidth), sums[1] * (1.f / kWidth)};
  }
};

// A norm that no Linear follows.
template <class Input>
DEVICE void norm(Pass& pass, const Phase& phase) {
  Input::prepare(phase);
  pass.grid.wait();
  Input::load(pass, phase, false);
}

// Leaves each warp's sums for the next so many strips in `Shared::sums`.
template <int kDepth>
DEVICE void multiply_batch(Cursor& cursor, int strips) {
  constexpr int kDeepest = kDepth < kSlotDepth ? kDepth : kSlotDepth;
  constexpr int kEach = (kDeepest + kWorkers - 1) / kWorkers;
  Shared& s = shared();
  const int g = lane() / 4, own = 32 * warp() + lane() % 4 * 8;
  float sums[kBatch][4] = {};
  for (int start = 0; start < kDepth; start += kSlotDepth) {
    const int depth = kDepth % kDeepest ? min(kDeepest, kDepth - start) : kDeepest;
    Pairs<4> a[kEach][2] = {};
    UNROLL for (int i = 0; i < kEach; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = g + 8 * half, at = own + i * kWorkers;
        if (row >= kRows || at >= depth) continue;
        a[i][half] = Pairs<4>::at(s.input + row * stride_of(kDepth) + 2 * (start + at), 0);
      }
    }
    UNROLL for (int strip = 0; strip < kBatch; ++strip) {
      if (strip >= strips) break;
      s.filled[cursor.slot].await(cursor.parity);
      Pairs<4> b[kEach] = {};
      UNROLL for (int i = 0; i < kEach; ++i) {
        const int at = own + i * kWorkers;
        if (at < depth) b[i] = Pairs<4>::at(s.slots[cursor.slot][g] + 2 * at, 0);
      }
      UNROLL for (int i = 0; i < kEach; ++i) multiply(sums[strip], a[i], b[i]);
      meet_warp();
      if (lane() == 0) s.emptied[cursor.slot].arrive();
      cursor.advance();
    }
  }
  UNROLL for (int strip = 0; strip < kBatch; ++strip) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (strip >= strips || g + 8 * half >= kRows) continue;
      s.sums[strip][warp()][32 * half + lane()] = {sums[strip][2 * half], sums[strip][2 * half + 1]};
    }
  }
}

// The type of a gate or a residual that is not there.
struct None {};

template <class T>
DEVICE auto pair_at(const void* array, int index, bool is_wanted) {
  if constexpr (sizeof(T) == sizeof(None)) {
    return None{};
  } else {
    return is_wanted ? Stored<T, 2>::at(array, index) : Stored<T, 2>{};
  }
}

DEVICE float either(None, int, float otherwise) { return otherwise; }

template <class T>
DEVICE float either(const Stored<T, 2>& pair, int i, float) {
  return pair[i];
}

// A thread finishes two columns of one row. It has the same in any Linear of this many columns, so
// a gate needs no barrier.
template <class Input, int kDepth, int kColumns, Activation kActivation, class Out, class Bias,
          class Gate, class Residual>
DEVICE void linear(Pass& pass, const Phase& phase) {
  const Range strips = pass.share.strips(kColumns);
  const int strip = thread() / 64, place = thread() % 64, row = pass.share.first_row + place / 4;
  Input::prepare(phase);
  int first = strips.begin;
  do {
    const int column = (first + strip) * kStrip + place % 4 * 2, at = row * kColumns + column;
    const bool finishes = first + strip < strips.end && place / 4 < kRows && row < pass.rows;
    const auto bias = pair_at<Bias>(phase.bias, column, finishes);
    pass.grid.wait();
    const auto gate = pair_at<Gate>(phase.gate, at, finishes);
    const auto residual = pair_at<Residual>(phase.residual, at, finishes);
    if (first == strips.begin) Input::load(pass, phase, first < strips.end);
    if (first == strips.end) return;
    meet_workers();
    multiply_batch<kDepth>(pass.cursor, strips.end - first);
    meet_workers();
    if (!finishes) continue;
    Floats<2> y = {};
    UNROLL for (int i = 0; i < kWarps; ++i) {
      const Floats<2> part = shared().sums[strip][i][place];
      y[0] += part[0], y[1] += part[1];
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      y[i] = activate<kActivation>(y[i] + bias[i]) * either(gate, i, 1) + either(residual, i, 0);
    }
    store<Out>(phase.out, at, y);
  } while ((first += kBatch) < strips.end);
}
