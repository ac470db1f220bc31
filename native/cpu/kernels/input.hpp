// Input: copy in the rows that the lane before this one left off with.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void input(const InputStep& step, const Task& task) {
  const size_t width = step.width, padded = step.out.slots[0].width;
  for_each_row(step.out, task, [&](int row, float* y) {
    __builtin_memcpy(y, task.group.input + row * width, width * sizeof(float));
    __builtin_memset(y + width, 0, (padded - width) * sizeof(float));
  });
}

}  // namespace crosslane::CROSSLANE_ISA
