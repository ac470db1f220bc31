// Patches: a table of tokens, with an item's pixels added to the last of them.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void patches(const PatchesStep& step, const Task& task) {
  const Slot slot = step.x;
  const Matrix x(slot, task.group);
  for_each_pixel(step.out, task, [&](int row, const Row to, Type type) {
    const int token = row % step.tokens, pixel = token - (step.tokens - step.pixels);
    const float* table = step.table + size_t(token) * slot.width;
    const Row from = x[row / step.tokens * step.pixels + (pixel < 0 ? 0 : pixel)];
    for (int i = 0; i < slot.width; i += kStrip) {
      const Strip y = load_strip(table + i);
      to.write(type, i, pixel < 0 ? y : y + from.read(slot.type, i));
    }
  });
}

}  // namespace crosslane::CROSSLANE_ISA
