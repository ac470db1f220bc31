// Join and Flatten: rows laid side by side. Each writes over the padding of the one before.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void join(const JoinStep& step, const Task& task) {
  for_each_row(step.out, task, [&](int row, float* y) {
    const float* end = y + step.out.slots[0].width;
    for (int p = 0; p < step.part_count; ++p) {
      const Part part = step.parts[p];
      const Matrix x(part.x, task.group);
      for (int r = 0; r < part.rows; ++r, y += part.width) {
        if (r % kBlockRows == kBlockRows - 1) give_way(task.stop);
        const Row from = x[row * part.rows + r];
        for (int i = 0; i < part.width; i += kStrip) store_strip(y + i, from.read(part.x.type, i));
      }
    }
    while (y < end) *y++ = 0;
  });
}

}  // namespace crosslane::CROSSLANE_ISA
