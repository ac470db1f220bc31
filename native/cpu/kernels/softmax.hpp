// Softmax over each row, or its logarithm, in fp32.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void softmax(const SoftmaxStep& step, const Task& task) {
  const Matrix x(step.x, task.group);
  const int width = step.width, padded = step.x.width;
  for_each_row(step.out, task, [&](int row, float* y) {
    for (int i = 0; i < padded; i += kStrip) store_strip(y + i, x[row].read(step.x.type, i));
    for (int i = width; i < padded; ++i) y[i] = -__builtin_inff();
    Floats highest = load(y), sums{};
    for (int i = kLanes; i < padded; i += kLanes) highest = max(highest, load(y + i));
    const float top = max_of(highest);
    for (int i = 0; i < padded; i += kLanes) {
      const Floats below = load(y + i) - top, power = exp2<Type::f32>(below * kLog2E);
      sums += power;
      store(y + i, step.log ? below : power);
    }
    const float sum = sum_of(sums);
    const float by = step.log ? 1 : 1 / sum, less = step.log ? __builtin_logf(sum) : 0;
    for (int i = 0; i < padded; i += kLanes) store(y + i, load(y + i) * by - less);
    for (int i = width; i < padded; ++i) y[i] = 0;
  });
}

}  // namespace crosslane::CROSSLANE_ISA
