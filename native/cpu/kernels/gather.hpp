// Gathering: the taps of a band of a Conv's pixels, side by side, as rows of a tiled matrix.
//
//   row   tap (0, 0): `span` channels | tap (0, 1) | ... | zeros, to the weight's depth
//
// From a tiled x, a tap is whole lines, which are copied one for one. From a plain x it may be any
// number of bytes, so a row is first put together in a staging area. If x has no padding between
// its pixels, as an image has not, each row of the window is one run of bytes. Away from the edges,
// the lines of neighbouring pixels are then spliced from those runs with the same masks.
#pragma once

#include "pixels.hpp"

namespace crosslane::CROSSLANE_ISA {

alignas(kLine) inline constexpr byte kZeroLine[kLine]{};

CROSSLANE_INLINE void copy_line(byte* to, const byte* from) {
  CROSSLANE_UNROLL for (size_t i = 0; i < kLine; i += sizeof(Words)) {
    store(to + i, load<Words>(from + i));
  }
}

// These may run up to a line past their end.
CROSSLANE_INLINE void copy_over(byte* to, const byte* from, int bytes) {
  for (int i = 0; i < bytes; i += kLine) {
    copy_line(to + i, from + i);
    asm("");  // or it becomes a call to memcpy
  }
}

CROSSLANE_INLINE void zero_over(byte* to, int bytes) {
  for (int i = 0; i < bytes; i += kLine) {
    copy_line(to + i, kZeroLine);
    asm("");
  }
}

struct Band {
  int first, rows;  // of the result
  int channel;      // the first that is read
  int lines;
  byte* to;
};

inline void gather_lines(const ConvStep& step, const Matrix x, const Band band) {
  const Window window = step.window;
  const int size = int(step.x.type), tap_lines = step.span * size / kLine;
  const byte* data = x.data + size_t(band.channel) * size / kLine * kTile;
  const uintptr_t zeros = uintptr_t(step.x_zeros ? step.x_zeros + band.channel * size : kZeroLine);
  const size_t zeros_step = step.x_zeros ? kLine : 0;

  int top[kBand], left[kBand], corner[kBand];
  Place place(window, band.first);
  for (int r = 0; r < kBand; ++r) {
    top[r] = under(window.down, place.y), left[r] = under(window.across, place.x);
    corner[r] = (place.item * window.down.from + top[r]) * window.across.from + left[r];
    if (r + 1 < band.rows) place.advance(window);
  }

  byte* to = band.to;
  for (int i = 0; i < window.down.size; ++i) {
    for (int j = 0; j < window.across.size; ++j) {
      const int down = i * window.down.dilation, across = j * window.across.dilation;
      // With masks and no branches, this compiles to vectors.
      uintptr_t from[kBand], steps[kBand];
      _Pragma("GCC unroll 1") for (int r = 0; r < kBand; ++r) {
        const unsigned pixel = corner[r] + down * window.across.from + across;
        const uintptr_t at = uintptr_t(data) + pixel / kBand * x.band_step + pixel % kBand * kLine;
        const uintptr_t inside = -uintptr_t(is_inside(window.down, top[r] + down) &
                              is_inside(window.across, left[r] + across));
        from[r] = (at & inside) | (zeros & ~inside);
        steps[r] = (kTile & inside) | (zeros_step & ~inside);
      }
      for (int line = 0; line < tap_lines; ++line) {
        _Pragma("GCC unroll 4") for (int r = 0; r < kBand; ++r, to += kLine) {
          copy_line(to, reinterpret_cast<const byte*>(from[r] + line * steps[r]));
        }
      }
    }
  }
  zero_over(to, band.to + size_t(band.lines) * kTile - to);
}

constexpr size_t staging_bytes(int lines) { return size_t(lines + 1) * kLine; }

// A mask of the first `count` bytes of a vector.
CROSSLANE_INLINE Words first_bytes(int count) {
  using Octets = uint8_t __attribute__((vector_size(sizeof(Words))));
  const Octets index = Octets(Words(kLaneIndex) * 0x04040404 + 0x03020100);
  const uint8_t end = count < 0 ? 0 : least(count, sizeof(Words));
  return Words(index < end);
}

// The taps of a pixel, as runs of bytes.
struct Runs {
  int count, bytes;
  size_t run_step, pixel_step;
};

// It reads up to a line past each run, and before any but the first.
inline void splice(const byte* from, const Runs runs, int pixels, int lines, byte* to) {
  constexpr int kVector = sizeof(Words);
  for (int at = 0, first = 0; at < lines * kLine; at += kVector) {
    byte* const part = to + at / kLine * kTile + at % kLine;
    while (first < runs.count && (first + 1) * runs.bytes <= at) ++first;
    for (int p = 0; first == runs.count && p < pixels; ++p) store(part + p * kLine, Words{});
    for (int run = first; run < runs.count && run * runs.bytes < at + kVector; ++run) {
      const int begin = run * runs.bytes - at;
      const Words mask = first_bytes(begin + runs.bytes) & ~first_bytes(begin);
      const byte* source = from + run * runs.run_step - begin;
      _Pragma("GCC unroll 4") for (int p = 0; p < pixels; ++p, source += runs.pixel_step) {
        const Words own = load<Words>(source) & mask;
        store(part + p * kLine, run == first ? own : own | load<Words>(part + p * kLine));
      }
    }
  }
}

inline void gather_bytes(const ConvStep& step, const Matrix x, const Band band, byte* staging) {
  const Window window = step.window;
  const Axis down = window.down, across = window.across;
  const int size = int(step.x.type), tap_bytes = step.span * size;
  const size_t pixel_step = step.run > 1 ? step.channels * size : x.row_step;
  const size_t item_step = ceil_div(down.from * across.from, step.run) * x.row_step;
  const Runs runs{down.size, across.size * tap_bytes, down.dilation * across.from * pixel_step,
                  across.stride * pixel_step};
  const bool taps_touch = pixel_step * across.dilation == size_t(tap_bytes);
  auto is_whole = [](const Axis& axis, int place) {
    return under(axis, place) >= 0 && under(axis, place, axis.size - 1) < axis.from;
  };

  Place place(window, band.first);
  for (int r = 0; r < band.rows; ++r, place.advance(window)) {
    const byte* item = x.data + place.item * item_step + band.channel * size;
    const int left = under(across, place.x);
    const bool at_once = taps_touch && is_whole(across, place.x);
    if (at_once && is_whole(down, place.y) && runs.run_step >= kLine) {
      const int room = (across.from - 1 - under(across, place.x, across.size - 1)) / across.stride;
      const int more = least(least(room, across.to - 1 - place.x), band.rows - 1 - r);
      const byte* corner = item + (under(down, place.y) * across.from + left) * pixel_step;
      splice(corner, runs, 1 + more, band.lines, band.to + r * kLine);
      r += more, place.x += more;
      continue;
    }
    byte* to = staging;
    for (int i = 0; i < down.size; ++i, to += runs.bytes) {
      const int y = under(down, place.y, i);
      const bool meets = is_inside(down, y);
      const byte* line = item + y * across.from * pixel_step;
      if (meets && at_once) {
        copy_over(to, line + left * pixel_step, runs.bytes);
        continue;
      }
      for (int j = 0, at = left; j < across.size; ++j, at += across.dilation) {
        if (meets && is_inside(across, at)) {
          copy_over(to + j * tap_bytes, line + at * pixel_step, tap_bytes);
        } else if (step.x_zeros) {
          copy_over(to + j * tap_bytes, step.x_zeros + band.channel * size, tap_bytes);
        } else {
          zero_over(to + j * tap_bytes, tap_bytes);
        }
      }
    }
    zero_over(to, staging + band.lines * kLine - to);
    for (int line = 0; line < band.lines; ++line) {
      copy_line(band.to + line * kTile + r * kLine, staging + line * kLine);
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
