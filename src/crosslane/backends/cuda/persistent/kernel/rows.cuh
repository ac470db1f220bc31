// The ops that multiply by no large matrix. Each is dealt out by the warp.
#pragma once

#include "team.cuh"

// The first phase. The port may be across the bus, where each read of a line waits for the last.
// So one block brings the fields to where later stages read them, and one looks up each tile of
// rows. The tables are `weight`, `gain` and `shift`: of words, and perhaps of types and positions.
template <int kWidth, int kTables, class Out>
DEVICE void embed(Pass& pass, const Phase& phase) {
  const Arguments& arguments = pass.arguments;
  if (const int at = 4 * thread(); block() == blocks() - 1 && at < arguments.field_words) {
    *reinterpret_cast<Pack<int, 4>*>(arguments.fields + at) = Pack<int, 4>::at(pass.source, at);
  }
  if (pass.share.group) return;
  int* ids = shared().ids;
  if (thread() <= kTables * kRows) {
    const int at = thread() / kRows * arguments.rows + pass.share.first_row + thread() % kRows;
    ids[thread()] = pass.source[thread() < kTables * kRows ? arguments.tokens + at : kTokens];
  }
  meet_workers();

  constexpr int kAcross = kWorkers / kRows, kEach = (kWidth / 8 + kAcross - 1) / kAcross;
  const void* tables[3] = {phase.weight, phase.gain, phase.shift};
  const int own = thread() / kAcross, row = pass.share.first_row + own;
  const auto column = [](int i) { return 8 * (i * kAcross + thread() % kAcross); };
  Stored<u16, 8> found[kEach][kTables] = {};
  UNROLL for (int i = 0; i < kEach; ++i) {
    if (row >= ids[kTables * kRows] || column(i) >= kWidth) break;
    UNROLL for (int k = 0; k < kTables; ++k) {
      found[i][k] = Stored<u16, 8>::at(tables[k], long(ids[k * kRows + own]) * kWidth + column(i));
    }
  }
  UNROLL for (int i = 0; i < kEach; ++i) {
    if (column(i) >= kWidth) break;
    Floats<8> y = {};
    UNROLL for (int j = 0; j < 8 * kTables; ++j) y[j % 8] += found[i][j / 8][j % 8];
    store<Out>(phase.out, row * kWidth + column(i), y);
  }
}

// A warp takes one head of one token. `weight` has the frequencies, and `gain` the norms, if any.
// With a cache, keys and values go only there.
template <class H, u32 kMagnitudeBits, u32 kEpsilonBits, bool kNormed, bool kCached>
DEVICE void rope(Pass& pass, const Phase& phase) {
  constexpr int kHalf = H::kHead / 2, kHeads = H::kCount + 2 * H::kKeys;
  const Arguments& arguments = pass.arguments;
  const bool is_inside = 2 * lane() < kHalf;
  const int column = is_inside ? 2 * lane() : 0;
  const auto frequencies = Floats<2>::at(phase.weight, column);
  const int tokens = pass.field(kTokens);
  for (int task = warp_in_grid();; task += warps_in_grid()) {
    const int row = task / kHeads, head = task % kHeads;
    if (row >= tokens) return pass.grid.wait();
    const int position = pass.field(arguments.tokens + 2 * arguments.rows + row);
    const long slot = kCached ? pass.field(arguments.slots + row) : 0;
    Floats<2> sin, cos;
    UNROLL for (int i = 0; i < 2; ++i) sincosf(position * frequencies[i], &sin[i], &cos[i]);
    pass.grid.wait();
    const auto first = Stored<u16, 2>::at(phase.x, task * H::kHead + column);
    const auto second = Stored<u16, 2>::at(phase.x, task * H::kHead + kHalf + column);
    Floats<2> a = {first[0], first[1]}, b = {second[0], second[1]};
    if (head < H::kCount + H::kKeys) {
      if (kNormed) {
        const float* gains = static_cast<const float*>(phase.gain) + (head < H::kCount ? 0 : H::kHead);
        const float own = a[0] * a[0] + a[1] * a[1] + b[0] * b[0] + b[1] * b[1];
        const float mean = sum_of<32>(is_inside ? own : 0) / H::kHead;
        const float unit = rsqrtf(mean + __uint_as_float(kEpsilonBits));
        UNROLL for (int i = 0; i < 2; ++i) {
          a[i] *= unit * gains[column + i], b[i] *= unit * gains[kHalf + column + i];
        }
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        const float x = a[i] * __uint_as_float(kMagnitudeBits);
        const float y = b[i] * __uint_as_float(kMagnitudeBits);
        a[i] = x * cos[i] - y * sin[i], b[i] = y * cos[i] + x * sin[i];
      }
    }
    void* to = phase.out;
    long at = task;
    if (kCached && head >= H::kCount) {
      to = phase.cache;
      at = (slot / kPageTokens * 2 * H::kKeys + head - H::kCount) * kPageTokens + slot % kPageTokens;
    }
    if (is_inside) {
      store<u16>(to, at * H::kHead + column, a);
      store<u16>(to, at * H::kHead + kHalf + column, b);
    }
    meet_warp();
  }
}

template <int kWidth>
DEVICE void pick(Pass& pass, const Phase& phase) {
  const int size = pass.field(kPicks) * kWidth;
  pass.grid.wait();
  for (int at = 4 * (32 * warp_in_grid() + lane()); at < size; at += 128 * warps_in_grid()) {
    const int row = pass.field(pass.arguments.picks + at / kWidth);
    store<float>(phase.out, at, Floats<4>::at(phase.x, row * kWidth + at % kWidth));
  }
}

enum class Pooling { FIRST, LAST, MAX, MEAN, MEAN_SQRT, WEIGHTED_MEAN };

// A warp takes 64 columns of one sequence. They go kFirst columns into a row of kOutWidth.
template <int kWidth, class In, Pooling kMode, int kFirst, int kOutWidth>
DEVICE void pool(Pass& pass, const Phase& phase) {
  constexpr int kAcross = (kWidth + 63) / 64, kTogether = 16;
  const int tasks = pass.field(kSequences) * kAcross, skipped = pass.field(kPoolFrom);
  pass.grid.wait();
  for (int task = warp_in_grid(); task < tasks; task += warps_in_grid()) {
    const int sequence = task / kAcross, column = task % kAcross * 64 + 2 * lane();
    if (column >= kWidth) continue;
    const int first = pass.field(pass.arguments.offsets + sequence);
    int end = pass.field(pass.arguments.offsets + sequence + 1);
    int begin = first + min(skipped, end - 1 - first);
    if (kMode == Pooling::FIRST) end = begin + 1;
    if (kMode == Pooling::LAST) begin = end - 1;

    Floats<2> y = {};
    if (kMode == Pooling::MAX) y = {kLowest, kLowest};
    for (int start = begin; start < end; start += kTogether) {
      Stored<In, 2> x[kTogether];
      UNROLL for (int i = 0; i < kTogether; ++i) {
        x[i] = Stored<In, 2>::at(phase.x, min(start + i, end - 1) * kWidth + column);
      }
      UNROLL for (int i = 0; i < kTogether; ++i) {
        if (start + i >= end) break;
        UNROLL for (int j = 0; j < 2; ++j) {
          if (kMode == Pooling::MAX) {
            if (x[i][j] > y[j] || x[i][j] != x[i][j]) y[j] = x[i][j];  // a NaN stays
          } else {
            y[j] += x[i][j] * (kMode == Pooling::WEIGHTED_MEAN ? start + i - first + 1 : 1);
          }
        }
      }
    }
    float count = end - begin;
    if (kMode == Pooling::MAX) count = 1;
    if (kMode == Pooling::MEAN_SQRT) count = sqrtf(count);
    if (kMode == Pooling::WEIGHTED_MEAN) count *= (begin + end + 1 - 2 * first) * 0.5f;
    store<float>(phase.out, sequence * kOutWidth + kFirst + column,
                 Floats<2>{y[0] / count, y[1] / count});
  }
}

// A Linear of a head, in fp32. A warp takes one column of one sequence.
template <int kDepth, int kColumns, Activation kActivation>
DEVICE void head(Pass& pass, const Phase& phase) {
  const int tasks = pass.field(kSequences) * kColumns;
  pass.grid.wait();
  for (int task = warp_in_grid(); task < tasks; task += warps_in_grid()) {
    const float bias = static_cast<const float*>(phase.bias)[task % kColumns];
    float sum = 0;
    UNROLL for (int start = 0; start < kDepth; start += 128) {
      const int at = start + 4 * lane();
      if (at >= kDepth) break;
      const auto x = Floats<4>::at(phase.x, task / kColumns * kDepth + at);
      const auto weight = Floats<4>::at(phase.weight, task % kColumns * kDepth + at);
      UNROLL for (int j = 0; j < 4; ++j) sum += x[j] * weight[j];
    }
    sum = activate<kActivation, true>(sum_of<32>(sum) + bias);
    if (lane() == 0) static_cast<float*>(phase.out)[task] = sum;
  }
}
