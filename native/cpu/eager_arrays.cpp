// The ArrayKernels of the instruction set that CROSSLANE_ISA names.
#include "eager_arrays.hpp"

#include "kernels/multiply.hpp"
#include "kernels/pool.hpp"

namespace crosslane::CROSSLANE_ISA {
namespace {

// Calls `body(size, widen)` with constants, so that its loops have no branch on the type.
// `widen(address)` loads a vector of the array's numbers as floats.
CROSSLANE_INLINE void with_loads(Number number, auto body) {
  if (number == Number::f32) return body(4, [](const byte* from) { return load(from); });
  if (number == Number::f16) return body(2, [](const byte* from) { return load_f16(from); });
  body(2, [](const byte* from) { return Floats(load_halves(from) << 16); });
}

// The last few bytes of a row, which may be none, with zeros to fill a strip.
struct Tail {
  Tail(const byte* from, ptrdiff_t left) {
    if (left > 0) __builtin_memcpy(bytes, from, left);
  }
  byte bytes[sizeof(Strip)]{};
};

void read(const Array& shared, const Slot& to_slot, const Group& group) {
  const Array from = shared;  // which no store can alias
  const Slot slot = to_slot;
  const Matrix matrix(slot, group);
  const int width = from.width, whole = width / kStrip * kStrip;
  with_loads(from.number, [&](int size, auto widen) __attribute__((always_inline)) {
    auto strip = [&](const byte* at) { return Strip{widen(at), widen(at + kLanes * size)}; };
    for (size_t row = 0; row < from.rows; ++row) {
      const byte* at = from.data + row * from.row_bytes;
      const Row to = matrix[row];
      for (int i = 0; i < whole; i += kStrip) to.write(slot.type, i, strip(at + i * size));
      for (int i = whole; i < slot.width; i += kStrip) {
        to.write(slot.type, i, strip(Tail(at + i * size, (width - i) * size).bytes));
      }
    }
  });
}

void write(const Array& shared, const Slot& slot, const Group& group) {
  const Array to = shared;
  const Matrix matrix(slot, group);
  const size_t size = to.number == Number::f32 ? 4 : 2;
  for (size_t row = 0; row < to.rows; ++row) {
    const Row from = matrix[row];
    for (size_t i = 0; i < to.width; i += kStrip) {
      byte last[sizeof(Strip)];
      const bool whole = i + kStrip <= to.width;
      byte *home = to.data + row * to.row_bytes + i * size, *at = whole ? home : last;
      const Strip x = from.read(slot.type, i);
      if (to.number == Number::f16) {
        store_f16(at, x.low), store_f16(at + sizeof(Halves), x.high);
      } else {
        Row{at, kLine}.write(Type(size), 0, x);
      }
      if (!whole) __builtin_memcpy(home, last, (to.width - i) * size);
    }
  }
}

// The layout of `fill_dense`, a square of words at a time, since here it is done on every call.
void pack(const Array& shared, const PackedWeight& weight) {
  const Array from = shared;
  const ptrdiff_t words = weight.panel_bytes / kPanelWord;
  const ptrdiff_t bytes = from.width * (from.number == Number::f32 ? 4 : 2);
  const Number number = weight.type == Type::bf16 ? Number::f32 : from.number;  // pairs stay so
  with_loads(number, [&](int size, auto widen) __attribute__((always_inline)) {
    for (int column = 0; column < weight.columns; column += kLanes) {
      byte* to = weight.panels + column / kStrip * weight.panel_bytes + column % kStrip * 4;
      const int rows = int(from.rows) - column;
      for (ptrdiff_t word = 0; word < words; word += kLanes) {
        const byte* corner = from.data + column * from.row_bytes + word * size;
        const ptrdiff_t left =
            bytes - word * size < kLanes * size ? bytes - word * size : kLanes * size;
        Floats square[kLanes];
        if (rows >= kLanes && left == kLanes * size) {
  CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = widen(corner + i * from.row_bytes);
        } else {
          CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i) {
            square[i] = widen(Tail(corner + i * from.row_bytes, i < rows ? left : 0).bytes);
          }
        }
        transpose(square);
        CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i, to += kPanelWord) store(to, square[i]);
      }
    }
  });
}

// A row is pooled as a sequence of short ones, which leaves a few vectors to add up.
void sum_rows(const Array& x, const Array& sums) {
  constexpr int kFolded = 64, kFoldedLines = kFolded * sizeof(float) / kLine;
  alignas(kLine) float widened[kLongestRun], folded[kFolded]{};
  const int width = x.width, whole = width / kFolded * kFolded;
  with_loads(x.number, [&](int size, auto widen) __attribute__((always_inline)) {
    for (size_t row = 0; row < x.rows; ++row) {
      byte* from = x.data + row * x.row_bytes;
      if (size == 2) {
        for (int i = 0; i < whole; i += kLanes) store(widened + i, widen(from + i * size));
      }
      const Matrix rows(size == 2 ? reinterpret_cast<byte*>(widened) : from, kFoldedLines, false);
      pool_one(Pooling::sum, rows, kFolded, 0, {0, whole / kFolded}, folded);
      Floats total{};
      for (int i = 0; i < kFolded; i += kLanes) total += load(folded + i);
      int i = whole;
      for (; i + kLanes <= width; i += kLanes) total += widen(from + i * size);
      if (i < width) total += widen(Tail(from + i * size, (width - i) * size).bytes);
      store(sums.data + row * sums.row_bytes, sum_of(total));
    }
  });
}

}  // namespace

#define CROSSLANE_QUOTE(name) #name
#define CROSSLANE_NAME(name) CROSSLANE_QUOTE(name)

extern const ArrayKernels array_kernels;
const ArrayKernels array_kernels{CROSSLANE_NAME(CROSSLANE_ISA), read, write, pack, sum_rows};

}  // namespace crosslane::CROSSLANE_ISA
