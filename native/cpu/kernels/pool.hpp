// Pool: fold the plain f32 rows of each sequence into one. Every mode but `max` is a weighted sum.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void pool_one(Pooling mode, const Matrix x, int width, int first, Span tokens, float* y) {
  if (mode == Pooling::first) tokens.end = tokens.begin + 1;
  if (mode == Pooling::last) tokens.begin = tokens.end - 1;
  auto row = [&](int token) { return reinterpret_cast<const float*>(x[first + token].data); };

  float total = 0;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const float* from = row(token);
    const float weight = mode == Pooling::weighted_mean ? token + 1 : 1;
    total += weight;
    for (int i = 0; i < width; i += kLanes) {
      Floats v = load(from + i) * weight;
      if (token > tokens.begin) {
        Floats so_far = load(y + i);
        v = mode == Pooling::max ? max(so_far, v) + so_far * 0 : so_far + v;  // keeps any NaN
      }
      store(y + i, v);
    }
  }
  if (mode == Pooling::max || mode == Pooling::sum) return;
  const float scale = 1 / (mode == Pooling::mean_sqrt ? __builtin_sqrtf(total) : total);
  for (int i = 0; i < width; i += kLanes) store(y + i, load(y + i) * scale);
}

inline void pool(const PoolStep& step, const Task& task) {
  const Matrix x(step.x, task.group);
  const int32_t* offsets = task.group.offsets;
  for_each_row(step.out, task, [&](int sequence, float* y) {
    const int length = offsets[sequence + 1] - offsets[sequence];
    const Span tokens{least(task.group.pool_from, length - 1), length};
    // Each mode writes over the padding of the one before.
    for (int i = 0; i < step.mode_count; ++i) {
      give_way(task.stop);
      pool_one(step.modes[i], x, step.x.width, offsets[sequence] - offsets[0], tokens,
               y + i * step.width);
    }
    for (int i = step.mode_count * step.width; i < step.out.slots[0].width; ++i) y[i] = 0;
  });
}

}  // namespace crosslane::CROSSLANE_ISA
