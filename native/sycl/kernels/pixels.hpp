// A window over each item's pixels, as in program/items.py.
#pragma once

#include <string>

#include "../step.hpp"

namespace crosslane {

struct Axis {
  int from, to;  // the sides of the input and of the output
  int size, stride, padding, dilation;

  Axis(const Arguments& a, const std::string& name)
      : from(a.whole(name + "_from")),
        to(a.whole(name + "_to")),
        size(a.whole(name + "_size")),
        stride(a.whole(name + "_stride")),
        padding(a.whole(name + "_padding")),
        dilation(a.whole(name + "_dilation")) {}

  bool has(int place) const { return uint32_t(place) < uint32_t(from); }
};

struct Window {
  Axis down, across;

  explicit Window(const Arguments& a) : down(a, "down"), across(a, "across") {}

  struct Corner {
    int y, x;        // of the first tap, which may be in the padding
    size_t item_at;  // the item's first row of the input
  };

  Corner corner(uint32_t row) const {
    const uint32_t line = row / across.to, item = line / down.to;
    return {int(line - item * down.to) * down.stride - down.padding,
            int(row - line * across.to) * across.stride - across.padding,
            size_t(item) * down.from * across.from};
  }

  // visit(tap, its row of the input), for the taps of an output's row that are inside the grid.
  template <class Visit>
  void each_tap(uint32_t row, Visit visit) const {
    const Corner at = corner(row);
    for (int i = 0; i < down.size; ++i) {
      const int y = at.y + i * down.dilation;
      if (!down.has(y)) continue;
      for (int j = 0; j < across.size; ++j) {
        const int x = at.x + j * across.dilation;
        if (across.has(x)) visit(size_t(i) * across.size + j, at.item_at + y * across.from + x);
      }
    }
  }
};

}  // namespace crosslane
