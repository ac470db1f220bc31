// The inner multiply, shared by Linear and Attention: up to 32 rows of a tiled matrix by one panel.
//
// On AMX the block is 2 x 2 tiles. That uses all eight, and makes four loads feed four multiplies.
// With vectors it is a few rows by two vectors, as many rows as the registers hold. AVX-512 has
// room for four vectors, so in f32 it can take two panels at once, with 10 loads for 24 multiplies.
#pragma once

#include "matrix.hpp"
#include "tiles.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kPanelWord = 4 * kStrip;                // bytes of a panel per word of depth
constexpr int kPanelLine = kPanelWord * (kLine / 4);  // and per line of depth

// Pulls the next panel into L2, a few lines at a time, while this one is multiplied.
struct Prefetcher {
  const byte *next = nullptr, *end = nullptr;
  int lines_per_step = 0;

  CROSSLANE_INLINE void step() {
    if (next >= end) return;
    _Pragma("GCC unroll 1") for (int i = 0; i < lines_per_step; i += 2, next += 2 * kLine) {
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(next + kLine, 0, 2);
    }
  }
};

// How tiles get their operands into L1.
enum class Feeding {
  none,   // they have just been written
  both,   // each is fetched ahead
  panel,  // it is fetched ahead, and serves many blocks of x, which pass by without evicting it
};

struct Product {
  const byte* x;  // the first line of the first row, which starts a band
  size_t band_step;
  const byte* panel;
  int rows, lines;
  float* sums;            // integers for i8; tiles write whole bands of rows
  size_t sums_step;       // floats between rows
  size_t panel_step = 0;  // to a second panel, whose sums come after a block of the first's
};

template <Type type>
constexpr bool kOnTiles = tiles::kPresent && type != Type::f32;

// Of 16 vector registers, 12 can hold sums, or 8 when a dot product needs temporaries.
template <Type type>
constexpr int kRowsPerPass = kOnTiles<type>                                   ? kBlockRows
                             : kLanes == 16                                   ? 8
                             : type == Type::f32                              ? 6
                             : type == Type::i8 && kLanes == 8 && !kShortSums ? 6
                                                                              : 4;

template <Type type>
constexpr bool kTakesPairs = type == Type::f32 && kLanes == 16 && !tiles::kModelled;
constexpr int kRowsPerPairPass = 6;

// How many times multiplying `rows` rows reads a panel.
template <Type type>
constexpr int passes(int rows, int panels = 1) {
  if (kOnTiles<type>) return ceil_div(rows, kBlockRows);
  const int each = panels == 1 ? kRowsPerPass<type> : kRowsPerPairPass;
  return rows / kBand * ceil_div(kBand, each) + ceil_div(rows % kBand, each);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr Shorts kOnes = Shorts{} + 1;

// Without VNNI, widening a sum to 32 bits takes a multiplier. So the products of two words are
// first added in 16 bits, which pack.cpp leaves room for. In assembly, since it needs every
// register.
template <int rows>
CROSSLANE_INLINE void add_line_by_fours(Words (&sums)[2][rows], const byte* x, const byte* panel) {
  _Pragma("GCC unroll 2") for (int word = 0; word < kLine; word += 8, panel += 2 * kPanelWord) {
    Words w[4];
    CROSSLANE_UNROLL for (int v = 0; v < 4; ++v) w[v] = load<Words>(panel + v * sizeof(Words));
    CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
      const auto* words = reinterpret_cast<const uint32_t*>(x + r * kLine + word);
      Words a, b, c, d;
      asm("vpbroadcastd %[first], %[b]; vpbroadcastd %[second], %[d];"
          "vpmaddubsw %[w0], %[b], %[a]; vpmaddubsw %[w2], %[d], %[c]; vpaddw %[c], %[a], %[a];"
          "vpmaddubsw %[w1], %[b], %[b]; vpmaddubsw %[w3], %[d], %[d]; vpaddw %[d], %[b], %[b];"
          "vpmaddwd %[ones], %[a], %[a]; vpaddd %[a], %[low], %[low];"
          "vpmaddwd %[ones], %[b], %[b]; vpaddd %[b], %[high], %[high]"
          : [low] "+x"(sums[0][r]), [high] "+x"(sums[1][r]), [a] "=&x"(a), [b] "=&x"(b),
            [c] "=&x"(c), [d] "=&x"(d)
          : [first] "m"(words[0]), [second] "m"(words[1]), [w0] "x"(w[0]), [w1] "x"(w[1]),
            [w2] "x"(w[2]), [w3] "x"(w[3]), [ones] "xm"(kOnes));
    }
  }
}
#endif

template <Type type, int rows, int panels>
void multiply_vectors(const Product& p, int first, int count, Prefetcher& shared) {
  if constexpr (rows > 1) {
    if (count < rows) return multiply_vectors<type, rows - 1, panels>(p, first, count, shared);
  }
  constexpr int vectors = 2 * panels;
  const byte* x = p.x + first / kBand * p.band_step + first % kBand * kLine;
  const byte* panel = p.panel;
  float* out = p.sums + first * p.sums_step;
  const size_t step = p.sums_step, panel_step = p.panel_step;
  Prefetcher prefetcher = shared;

  Words sums[vectors][rows];
  CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
    CROSSLANE_UNROLL for (int v = 0; v < vectors; ++v) sums[v][r] = Words{};
  }
  for (int line = p.lines; line > 0; --line, x += kTile) {
    prefetcher.step();
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (type == Type::i8 && kShortSums) {
      add_line_by_fours(sums, x, panel);
      panel += kPanelLine;
      continue;
    }
#endif
    _Pragma("GCC unroll 2") for (int word = 0; word < kLine; word += 4, panel += kPanelWord) {
      Words w[vectors];
      CROSSLANE_UNROLL for (int v = 0; v < vectors; ++v) {
        w[v] = load<Words>(panel + v / 2 * panel_step + v % 2 * sizeof(Words));
      }
      CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
        const byte* at = x + r * kLine + word;
        Words same =
            type == Type::f32 ? Words(splat(load<float>(at))) : Words{} + load<uint32_t>(at);
        CROSSLANE_UNROLL for (int v = 0; v < vectors; ++v) sums[v][r] = dot<type>(sums[v][r], same, w[v]);
      }
    }
  }
  CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
    CROSSLANE_UNROLL for (int v = 0; v < vectors; ++v) {
      store(out + (v / 2 * kBlockRows + r) * step + v % 2 * kLanes, sums[v][r]);
    }
  }
  shared = prefetcher;
}

#if defined(CROSSLANE_TILES)
// Tiles 0 to 3 are the sums, 4 and 5 the two bands of x, and 6 and 7 the halves of the panel.
//
// Tile registers are not renamed, so a load cannot start early to hide a trip to L2. A tile is
// fetched into L1 two steps ahead instead. Those fetches help only when spread between multiplies.
template <Type type, bool two_bands, Feeding feeding>
void multiply_tiles(const Product p, Prefetcher& shared) {
  constexpr bool fetches_panel = feeding != Feeding::none, fetches_x = feeding == Feeding::both;
  constexpr bool streams_x = feeding == Feeding::panel;
  const byte *x = p.x, *panel = p.panel;
  Prefetcher prefetcher = shared;

  tiles::zero<0>(), tiles::zero<1>();
  if (two_bands) tiles::zero<2>(), tiles::zero<3>();
  for (int line = 0; line < p.lines; ++line, x += kTile, panel += kPanelLine) {
    tiles::load<4, streams_x>(x, kLine);
    tiles::load<6>(panel, kPanelWord);
    tiles::load<7>(panel + kLine, kPanelWord);
    if (two_bands) tiles::load<5, streams_x>(x + p.band_step, kLine);

    tiles::multiply<type, 0, 4, 6>();
    if (fetches_panel) tiles::prefetch(panel + 2 * kPanelLine);
    tiles::multiply<type, 1, 4, 7>();
    if (fetches_x) tiles::prefetch(x + 2 * kTile);
    if (two_bands) tiles::multiply<type, 2, 5, 6>();
    if (fetches_panel) tiles::prefetch(panel + 2 * kPanelLine + kTile);
    if (two_bands) {
      tiles::multiply<type, 3, 5, 7>();
      if (fetches_x) tiles::prefetch(x + p.band_step + 2 * kTile);
    }
    prefetcher.step();
  }
  float *upper = p.sums, *lower = p.sums + kBand * p.sums_step;
  const size_t stride = p.sums_step * sizeof(float);
  tiles::store<0>(upper, stride), tiles::store<1>(upper + kLanes, stride);
  if (two_bands) tiles::store<2>(lower, stride), tiles::store<3>(lower + kLanes, stride);
  shared = prefetcher;
}
#endif

template <Type type, int panels = 1, Feeding feeding = Feeding::both>
CROSSLANE_INLINE void multiply(const Product& p, Prefetcher& prefetcher, const Stop* stop) {
  if constexpr (kOnTiles<type>) {
#if defined(CROSSLANE_TILES)
    give_way(stop);
    if (p.rows > kBand) return multiply_tiles<type, true, feeding>(p, prefetcher);
    multiply_tiles<type, false, feeding>(p, prefetcher);
#endif
  } else {
    for (int band = 0; band < p.rows; band += kBand) {
      int rows = least(kBand, p.rows - band);
      for (int left = passes<type>(rows, panels), first = band; left > 0; --left) {
        int count = (band + rows - first) / left;  // even passes: 5 + 5 + 6, not 6 + 6 + 4
        give_way(stop);
        constexpr int most = panels == 1 ? kRowsPerPass<type> : kRowsPerPairPass;
 multiply_vectors<type, most, panels>(p, first, count, prefetcher);
        first += count;
      }
    }
  }
}

template <Type type>
CROSSLANE_INLINE void multiply_near(const Product& p, const Stop* stop) {
  Prefetcher none;
  multiply<type, 1, Feeding::none>(p, none, stop);
}

}  // namespace crosslane::CROSSLANE_ISA
