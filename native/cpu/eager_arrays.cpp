// The ArrayKernels of the instruction set that CROSSLANE_ISA names.
#include "eager_arrays.hpp"

#include "kernels/multiply.hpp"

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

// The sums are kept in registers, several at once so that no add waits for the one before.
void sum_rows(const Array& x, const Array& sums) {
  constexpr int kFolded = 64, kAhead = 2048;  // numbers; and bytes, since hardware stops at a page
  const int width = x.width;
  with_loads(x.number, [&](int size, auto widen) __attribute__((always_inline)) {
    for (size_t row = 0; row < x.rows; ++row) {
      const byte* from = x.data + row * x.row_bytes;
      Floats folded[kFolded / kLanes]{}, total{};
      int i = 0;
      for (; i + kFolded <= width; i += kFolded) {
        CROSSLANE_UNROLL for (int v = 0; v < kFolded / kLanes; ++v) {
          const byte* at = from + (i + v * kLanes) * size;
          if (v * kLanes * size % kLine == 0) __builtin_prefetch(at + kAhead);
          folded[v] += widen(at);
        }
      }
      CROSSLANE_UNROLL for (Floats part : folded) total += part;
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
