// Norm: layer norm or RMS norm of plain f32 rows. The variance takes a pass of its own over the row
// in L1, because outlier channels make the one-pass formula cancel.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void norm(const NormStep& step, const Task& task) {
  const Matrix input(step.x, task.group), residual(step.residual, task.group);
  const int width = step.width, padded = step.x.width;
  const bool has_residual = step.has_residual;
  const float *weight = step.weight, *bias = step.bias;
  const float inverse_width = 1.f / width;

  for_each_row(step.out, task, [&](int row, float* y) {
    const float* x = reinterpret_cast<const float*>(input[row].data);
    const float* added = reinterpret_cast<const float*>(residual[row].data);
    Floats sum{};
    for (int i = 0; i < padded; i += kStrip) {
      Strip v = load_strip(x + i);
      if (has_residual) v = {v.low + load(added + i), v.high + load(added + i + kLanes)};
      sum += v.low + v.high;
      store_strip(y + i, v);
    }
    const float mean = step.centred ? sum_of(sum) * inverse_width : 0;
    for (int i = width; i < padded; ++i) y[i] = mean;  // so that padding adds no variance
    Strip squares{};
    for (int i = 0; i < padded; i += kStrip) {
      Floats low = load(y + i) - mean, high = load(y + i + kLanes) - mean;
      squares = {squares.low + low * low, squares.high + high * high};
    }
    const float variance = sum_of(squares.low + squares.high) * inverse_width;
    const float scale = 1 / __builtin_sqrtf(variance + step.epsilon);
    for (int i = 0; i < padded; i += kLanes) {
      store(y + i, (load(y + i) - mean) * scale * load(weight + i) + load(bias + i));
    }
  });
}

}  // namespace crosslane::CROSSLANE_ISA
