// Single ops that multiply.
#pragma once

#include "eager_job.hpp"
#include "item_steps.hpp"

namespace crosslane::eager {

constexpr size_t kPieceRows = 256;           // which share one pass over the weight
constexpr size_t kColumns = kWidthMultiple;  // that are packed together
constexpr size_t kProductsPerRead = 16;      // that take as long
constexpr size_t kLongestStripe = 1 << 24;

inline Type multiplied_as(const Machine& machine, const Array& x) {
  return x.number == Number::bf16 && machine.kernels.native_bf16 ? Type::bf16 : Type::f32;
}

inline PackedWeight packed_at(const Machine& machine, std::byte* panels, Type type, size_t columns,
                              size_t depth) {
  const size_t panel_bytes = machine.kernels.panel_width * padded(depth) * int(type);
  return {Format::dense, type,   int(padded(columns)), int(padded(depth)), panel_bytes, panels,
          nullptr,       nullptr};
}

// As in a BLAS, a few columns of the weight are packed just before they are multiplied. Nothing is
// kept, since nothing could tell that the caller has written to the weight.
inline void linear(const Machine& machine, Array out, Array x, Array weight, Vector bias,
                   Activation activation, Maybe residual) {
  const auto plus = floats_of(machine, bias, out.width);
  const Type type = multiplied_as(machine, x);
  Job job(machine);
  const size_t blocks = ceil_div(x.rows, kPieceRows), runs = ceil_div(out.width, kColumns);
  const size_t rows = std::min(x.rows, padded(ceil_div(x.rows, blocks), kBand));
  const size_t across = std::min(runs, job.cuts(blocks));
  const Slot tiled = job.spare(rows, x.width, type, true);
  Slot spares[2];
  for (Slot& spare : spares) spare = job.spare(rows, kColumns);
  const size_t panels = job.reserve(kColumns * tiled.lines * kLine);
  const size_t cost = weight.rows * weight.width * ceil_div(x.rows, kProductsPerRead);
  job.run(ceil_div(x.rows, rows) * across, cost, [&](size_t piece, const Bench& bench) {
    const size_t row = piece / across * rows, part = piece % across;
    LinearStep step{};
    step.x = bench.read(piece_of(x, row, rows), tiled);
    step.weight = packed_at(machine, bench.group.arena + panels, type, kColumns, x.width);
    step.activation = activation;
    step.has_residual = residual.has_value();
    for (size_t run = runs * part / across; run < runs * (part + 1) / across; ++run) {
      const size_t column = run * kColumns;
      const Array y = piece_of(out, row, rows, column, kColumns);
      machine.arrays.pack(piece_of(weight, column, kColumns), step.weight);
      step.bias = plus.data() + column;
      step.residual = bench.read(piece_of(residual, row, rows, column, kColumns), spares[0]);
      bench.write(y, spares[1], [&](Slot slot) {
        step.out = slot;
        machine.kernels.linear(step, bench.task(y.rows));
      });
    }
  });
}

// A piece is one head of one sequence, which is padded to whole tiles as it is read.
inline void attention(const Machine& machine, Array out, Array qkv,
                      const std::vector<size_t>& offsets, size_t heads, size_t kv_heads,
                      float scale, int behind, int ahead) {
  const size_t sequences = offsets.size() - 1, width = out.width / heads;
  size_t longest = 0, cost = 0;
  for (size_t i = 0; i < sequences; ++i) {
    const size_t length = offsets[i + 1] - offsets[i];
    longest = std::max(longest, length);
    cost += length * qkv.width * ceil_div(length, kProductsPerRead);
  }
  Job job(machine);
  const Slot tiled = job.spare(longest, 3 * padded(width), multiplied_as(machine, qkv), true);
  const Slot spare = job.spare(longest, width);
  Extents most{};
  most.length = longest, most.head_width = spare.width;
  const size_t scratch = job.reserve(machine.kernels.scratch_bytes(most));
  job.run(sequences * heads, cost, [&](size_t piece, Bench& bench) {
    const size_t head = piece % heads, kv_head = heads + head / (heads / kv_heads);
    const size_t first = offsets[piece / heads], length = offsets[piece / heads + 1] - first;
    if (!length) return;
    Slot third = narrowed(tiled, width);
    for (size_t from : {head, kv_head, kv_head + kv_heads}) {
      bench.read(piece_of(qkv, first, length, from * width, width), third);
      third.offset += tiled.lines / 3 * kBand * kLine;
    }
    const int32_t ends[] = {0, int32_t(length)};
    bench.group.offsets = ends;
    bench.write(piece_of(out, first, length, head * width, width), spare, [&](Slot slot) {
      machine.kernels.attention({slot, tiled, 1, 1, behind, ahead, scale, nullptr, 0},
                                bench.task(1, scratch));
    });
  });
}

// Some lines of one item's result, with the lines of the input that they read.
struct Stripe {
  Window window;
  size_t from, from_pixels, to, to_pixels;
};

class Stripes {
 public:
  Stripes(const Window& window, const Array& out)
      : window_(window),
        height_(window.down.to),
        lines_(ceil_div(height_, ceil_div(height_, ceil_div(kPieceRows, window.across.to)))),
        each_(ceil_div(height_, lines_)),
        count_(out.rows / window.across.to / height_ * each_) {}

  size_t count() const { return count_; }
  size_t most_written() const { return lines_ * window_.across.to; }
  size_t most_read() const {
    return std::min<size_t>(reach(lines_), window_.down.from) * window_.across.from;
  }

  Stripe operator[](size_t index) const {
    const Axis &down = window_.down, &across = window_.across;
    const size_t item = index / each_;
    const int64_t first = index % each_ * lines_, lines = std::min(lines_, height_ - first);
    const int64_t top = first * down.stride - down.padding;
    const int64_t begin = std::clamp<int64_t>(top, 0, down.from);
    const int64_t end = std::clamp<int64_t>(top + reach(lines), begin, down.from);
    const Axis cut{int(end - begin), int(lines),       down.size,
                   down.stride,      int(begin - top), down.dilation};
    return {{cut, across},
            (item * down.from + begin) * across.from,
            size_t(cut.from) * across.from,
            (item * height_ + first) * across.to,
            size_t(lines) * across.to};
  }

 private:
  int64_t reach(int64_t lines) const {
    const Axis& down = window_.down;
    return (lines - 1) * down.stride + int64_t(down.size - 1) * down.dilation + 1;
  }

  const Window window_;
  const size_t height_, lines_, each_, count_;  // lines in a stripe, and stripes in an item
};

// The arrays are contiguous, with a row for each pixel, and `weight` has one for each column of
// `out`.
inline void conv(const Machine& machine, Array out, Array x, Array weight, Vector bias,
                 Window window, size_t groups, Activation activation, Maybe residual) {
  const Type type = multiplied_as(machine, x);
  const size_t span = x.width / groups, columns = out.width / groups;
  const size_t runs = ceil_div(columns, kColumns);
  const size_t run_bytes = kColumns * padded(weight.width) * int(type);
  const auto panels = allocate(groups * runs * run_bytes);
  auto plus = floats_of(machine, bias, out.width);
  plus.resize(out.width + kColumns);  // a group may start anywhere
  auto packed = [&](size_t run, size_t width) {
    return packed_at(machine, panels.get() + run * run_bytes, type, width, weight.width);
  };
  Job(machine).run(groups * runs, weight.rows * weight.width, [&](size_t run, const Bench&) {
    const Array group = piece_of(weight, run / runs * columns, columns);
    machine.arrays.pack(piece_of(group, run % runs * kColumns, kColumns), packed(run, kColumns));
  });

  Job job(machine);
  const Stripes stripes(window, out);
  const size_t across = std::min(runs, job.cuts(stripes.count() * groups));
  const size_t widest = ceil_div(runs, across) * kColumns;
  const int first_channel = 0;
  ConvStep common{};
  common.weight = packed(0, columns), common.window = window, common.starts = &first_channel;
  common.span = common.channels = span, common.bundle_columns = widest, common.run = 1;
  common.activation = activation, common.has_residual = residual.has_value();
  const size_t scratch = job.reserve(machine.kernels.items->conv_scratch(common));
  const bool tiled = span * int(type) % kLine == 0;
  // An image's few channels go unpadded, so that a row of the window is a single copy.
  const bool in_one_run = !tiled && groups == 1 && stripes.most_read() * span < kLongestStripe;
  if (in_one_run) common.run = kLongestStripe;
  const Slot input = in_one_run ? job.spare(1, stripes.most_read() * span + kLine, type)
                                : job.spare(stripes.most_read(), span, type, tiled);
  Slot spares[2];
  for (Slot& spare : spares) spare = job.spare(stripes.most_written(), widest);
  const size_t cost = weight.rows * weight.width * ceil_div(out.rows, kProductsPerRead);
  job.run(stripes.count() * groups * across, cost, [&](size_t piece, const Bench& bench) {
    const Stripe stripe = stripes[piece / across / groups];
    const size_t group = piece / across % groups, part = piece % across;
    const size_t run = runs * part / across, end = runs * (part + 1) / across;
    const size_t column = group * columns + run * kColumns;
    const size_t width = std::min(end * kColumns, columns) - run * kColumns;
    auto share = [&](const auto& of) {
      return piece_of(of, stripe.to, stripe.to_pixels, column, width);
    };
    ConvStep step = common;
    step.window = stripe.window, step.x = input;
    Array pixels = piece_of(x, stripe.from, stripe.from_pixels, group * span, span);
    if (in_one_run) pixels.width *= std::exchange(pixels.rows, 1);
    machine.arrays.read(pixels, input, bench.group);
    step.weight = packed(group * runs + run, width), step.bias = plus.data() + column;
    step.residual = bench.read(share(residual), narrowed(spares[0], width), true);
    bench.write(share(out), narrowed(spares[1], width), [&](Slot slot) {
      step.out = slot;
      machine.kernels.items->conv(step, bench.task(stripe.to_pixels, scratch));
    });
  });
}

// `weight` has a row for each tap.
inline void depthwise(const Machine& machine, Array out, Array x, Array weight, Vector bias,
                      Window window, Activation activation, Maybe residual) {
  const auto by = floats_of(machine, weight, x.width), plus = floats_of(machine, bias, x.width);
  Job job(machine);
  const Stripes stripes(window, out);
  const Slot input = job.spare(stripes.most_read(), x.width);
  Slot spares[2];
  for (Slot& spare : spares) spare = job.spare(stripes.most_written(), x.width);
  const size_t scratch = job.reserve(padded(x.width) * sizeof(float));
  job.run(
      stripes.count(), out.rows * out.width * weight.rows, [&](size_t piece, const Bench& bench) {
        const Stripe stripe = stripes[piece];
        const Slot pixels = bench.read(piece_of(x, stripe.from, stripe.from_pixels), input, true);
        const Slot added =
            bench.read(piece_of(residual, stripe.to, stripe.to_pixels), spares[0], true);
        bench.write(piece_of(out, stripe.to, stripe.to_pixels), spares[1], [&](Slot slot) {
          machine.kernels.items->depthwise({{{slot}, 1},
                                            pixels,
                                            added,
                                            residual.has_value(),
                                            stripe.window,
                                            by.data(),
                                            plus.data(),
                                            activation},
                                           bench.task(stripe.to_pixels, scratch));
        });
      });
}

}  // namespace crosslane::eager
