// Feed: the items' own numbers, scaled and shifted, as rows.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

template <class Number>
void feed_from(const FeedStep& step, const Task& task) {
  const size_t pixels = step.pixels, channels = step.channels, width = step.out.slots[0].width;
  const int rows = ceil_div(step.pixels, step.run);
  for_each_row(step.out, task, [&](int row, float* __restrict y) {
    const size_t first = row % rows * step.run, count = least(step.run, pixels - first);
    const byte* item = task.group.items + row / rows * step.item_bytes;
    const Number* __restrict x = reinterpret_cast<const Number*>(item) + step.offset;
    if (step.planar && pixels > 1) {
      for (size_t c = 0; c < channels; ++c) {
        for (size_t p = 0; p < count; ++p) y[p * channels + c] = x[c * pixels + first + p];
      }
    } else {
      for (size_t i = 0; i < count * channels; ++i) y[i] = x[first * channels + i];
    }
    for (size_t i = count * channels; i < width; ++i) y[i] = 0;
    for (size_t i = 0; i < width; i += kLanes) {
      store(y + i, load(y + i) * load(step.scale + i) + load(step.shift + i));
    }
  });
}

inline void feed(const FeedStep& step, const Task& task) {
  (step.is_bytes ? feed_from<uint8_t> : feed_from<float>)(step, task);
}

}  // namespace crosslane::CROSSLANE_ISA
