// Gathering: the taps of a band of a Conv's pixels, side by side, as rows of a tiled matrix.
//
//   row   tap (0, 0): `span` channels | tap (0, 1) | ... | zeros, to the weight's depth
//
// From a tiled x, a tap is whole lines, which are copied one for one. From a plain x it may be any
// number of bytes, so the rows are first put together in a staging area. If x has no padding
// between its pixels, as an image has not, each row of the window is then a single copy.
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

constexpr size_t staging_bytes(int lines) { return size_t(lines + 1) * kTile; }

inline void gather_bytes(const ConvStep& step, const Matrix x, const Band band, byte* staging) {
  const Window window = step.window;
  const int size = int(step.x.type), tap_bytes = step.span * size;
  const int row_bytes = window.across.size * tap_bytes, staged_step = (band.lines + 1) * kLine;
  const size_t pixel_step = step.run > 1 ? step.channels * size : x.row_step;
  const size_t item_step = ceil_div(window.down.from * window.across.from, step.run) * x.row_step;
  const bool taps_touch = pixel_step * window.across.dilation == size_t(tap_bytes);

  Place place(window, band.first);
  for (int r = 0; r < band.rows; ++r, place.advance(window)) {
    const byte* item = x.data + place.item * item_step + band.channel * size;
    const int left = under(window.across, place.x);
    const bool at_once = taps_touch && left >= 0 && left + window.across.size <= window.across.from;
    byte *const start = staging + r * staged_step, *to = start;
    for (int i = 0; i < window.down.size; ++i, to += row_bytes) {
      const int y = under(window.down, place.y, i);
      const bool meets = is_inside(window.down, y);
      const byte* line = item + y * window.across.from * pixel_step;
      if (meets && at_once) {
        copy_over(to, line + left * pixel_step, row_bytes);
        continue;
      }
      for (int j = 0, at = left; j < window.across.size; ++j, at += window.across.dilation) {
        if (meets && is_inside(window.across, at)) {
          copy_over(to + j * tap_bytes, line + at * pixel_step, tap_bytes);
        } else if (step.x_zeros) {
          copy_over(to + j * tap_bytes, step.x_zeros + band.channel * size, tap_bytes);
        } else {
          zero_over(to + j * tap_bytes, tap_bytes);
        }
      }
    }
    zero_over(to, start + band.lines * kLine - to);
  }
  for (int line = 0; line < band.lines; ++line) {
    for (int r = 0; r < band.rows; ++r) {
      copy_line(band.to + line * kTile + r * kLine, staging + r * staged_step + line * kLine);
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
