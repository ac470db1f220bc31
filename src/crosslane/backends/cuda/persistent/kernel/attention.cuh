// Attention, by the warp: 16 queries against 16 keys at a time, with no shared memory.
#pragma once

#include "team.cuh"

// A lane has two of the queries, g and g + 8, and of each 32 columns of their results, eight.
template <int kHead>
class Mix {
 public:
  static constexpr int kParts = kHead / 32;

  // A query that is not there is null. `key_at` gives a key's row, and its value is `to_value` on.
  // `score` takes which query, the key and their product, and gives a power of two or kLowest.
  template <class KeyAt, class Score>
  DEVICE Mix(const u16* first, const u16* second, Range keys, int to_value, KeyAt key_at,
             Score score) {
    const int g = lane() / 4, t = lane() % 4;
    Pairs<4> q[kParts][2] = {};
    UNROLL for (int part = 0; part < kParts; ++part) {
      if (first) q[part][0] = Pairs<4>::at(first + 32 * part + 8 * t, 0);
      if (second) q[part][1] = Pairs<4>::at(second + 32 * part + 8 * t, 0);
    }
    for (int start = keys.begin; start < keys.end; start += 16) {
      // What lies past the end may be another's NaNs.
      Pairs<4> k[2][kParts] = {};
      Pairs<2> v[4][kParts] = {};
      UNROLL for (int part = 0; part < kParts; ++part) {
        UNROLL for (int i = 0; i < 2; ++i) {
          const int key = start + 8 * i + g;
          if (key < keys.end) k[i][part] = Pairs<4>::at(key_at(key) + 32 * part + 8 * t, 0);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          const int key = start + own_key(i);
          if (key >= keys.end) continue;
          v[i][part] = Pairs<2>::at(key_at(key) + to_value + 32 * part + 4 * g, 0);
        }
      }
      float products[2][4] = {};
      UNROLL for (int part = 0; part < kParts; ++part) {
        UNROLL for (int i = 0; i < 2; ++i) multiply(products[i], q[part], k[i][part]);
      }
      Pairs<2> weights[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        Floats<4> scores;
        UNROLL for (int i = 0; i < 4; ++i) {
          const int key = start + own_key(i);
          const float product = products[i / 2][2 * half + i % 2];
          scores[i] = key < keys.end ? score(half, key, product) : kLowest;
        }
        weights[half] = weigh(half, scores);
      }
      add(weights, v);
    }
    UNROLL for (int half = 0; half < 2; ++half) total_[half] = sum_of<4>(total_[half]);
  }

  // Of the sum of a query's weights. It is kLowest, or so, if the query saw no key.
  DEVICE float logarithm(int half) const { return peak_[half] + log2f(divisor(half)); }

  // Calls `write` with a column and the eight results from there.
  template <class Write>
  DEVICE void results(int half, Write write) const {
    const float unit = 1 / divisor(half);
    UNROLL for (int part = 0; part < kParts; ++part) {
      Floats<8> y;
      UNROLL for (int i = 0; i < 8; ++i) y[i] = mixed_[part][i % 4][2 * half + i / 4] * unit;
      write(32 * part + lane() % 4 * 8, y);
    }
  }

 private:
  // The four keys of 16 whose scores, and values, a lane has.
  DEVICE static int own_key(int i) { return lane() % 4 * 2 + i % 2 + i / 2 * 8; }

  DEVICE float divisor(int half) const { return total_[half] == 0 ? 1 : total_[half]; }

  DEVICE Pairs<2> weigh(int half, Floats<4> x) {
    const float top = max_of<4>(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
    const float peak = fmaxf(peak_[half], top), decay = exp2f(peak_[half] - peak);
    UNROLL for (int i = 0; i < 4; ++i) x[i] = exp2f(x[i] - peak);
    peak_[half] = peak, total_[half] = total_[half] * decay + (x[0] + x[1] + x[2] + x[3]);
    UNROLL for (int part = 0; part < kParts; ++part) {
      UNROLL for (int i = 0; i < 8; ++i) mixed_[part][i % 4][2 * half + i / 4] *= decay;
    }
    return {narrow<kBf16>(x[0], x[1]), narrow<kBf16>(x[2], x[3])};
  }

  // Multiply j takes column j of each lane's four, so that the loads need no transposing.
  DEVICE void add(const Pairs<2> (&w)[2], const Pairs<2> (&v)[4][kParts]) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      UNROLL for (int j = 0; j < 4; ++j) {
        const u32 halves = j % 2 ? 0x7632 : 0x5410;
        mma<kBf16>(mixed_[part][j], w[0][0], w[1][0], w[0][1], w[1][1],
                   __byte_perm(v[0][part][j / 2], v[1][part][j / 2], halves),
                   __byte_perm(v[2][part][j / 2], v[3][part][j / 2], halves));
      }
    }
  }

  // A peak starts above kLowest, so that a key that is not seen weighs nothing.
  float peak_[2] = {kLowest / 2, kLowest / 2}, total_[2] = {}, mixed_[kParts][4][4] = {};
};

template <int kQueryHeads, int kKeyHeads, int kHeadWidth, u32 kScaleBits, int kMostBehind,
          int kMostAhead>
struct Heads {
  static constexpr int kCount = kQueryHeads, kKeys = kKeyHeads, kHead = kHeadWidth;
  static constexpr int kGroup = kCount / kKeys, kWidth = kCount * kHead;
  static constexpr int kRow = (kCount + 2 * kKeys) * kHead;  // of queries, keys and values
  static constexpr int kBehind = kMostBehind, kAhead = kMostAhead;

  DEVICE static float score(float product, int distance) {
    const bool is_seen = -kBehind <= distance && distance <= kAhead;
    return is_seen ? product * (__uint_as_float(kScaleBits) * kLog2E) : kLowest;
  }
};

// A warp takes one head of one tile. `phase.bias` is by head and distance, if kBiasWidth is not 0.
template <class H, int kBiasWidth>
DEVICE void attention(Pass& pass, const Phase& phase) {
  const Arguments& arguments = pass.arguments;
  const auto tile_of = [&](int task) {
    const int at = arguments.tiles + min(task / H::kCount, arguments.tiles_stride - 1);
    const int stride = arguments.tiles_stride;
    return Pack<int, 4>{pass.field(at), pass.field(at + stride), pass.field(at + 2 * stride)};
  };
  const int tasks = pass.field(kTiles) * H::kCount;
  int task = warp_in_grid();
  Pack<int, 4> tile = tile_of(task);
  pass.grid.wait();
  const u16* qkv = static_cast<const u16*>(phase.x);
  for (; task < tasks; tile = tile_of(task += warps_in_grid())) {
    const int head = task % H::kCount, end = tile[1], row = tile[2] + lane() / 4;
    const u16* query = qkv + row * H::kRow + head * H::kHead;
    const u16* keys = qkv + H::kWidth + head / H::kGroup * H::kHead;
    const float* bias = static_cast<const float*>(phase.bias) + head * kBiasWidth + kBiasWidth / 2;
    const Mix<H::kHead> mix(
        row < end ? query : nullptr, row + 8 < end ? query + 8 * H::kRow : nullptr, {tile[0], end},
        H::kKeys * H::kHead, [&](int key) { return keys + key * H::kRow; },
        [&](int half, int key, float product) {
          const int distance = key - (row + 8 * half);
          const bool is_biased = kBiasWidth && row + 8 * half < end;
          return H::score(product, distance) + (is_biased ? bias[distance] * kLog2E : 0);
        });
    UNROLL for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= end) continue;
      mix.results(half, [&](int column, const Floats<8>& y) {
        store<u16>(phase.out, (row + 8 * half) * H::kWidth + head * H::kHead + column, y);
      });
    }
    if (task + warps_in_grid() >= tasks) break;
  }
}

// Over a cache, a warp takes one of kShares runs of a tile's keys, for all the heads that share
// them. `phase.out` gets [row, head, share] results, and after those their logarithms.
template <class H, int kShares>
DEVICE void attend_to_cache(Pass& pass, const Phase& phase) {
  static_assert(kShares && kRows == 2);
  const int tasks = pass.field(kTiles) * H::kKeys * kShares;
  const int* listed = pass.arguments.fields + pass.arguments.tiles;
  const Pack<int, 4> tiles[2] = {Pack<int, 4>::at(listed, 0), Pack<int, 4>::at(listed, 4)};
  pass.grid.wait();
  for (int task = warp_in_grid(); task < tasks; task += warps_in_grid()) {
    const int key_head = task % H::kKeys, share = task / H::kKeys % kShares;
    const Pack<int, 4> tile = task < H::kKeys * kShares ? tiles[0] : tiles[1];
    const int end = tile[2] + tile[1], oldest = max(tile[2] - H::kBehind, 0) / 16 * 16;
    const int each = (end - oldest + 16 * kShares - 1) / (16 * kShares) * 16;
    const Range keys = {oldest + share * each, min(oldest + (share + 1) * each, end)};
    const auto token = [](int half) { return (lane() / 4 + 8 * half) / H::kGroup; };
    const auto head = [&](int half) {
      return key_head * H::kGroup + (lane() / 4 + 8 * half) % H::kGroup;
    };
    const auto query = [&](int half) {
      const int at = (tile[0] + token(half)) * H::kRow + head(half) * H::kHead;
      return token(half) < tile[1] ? static_cast<const u16*>(phase.x) + at : nullptr;
    };
    const Mix<H::kHead> mix(
        query(0), query(1), keys, H::kKeys * kPageTokens * H::kHead,
        [&](int key) {
          const long page = pass.field(pass.arguments.pages + tile[3] + key / kPageTokens);
          const long at = (page * 2 * H::kKeys + key_head) * kPageTokens + key % kPageTokens;
          return static_cast<const u16*>(phase.cache) + at * H::kHead;
        },
        [&](int half, int key, float product) {
          return H::score(product, key - (tile[2] + token(half)));
        });
    float* logarithms = static_cast<float*>(phase.out) + kRows * H::kWidth * kShares;
    UNROLL for (int half = 0; half < 2; ++half) {
      if (token(half) >= tile[1]) continue;
      const int at = ((tile[0] + token(half)) * H::kCount + head(half)) * kShares + share;
      if (lane() % 4 == 0) logarithms[at] = mix.logarithm(half);
      mix.results(half, [&](int column, const Floats<8>& y) {
        store<float>(phase.out, at * H::kHead + column, y);
      });
    }
  }
}

// A warp takes eight columns of one head, and its lanes the shares.
template <class H, int kShares>
DEVICE void merge_shares(Pass& pass, const Phase& phase) {
  constexpr int kEach = kShares / 32;
  const int tasks = pass.field(kTokens) * H::kWidth / 8;
  const float* logarithms = static_cast<const float*>(phase.x) + kRows * H::kWidth * kShares;
  pass.grid.wait();
  for (int task = warp_in_grid(); task < tasks; task += warps_in_grid()) {
    const int first = task * 8 / H::kHead * kShares + lane();
    float logarithm[kEach], peak = kLowest, total = 0;
    Floats<8> parts[kEach], y = {};
    UNROLL for (int i = 0; i < kEach; ++i) {
      logarithm[i] = logarithms[first + 32 * i];
      parts[i] = Floats<8>::at(phase.x, (first + 32 * i) * H::kHead + task * 8 % H::kHead);
    }
    UNROLL for (int i = 0; i < kEach; ++i) peak = fmaxf(peak, logarithm[i]);
    peak = max_of<32>(peak);
    UNROLL for (int i = 0; i < kEach; ++i) {
      const float weight = exp2f(logarithm[i] - peak);
      total += weight;
      UNROLL for (int j = 0; j < 8; ++j) y[j] += weight * parts[i][j];
    }
    const float unit = 1 / sum_of<32>(total);
    UNROLL for (int j = 0; j < 8; ++j) y[j] = sum_of<32>(y[j]) * unit;
    if (lane() == 0) store<u16>(phase.out, task * 8, y);
  }
}
