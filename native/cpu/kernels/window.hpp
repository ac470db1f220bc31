// WindowPool and depthwise Conv: each channel folds its own taps, on vectors and in fp32.
//
// A pixel's taps are folded a handful at a time, in registers, and a strip of channels after
// another. So a small window is one pass, and a long sum loses little to rounding.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kTapsAtOnce = 32;

struct Tap {
  byte* pixel;
  int index;  // in the window
};

// Each strip of a result is `finish(row, column, folded, taps inside)`. `fold(so_far, x,
// tap, column)` takes in a vector, and `merge` joins two handfuls.
CROSSLANE_INLINE void fold_windows(const Outputs& out, const Slot slot, const Window window,
                                   const Task& task, float initial, auto fold, auto merge,
                                   auto finish) {
  const Matrix x(slot, task.group);
  float* earlier = reinterpret_cast<float*>(task.scratch);
  Place place(window, share(task.rows, task.part, task.parts).begin);

  for_each_pixel(out, task, [&](int row, const Row to, Type out_type) {
    Tap taps[kTapsAtOnce];
    int held = 0, inside = 0;
    auto fold_held = [&](int column) __attribute__((always_inline)) {
      Strip y{splat(initial), splat(initial)};
      for (int t = 0; t < held; ++t) {
        const Strip v = Row{taps[t].pixel, x.line_step}.read(slot.type, column);
        y = {fold(y.low, v.low, taps[t].index, column),
             fold(y.high, v.high, taps[t].index, column + kLanes)};
      }
      if (inside == held) return y;
      const Strip before = load_strip(earlier + column);
      return Strip{merge(before.low, y.low), merge(before.high, y.high)};
    };

    for (int i = 0; i < window.down.size; ++i) {
      const int y = under(window.down, place.y, i);
      if (!is_inside(window.down, y)) continue;
      const int line = (place.item * window.down.from + y) * window.across.from;
      for (int j = 0; j < window.across.size; ++j) {
        const int at = under(window.across, place.x, j);
        if (!is_inside(window.across, at)) continue;
        if (held == kTapsAtOnce) {
          for (int c = 0; c < slot.width; c += kStrip) store_strip(earlier + c, fold_held(c));
          held = 0;
          give_way(task.stop);
        }
        taps[held++] = {x[line + at].data, i * window.across.size + j}, ++inside;
      }
    }
    for (int c = 0; c < slot.width; c += kStrip) {
      to.write(out_type, c, finish(row, c, fold_held(c), inside));
    }
    place.advance(window);
  });
}

inline void window_pool(const WindowPoolStep& step, const Task& task) {
  if (step.mode == Pooling::max) {
    auto larger = [](Floats a, Floats b, auto...) { return a == a ? max(a, b) : a; };  // keeps NaN
    return fold_windows(step.out, step.x, step.window, task, -__builtin_inff(), larger, larger,
                        [](int, int, Strip y, int) { return y; });
  }
  const int all = step.counts_padding ? step.window.down.size * step.window.across.size : 0;
  auto add = [](Floats a, Floats b, auto...) { return a + b; };
  fold_windows(step.out, step.x, step.window, task, 0, add, add,
               [all](int, int, Strip y, int inside) {
                 const float share = 1.f / (all ? all : inside);
                 return Strip{y.low * share, y.high * share};
               });
}

inline void depthwise(const DepthwiseStep& shared, const Task& task) {
  const DepthwiseStep step = shared;  // which no store can alias
  const Matrix residual(step.residual, task.group);
  fold_windows(
      shared.out, step.x, step.window, task, 0,
      [&](Floats sum, Floats x, size_t tap, int column) {
        return sum + x * load(step.weight + tap * step.x.width + column);
      },
      [](Floats a, Floats b) { return a + b; },
      [&](int row, int column, Strip y, int) __attribute__((always_inline)) {
        y = y + load_strip(step.bias + column);
        if (step.has_residual) y = y + residual[row].read(step.residual.type, column);
        return activate<Type::f32>(step.activation, y);
      });
}

}  // namespace crosslane::CROSSLANE_ISA
