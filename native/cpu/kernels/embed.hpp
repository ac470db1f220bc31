// Embed: the sum of one row from each of three f32 tables.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void embed(const EmbedStep& step, const Task& task) {
  const size_t width = step.out.slots[0].width;
  for_each_row(step.out, task, [&](int token, float* y) {
    const float* word = step.tables[0] + task.group.tokens[0][token] * width;
    const float* type = step.tables[1] + task.group.tokens[1][token] * width;
    const float* position = step.tables[2] + task.group.tokens[2][token] * width;
    for (size_t i = 0; i < width; i += kLanes) {
      store(y + i, load(word + i) + load(type + i) + load(position + i));
    }
  });
}

}  // namespace crosslane::CROSSLANE_ISA
