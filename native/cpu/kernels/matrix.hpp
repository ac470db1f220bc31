// Reading and writing matrices in the arena. A row is a run of 64-byte lines, in one of two
// layouts:
//
//   plain   row 0: line 0, line 1, ...   row 1: line 0, line 1, ...
//   tiled   line 0 of rows 0-15, line 1 of rows 0-15, ...   line 0 of rows 16-31, ...
//
// Multiplies read the tiled layout. There a tile is 1 KiB in one piece, and a band of 16 rows is
// one sequential stream. An i8 row has one more line, which holds its Range.
#pragma once

#include "give_way.hpp"
#include "math.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kTile = kBand * kLine;

// An i8 code q stands for low + q * step.
struct Range {
  float low, step;
};

struct Extremes {
  float lowest, highest;
};

struct Row {
  byte* data;
  size_t line_step;

  CROSSLANE_INLINE byte* at(size_t offset) const {
    return data + offset / kLine * line_step + offset % kLine;
  }

  CROSSLANE_INLINE Strip read(Type type, size_t column) const {
    if (type == Type::f32) return {load(at(4 * column)), load(at(4 * (column + kLanes)))};
    const byte* from = at(2 * column);
    return {Floats(load_halves(from) << 16), Floats(load_halves(from + sizeof(Halves)) << 16)};
  }

  CROSSLANE_INLINE void write(Type type, size_t column, Strip x) const {
    if (type == Type::bf16) return store_bf16(at(2 * column), x);
    store(at(4 * column), x.low);
    store(at(4 * (column + kLanes)), x.high);
  }
};

struct Matrix {
  byte* data;
  size_t row_step, line_step, band_step;

  Matrix(byte* data, size_t lines, bool tiled)
      : data(data),
        row_step(tiled ? kLine : lines * kLine),
        line_step(tiled ? kTile : kLine),
        band_step(lines * kTile) {}

  Matrix(const Slot& slot, const Group& group)
      : Matrix(slot.outside ? group.outside : group.arena + slot.offset * group.capacity,
               slot.lines, slot.tiled) {}

  CROSSLANE_INLINE Row operator[](size_t row) const {
    return {data + row / kBand * band_step + row % kBand * row_step, line_step};
  }
};

CROSSLANE_INLINE Range& range_of(Row row, const Slot& slot) {
  return *reinterpret_cast<Range*>(row.at((slot.lines - 1) * kLine));
}

// The extremes of a row, and of zero. As signed integers the bits of positive numbers order as the
// numbers do, and as unsigned ones those of negative numbers. Both put a NaN on top.
template <Type type>
CROSSLANE_INLINE Extremes extremes_of(const Row x, int width) {
  using Signed = std::conditional_t<type == Type::f32, Ints, Shorts>;
  using Unsigned = std::conditional_t<type == Type::f32, Words, UnsignedShorts>;
  auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Signed high{};
  Unsigned low{};
  for (int offset = 0; offset < width * int(type); offset += sizeof(Words)) {
    high = larger(high, load<Signed>(x.at(offset)));
    low = larger(low, load<Unsigned>(x.at(offset)));
  }
  Ints highest = Ints(high);
  Words lowest = Words(low);
  if (type == Type::bf16) {
    highest = larger(highest << 16, highest & ~0xffff);
    lowest = larger(lowest << 16, lowest & ~0xffff);
  }
  lowest = larger(lowest, Words(splat(-0.f)));
  return {reduce(Floats(lowest),
                 [&](Floats a, Floats b) { return Floats(larger(Words(a), Words(b))); }),
          reduce(Floats(highest),
                 [&](Floats a, Floats b) { return Floats(larger(Ints(a), Ints(b))); })};
}

// Spread a row over the codes 0 to 255, with zero on a code. Against a symmetric scale this gains
// up to a bit, and activations need it: their outliers mostly have one sign. A row in bf16
// comes from the arena, so the `next` is fetched meanwhile.
template <Type type>
CROSSLANE_INLINE void quantize(const Row x, const Row row, const Slot& slot, const Row next) {
  const int width = slot.width;
  const auto [lowest, highest] = extremes_of<type>(x, width);
  // 254.9 and 0.55 keep both ends inside the codes, however they round.
  const float step = (highest - lowest + 1e-30f) / 254.9f, inverse = 1 / step;
  const float zero = __builtin_floorf(-lowest * inverse + .55f), shift = kRounder + zero;
  for (int column = 0; column < width; column += kStrip) {
    if constexpr (type == Type::f32) {
      const Strip v = x.read(type, column);
      store_low_bytes(row.at(column), {v.low * inverse + shift, v.high * inverse + shift});
    } else {
      __builtin_prefetch(next.at(2 * column));
      const Words pairs = load<Words>(x.at(2 * column));
      const Words even = Words(Floats(pairs << 16) * inverse + shift);
      const Words odd = Words(Floats(pairs & ~0xffff) * inverse + shift);
      store(row.at(column), __builtin_convertvector(Shorts((even & 0xffff) | odd << 16), Codes));
    }
  }
  range_of(row, slot) = {-zero * step, step};
}

// `x` may be one of the outputs itself.
inline void write_outputs(const Outputs& out, const Group& group, int index, float* x) {
  const Row from{reinterpret_cast<byte*>(x), kLine};
  for (int i = 0; i < out.count; ++i) {
    const Slot slot = out.slots[i];
    const Row row = Matrix(slot, group)[index];
    if (slot.type == Type::i8) {
      quantize<Type::f32>(from, row, slot, from);
    } else if (row.data != from.data) {
      for (int column = 0; column < slot.width; column += kStrip) {
        row.write(slot.type, column, load_strip(x + column));
      }
    }
  }
}

struct Span {
  int begin, end;
};

// Part `part` of `count` things, cut evenly into `parts`.
CROSSLANE_INLINE Span share(int64_t count, int part, int parts) {
  return {int(count * part / parts), int(count * (part + 1) / parts)};
}

// For row-wise steps: `compute(index, floats)` fills a buffer that stays in L1.
CROSSLANE_INLINE void for_each_row(const Outputs& out, const Task& task, auto compute) {
  float* buffer = reinterpret_cast<float*>(task.scratch);
  auto [begin, end] = share(task.rows, task.part, task.parts);
  for (int index = begin; index < end; ++index) {
    give_way(task.stop);
    compute(index, buffer);
    write_outputs(out, task.group, index, buffer);
  }
}

}  // namespace crosslane::CROSSLANE_ISA
