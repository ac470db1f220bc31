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

  // A row is worked on where it belongs, if it has a place in plain f32.
  Matrix rows(task.scratch, 0, false);
  for (int i = 0; i < step.out.count; ++i) {
    const Slot& slot = step.out.slots[i];
    if (slot.type == Type::f32 && !slot.tiled) rows = Matrix(slot, task.group);
  }

  const auto [begin, end] = share(task.rows, task.part, task.parts);
  for (int row = begin; row < end; ++row) {
    give_way(task.stop);
    float* y = reinterpret_cast<float*>(rows[row].data);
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
      if (row + 1 < end) {  // this pass leaves the way to memory idle
        for (int at = i; at < i + kStrip; at += kLine / sizeof(float)) {
          __builtin_prefetch(input[row + 1].data + 4 * at);
          __builtin_prefetch(residual[row + 1].data + 4 * at);
        }
      }
      squares = {squares.low + low * low, squares.high + high * high};
    }
    const float variance = sum_of(squares.low + squares.high) * inverse_width;
    const float scale = 1 / __builtin_sqrtf(variance + step.epsilon);
    for (int i = 0; i < padded; i += kLanes) {
      store(y + i, (load(y + i) - mean) * scale * load(weight + i) + load(bias + i));
    }
    write_outputs(step.out, task.group, row, y);
  }
}

}  // namespace crosslane::CROSSLANE_ISA
