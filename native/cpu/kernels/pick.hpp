// Pick: copy the plain f32 rows of the tokens that a step picks.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void pick(const PickStep& step, const Task& task) {
  const Matrix x(step.x, task.group);
  for_each_row(step.out, task, [&](int index, float* y) {
    __builtin_memcpy(y, x[task.group.paging.picks[index]].data, step.x.width * sizeof(float));
  });
}

}  // namespace crosslane::CROSSLANE_ISA
