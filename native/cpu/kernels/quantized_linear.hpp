// Linear with quantized weights, from plain f32 rows.
//
// With vectors, each 32 of a row become 8-bit codes with a scale of their own, and meet the
// weights' codes in integer dot products. A lane is a column, so there are no sums across lanes,
// and one row (a decode step) streams the weights once, in order. Each thread codes the rows that
// it needs, which costs less than a step of its own would.
//
// With tiles, each panel is expanded to bf16 instead: a tile's product in integers is 64 deep, and
// has no place for a scale every 32. Only a decoder's step of a few rows stays on vectors, so that
// an encoder's result does not depend on what shares its batch.
#pragma once

#include "blocks.hpp"
#include "linear.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kCodedRowsPerPass = tiles::kModelled || kLanes == 4 ? 2 : kLanes / 2;
constexpr int kMostRowsOffTiles = 8;
constexpr int kResidentCodeBytes = 512 << 10, kResidentTileBytes = 1 << 20;  // half of an L2
constexpr int kStreamAhead = 4096;                                           // bytes

// 32 of one row. The rows of a pass lie side by side, block after block.
struct Coded {
  byte codes[kBlockDepth];
  uint32_t starts[2];  // for the sum of each group: takes the weights' zero off again
  float scale, total;
};

template <Format format>
struct Sums {
  using Weights = Block<format>;
  // Without VNNI, the products of short codes add up in 16 bits, and are widened once a group.
  static constexpr bool kNarrow = kShortSums && Weights::kBits < 8;
  static constexpr int kGroups = Weights::kTwoScales || (kNarrow && format == Format::q5_k) ? 2 : 1;

  static CROSSLANE_INLINE Words add(Words a, Words b) {
    return kNarrow ? Words(Shorts(a) + Shorts(b)) : a + b;
  }

  static CROSSLANE_INLINE Words add_products(Words sum, Words codes, Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kNarrow) {
      asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
      return sum;
    }
#endif
    return dot<Type::i8>(sum, codes, x);
  }

  static CROSSLANE_INLINE Floats widen(Words sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kNarrow) sum = Words(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
#endif
    return to_floats(Ints(sum));
  }

  // What a vector of a row's codes would add to a sum, if every weight's code were `-kZero`.
  static CROSSLANE_INLINE Words start_of(Ints codes) {
    const Words products = Words(codes * -Weights::kZero);
    if constexpr (kNarrow) return (kLaneIndex & 2) != 0 ? products << 16 : products & 0xffff;
    return products;
  }
};

template <Format format>
CROSSLANE_INLINE void code_block(const float* x, Coded& to) {
  using S = Sums<format>;
  constexpr int kVectors = kBlockDepth / kLanes;
  Floats v[kVectors], peak{}, total{};
  CROSSLANE_UNROLL for (int i = 0; i < kVectors; ++i) {
    v[i] = load(x + i * kLanes), total += v[i];
    peak = max(peak, abs(v[i]));
    // Two neighbouring products are summed in 16 bits, which holds if 255 * |x0 + x1| does.
    if constexpr (kShortSums && !S::kNarrow) {
      peak = max(peak, abs(v[i] + shuffle<partner<1>>(v[i], v[i], kEachLane)));
    }
  }
  const float scale = (max_of(peak) + 1e-30f) * (1.f / 127), inverse = 1 / scale;
  Words starts[S::kGroups] = {};
  total *= 0;  // max loses a NaN, and it must reach the output
  CROSSLANE_UNROLL for (int i = 0; i < kVectors; ++i) {
    v[i] = v[i] * inverse + kRounder;
    if constexpr (S::Weights::kHasMinimum) total += v[i] - kRounder;
    Words& start = starts[i * S::kGroups / kVectors];
    start = S::add(start, S::start_of(Ints(v[i]) - Ints(splat(kRounder))));
    if (i % 2) store_low_bytes(to.codes + (i - 1) * kLanes, {v[i - 1], v[i]});
  }
  CROSSLANE_UNROLL for (int group = 0; group < S::kGroups; ++group) {
    auto add = [](Floats a, Floats b) { return Floats(S::add(Words(a), Words(b))); };
    store(&to.starts[group], S::Weights::kZero ? reduce(Floats(starts[group]), add) : 0.f);
  }
  const float sum = sum_of(total);
  to.scale = scale + sum * 0, to.total = scale * sum;
}

// `x` is a pass. With fewer than `rows` rows in it, the other sums are made of leavings.
template <Format format, int rows>
void multiply_codes(const Coded* x, const byte* panel, int blocks, int count, float* out,
                    Prefetcher& shared) {
  if constexpr (rows > 1) {
    if (count <= rows / 2) {
      return multiply_codes<format, rows / 2>(x, panel, blocks, count, out, shared);
    }
  }
  using S = Sums<format>;
  Prefetcher prefetcher = shared;
  Floats totals[rows][2] = {};
  for (int block = 0; block < blocks; ++block, x += kCodedRowsPerPass) {
    prefetcher.step();
    const Block<format> halves[2] = {{panel, unsigned(block), 0}, {panel, unsigned(block), 1}};
    CROSSLANE_UNROLL for (int group = 0; group < S::kGroups; ++group) {
      Words low[rows], high[rows];
      CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
        low[r] = high[r] = Words{} + x[r].starts[group];
      }
      CROSSLANE_UNROLL for (int i = 0; i < kBlockWords / S::kGroups; ++i) {
        const int word = group * kBlockWords / S::kGroups + i;
        const Words a = halves[0].codes(word), b = halves[1].codes(word);
        CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
          const Words same = Words{} + load<uint32_t>(x[r].codes + 4 * word);
          low[r] = S::add_products(low[r], a, same), high[r] = S::add_products(high[r], b, same);
        }
      }
      const Floats a = halves[0].scale(group), b = halves[1].scale(group);
      CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
        totals[r][0] += S::widen(low[r]) * (a * x[r].scale);
        totals[r][1] += S::widen(high[r]) * (b * x[r].scale);
      }
    }
    if constexpr (Block<format>::kHasMinimum) {
      const Floats a = halves[0].minimum(), b = halves[1].minimum();
      CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
        totals[r][0] -= a * x[r].total, totals[r][1] -= b * x[r].total;
      }
    }
  }
  CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
    store_strip(out + r * kStrip, {totals[r][0], totals[r][1]});
  }
  shared = prefetcher;
}

template <Format format>
void linear_on_vectors(const LinearStep& step, const Task& task, Span rows, Span panels) {
  constexpr int kPass = kCodedRowsPerPass;
  const Matrix x(step.x, task.group), out(step.out, task.group);
  const int blocks = step.weight.depth / kBlockDepth;
  auto pass_of = [&](int row) {
    return reinterpret_cast<Coded*>(task.scratch) + size_t(row - rows.begin) / kPass * kPass * blocks;
  };
  for (int row = rows.begin; row < rows.end; ++row) {
    give_way(task.stop);
    const float* from = reinterpret_cast<const float*>(x[row].data);
    Coded* to = pass_of(row) + row % kPass;
    for (int block = 0; block < blocks; ++block) {
      code_block<format>(from + block * kBlockDepth, to[block * kPass]);
    }
  }

  // Over all its passes, a panel fetches as many bytes as it has, from a little or a panel ahead.
  const int passes = ceil_div(rows.end - rows.begin, kPass);
  const size_t ahead = passes == 1 ? kStreamAhead : step.weight.panel_bytes;
  const int prefetch_lines = ceil_div(step.weight.panel_bytes, kLine * blocks * passes);
  alignas(kLine) float sums[kBlockRows * kStrip];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    const byte* weights = panel_at(step, panel);
    Prefetcher prefetcher{weights + ahead, panel_at(step, panel + 1) + ahead, prefetch_lines};
    // The weights have pushed the bias out to memory since the last step.
    const float* bias = step.bias + step.first_column + panel * kStrip;
    __builtin_prefetch(bias), __builtin_prefetch(bias + kStrip - 1);
    for (int first = rows.begin; first < rows.end; first += kBlockRows) {
      const int height = least(kBlockRows, rows.end - first);
      for (int row = 0; row < height; row += kPass) {
        give_way(task.stop);
        multiply_codes<format, kPass>(pass_of(first + row), weights, blocks, height - row,
                                      sums + row * kStrip, prefetcher);
      }
      finish<Type::f32>(step, task, x, out, sums, first, height, panel);
    }
  }
}

template <Format format>
void expand_panel(const byte* panel, int blocks, byte* to) {
  for (int block = 0; block < blocks; ++block, to += kPanelLine) {
    for (int half = 0; half < 2; ++half) {
      Block<format>(panel, block, half).expand([&](int word, const Floats* four) {
        byte* pairs = to + 2 * word * kPanelWord + half * sizeof(Words);
        store(pairs, pair_bf16(four[0], four[1]));
        store(pairs + kPanelWord, pair_bf16(four[2], four[3]));
      });
    }
  }
}

inline void linear_on_tiles(const LinearStep& step, const Task& task, Span rows, Span panels) {
  const Matrix x(step.x, task.group), out(step.out, task.group);
  const int depth = step.weight.depth, lines = depth / kBlockDepth;
  byte* expanded = task.scratch;
  const Matrix narrow(expanded + lines * kPanelLine, lines, true);
  for (int row = rows.begin; row < rows.end; ++row) {
    give_way(task.stop);
    const Row from = x[row], to = narrow[row - rows.begin];
    for (int i = 0; i < depth; i += kStrip) to.write(Type::bf16, i, from.read(Type::f32, i));
  }
  const int prefetch_lines = ceil_div(step.weight.panel_bytes,
                                      kLine * lines * passes<Type::bf16>(rows.end - rows.begin));
  alignas(kLine) float sums[kBlockRows * kStrip];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    with_format(step.weight.format, [&]<Format format> {
      expand_panel<format>(panel_at(step, panel), lines, expanded);
    });
    Prefetcher prefetcher{panel_at(step, panel + 1), panel_at(step, panel + 2), prefetch_lines};
    for (int row = rows.begin; row < rows.end; row += kBlockRows) {
      const int height = least(kBlockRows, rows.end - row);
      multiply<Type::bf16>(
          {narrow[row - rows.begin].data, narrow.band_step, expanded, height, lines, sums, kStrip},
          prefetcher, task.stop);
      finish<Type::f32>(step, task, x, out, sums, row, height, panel);
    }
  }
}

// A row in bf16 is larger than its codes.
inline size_t quantized_linear_scratch(int depth) {
  return size_t(2) * depth * (kResidentBlocks * kBlockRows + kStrip);
}

inline void quantized_linear(const LinearStep& step, const Task& task) {
  if constexpr (tiles::kPresent) {
    if (task.rows > kMostRowsOffTiles || !task.group.paging.pages) {
      // With under two blocks, a panel would take longer to expand than to multiply.
      const int resident = 1 + ceil_div(kResidentTileBytes, 2 * kBlockRows * step.weight.depth);
      return for_each_piece(step, task, least(kResidentBlocks, resident), linear_on_tiles);
    }
  }
  const int block_bytes = kBlockRows * step.weight.depth / kBlockDepth * sizeof(Coded);
  const int resident = least(kResidentBlocks, ceil_div(kResidentCodeBytes, block_bytes));
  with_format(step.weight.format, [&]<Format format> {
    for_each_piece(step, task, resident, linear_on_vectors<format>);
  });
}

}  // namespace crosslane::CROSSLANE_ISA
