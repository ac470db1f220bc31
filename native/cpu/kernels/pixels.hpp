// What the kernels for items share: a walk over rows, and where a window stands.
#pragma once

#include "../item_steps.hpp"
#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

CROSSLANE_INLINE Strip operator+(Strip a, Strip b) { return {a.low + b.low, a.high + b.high}; }
CROSSLANE_INLINE Strip operator*(Strip a, Strip b) { return {a.low * b.low, a.high * b.high}; }

template <Type type>
CROSSLANE_INLINE Strip activate(Activation activation, Strip x) {
  return {activate<type>(activation, x.low), activate<type>(activation, x.high)};
}

// As `for_each_row`, but `compute(index, row, type)` writes straight to the result if it can.
CROSSLANE_INLINE void for_each_pixel(const Outputs& out, const Task& task, auto compute) {
  const bool direct = out.count == 1 && out.slots[0].type != Type::i8;
  const Matrix result(out.slots[0], task.group);
  const Type type = direct ? out.slots[0].type : Type::f32;
  auto [begin, end] = share(task.rows, task.part, task.parts);
  for (int index = begin; index < end; ++index) {
    give_way(task.stop);
    compute(index, direct ? result[index] : Row{task.scratch, kLine}, type);
    if (!direct) write_outputs(out, task.group, index, reinterpret_cast<float*>(task.scratch));
  }
}

// A pixel of a window's result.
struct Place {
  int item, y, x;

  Place(const Window& window, unsigned row) {
    const unsigned line = row / window.across.to;
    item = line / window.down.to, y = line % window.down.to, x = row % window.across.to;
  }

  CROSSLANE_INLINE void advance(const Window& window) {
    if (++x < window.across.to) return;
    x = 0;
    if (++y == window.down.to) y = 0, ++item;
  }
};

// The input's pixel under a tap, along one axis.
CROSSLANE_INLINE int under(const Axis& axis, int place, int tap = 0) {
  return place * axis.stride - axis.padding + tap * axis.dilation;
}

CROSSLANE_INLINE bool is_inside(const Axis& axis, int pixel) {
  return unsigned(pixel) < unsigned(axis.from);
}

}  // namespace crosslane::CROSSLANE_ISA
