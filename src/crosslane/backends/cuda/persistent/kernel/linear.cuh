// Linear, with the norm before it.
//
// Weights depend on nothing, so the fetching warps run ahead of the barriers, by as many slots as
// shared memory holds, and a worker has its first slots in registers before its input exists. A
// slot is some depths of one strip. Every worker warp takes its own depths of each slot, and the
// warps' sums are added in a fixed order.
#pragma once

#include "inputs.cuh"

// Each of a slot's rows has a thread to fetch it. More than kInFlight slots on their way would only
// lengthen the queues that the barriers and the inputs wait in.
DEVICE void fetch_weights(const Arguments& arguments, const Share& share, Cursor& cursor) {
  constexpr int kLanes = kStrip / kFetchingWarps;
  if (lane() >= kLanes || warp() > kKeepingWarp) return;
  const int row = (warp() - kWarps) * kLanes + lane();
  Shared& s = shared();
  for (int index = 0; index < arguments.phase_count; ++index) {
    const Phase& phase = arguments.phases[index];
    const int depth = phase.depth;
    const Range strips = share.strips(phase.columns);
    const u16* from =
        static_cast<const u16*>(phase.weight) + long(strips.begin * kStrip + row) * depth;
    for (int strip = strips.begin; strip < strips.end; ++strip, from += kStrip * depth) {
      for (int start = 0; start < depth; start += kSlotDepth, cursor = cursor + 1) {
        const Cursor earlier = cursor + (kSlots - kInFlight);  // but for the lap
        s.filled[earlier.slot].await(earlier.parity ^ 1);
        s.emptied[cursor.slot].await(cursor.parity ^ 1);
        const int bytes = 2 * min(kSlotDepth, depth - start);
        s.filled[cursor.slot].send(s.slots[cursor.slot][row], from + start, bytes);
      }
    }
  }
}

// A worker's part of the next few slots: all the depths of a batch of strips, or some of one's.
template <int kDepth>
class Weights {
 public:
  static constexpr int kAllSteps = (kDepth + kSlotDepth - 1) / kSlotDepth;
  static constexpr int kSteps = kAllSteps < kBatch ? kAllSteps : kBatch, kStrips = kBatch / kSteps;

  DEVICE void take(Cursor& cursor, int strips, int start) {
    Shared& s = shared();
    const int count = min(strips, kStrips) * min(kSteps, kAllSteps - start / kSlotDepth);
    const Cursor own = cursor + min(lane(), count);
    if (lane() < count) s.filled[own.slot].await(own.parity);
    meet_warp();
    UNROLL for (int item = 0; item < kStrips * kSteps; ++item) {
      const char* row = s.slots[(cursor + item).slot][lane() / 4];
      UNROLL for (int i = 0; i < kEach; ++i) {
        const bool exists = item < count && has(start + item % kSteps * kSlotDepth, i);
        b_[item][i] = exists ? Pairs<4>::at(row + 2 * depth(i), 0) : Pairs<4>{};
      }
    }
    meet_warp();
    if (lane() < count) s.emptied[own.slot].arrive();
    cursor = cursor + count;
  }

  // `sums` are by strip and step, so that no multiply waits for another's.
  template <class Input>
  DEVICE void times(const Input& input, int start, float (&sums)[kBatch][4]) const {
    Pairs<4> a[kSteps][kEach][2] = {};
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < kEach; ++i) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const int first = start + step * kSlotDepth;
          if (lane() / 4 + 8 * half >= kRows || !has(first, i)) continue;
          a[step][i][half] = input.at(8 * half, first + i * kWorkers);
        }
      }
    }
    UNROLL for (int i = 0; i < kEach; ++i) {
      UNROLL for (int item = 0; item < kStrips * kSteps; ++item) {
        multiply(sums[item], a[item % kSteps][i], b_[item][i]);
      }
    }
  }

 private:
  static constexpr int kEach = (kSlotDepth + kWorkers - 1) / kWorkers;

  DEVICE static int depth(int i) { return i * kWorkers + own_depth(); }

  // Whether the slot that starts at `first` has that depth.
  DEVICE static bool has(int first, int i) {
    const bool in_slot = (i + 1) * kWorkers <= kSlotDepth || depth(i) < kSlotDepth;
    return in_slot && (kDepth % (kSteps * kSlotDepth) == 0 || first + depth(i) < kDepth);
  }

  Pairs<4> b_[kStrips * kSteps][kEach];
};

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

// A thread finishes two columns of one row. It has the same in any Linear of this shape, so a gate
// needs no barrier.
template <class Input, int kDepth, int kColumns, Activation kActivation, class Out, class Bias,
          class Gate, class Residual>
DEVICE void linear(Pass& pass, const Phase& phase) {
  using W = Weights<kDepth>;
  const Range strips = pass.share.strips(kColumns);
  const int strip = thread() / 64, place = thread() % 64, row = pass.share.first_row + place / 4;
  const bool has_place = strip < W::kStrips && place / 4 < kRows && row < pass.rows;
  int first = strips.begin, column = (first + strip) * kStrip + place % 4 * 2;
  bool finishes = has_place && first + strip < strips.end;

  Input input(pass, phase, first < strips.end);
  auto bias = pair_at<Bias>(phase.bias, column, finishes);
  W weights;
  weights.take(pass.cursor, strips.end - first, 0);
  pass.grid.wait();
  auto gate = pair_at<Gate>(phase.gate, row * kColumns + column, finishes);
  auto residual = pair_at<Residual>(phase.residual, row * kColumns + column, finishes);
  input.load();

  while (first < strips.end) {
    float sums[kBatch][4] = {};
    weights.times(input, 0, sums);
    for (int start = W::kSteps * kSlotDepth; start < kDepth; start += W::kSteps * kSlotDepth) {
      weights.take(pass.cursor, 1, start);
      weights.times(input, start, sums);
    }
    UNROLL for (int i = 0; i < 2 * W::kStrips; ++i) {
      Floats<2> sum = {};
      UNROLL for (int j = 0; j < 2 * W::kSteps; ++j) {
        sum[j % 2] += sums[i / 2 * W::kSteps + j / 2][i % 2 * 2 + j % 2];
      }
      if (lane() / 4 + i % 2 * 8 < kRows) shared().sums[i / 2][warp()][i % 2 * 32 + lane()] = sum;
    }
    meet_workers();
    if (finishes) {
      Floats<2> y = {bias[0], bias[1]};
      UNROLL for (int i = 0; i < kWarps; ++i) {
        const Floats<2> part = shared().sums[strip][i][place];
        y[0] += part[0], y[1] += part[1];
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        y[i] = activate<kActivation>(y[i]) * either(gate, i, 1) + either(residual, i, 0);
      }
      store<Out>(phase.out, row * kColumns + column, y);
    }
    if ((first += W::kStrips) >= strips.end) break;

    column += W::kStrips * kStrip, finishes = has_place && first + strip < strips.end;
    bias = pair_at<Bias>(phase.bias, column, finishes);
    gate = pair_at<Gate>(phase.gate, row * kColumns + column, finishes);
    residual = pair_at<Residual>(phase.residual, row * kColumns + column, finishes);
    weights.take(pass.cursor, strips.end - first, 0);
    meet_workers();  // the sums have been read
  }
}
