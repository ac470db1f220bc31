// Convert: copy a matrix to another type or layout. A Linear or an Attention never holds a whole
// row, so this is how its result is quantized.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void convert(const ConvertStep& step, const Task& task) {
  const Slot slot = step.x;
  const Matrix x(slot, task.group);
  for_each_row(step.out, task, [&](int row, float* y) {
    const Row from = x[row];
    for (int i = 0; i < slot.width; i += kStrip) store_strip(y + i, from.read(slot.type, i));
  });
}

}  // namespace crosslane::CROSSLANE_ISA
