// Attention, by the warp: 16 queries against 16 keys at a time, with no shared memory.
#pragma once

#include "team.cuh"

// A lane has two of the queries, g and g + 8, and of each 32 columns of their results, eight.
template <int kHead>
class Mix {
 public:
  static constexpr int kParts = kHead / 32;

  // A query that is not there is null. `block_at` gives the first of 16 keys, which are `stride`
  // apart, and each of which has its value `to_value` on.
  // `score` takes which query, the key and their product, and gives a power of two or kLowest.
  template <class BlockAt, class Score>
  DEVICE Mix(const u16* first, const u16* second, Range keys, int stride, int to_value,
             BlockAt block_at, Score score) {
    const int g = lane() / 4, t = lane() % 4;
    Pairs<4> q[kParts][2] = {};
    UNROLL for (int part = 0; part < kParts; ++part) {
      if (first) q[part][0] = Pairs<4>::at(first + 32 * part + 8 * t, 0);
      if (second) q[part][1] = Pairs<4>::at(second + 32 * part + 8 * t, 0);
    }
    for (int start = keys.begin; start < keys.end; start += 16) {
      const u16* block = block_at(start);
      // What lies past the end may be another's NaNs.
      Pairs<4> k[2][kParts] = {};
      Pairs<2> v[4][kParts] = {};
      UNROLL for (int part = 0; part < kParts; ++part) {
        UNROLL for (int i = 0; i < 2; ++i) {
          if (start + 8 * i + g >= keys.end) continue;
          k[i][part] = Pairs<4>::at(block + (8 * i + g) * stride + 32 * part + 8 * t, 0);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          if (start + own_key(i) >= keys.end) continue;
          v[i][part] = Pairs<2>::at(block + own_key(i) * stride + to_value + 32 * part + 4 * g, 0);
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
        H::kRow, H::kKeys * H::kHead, [&](int key) { return keys + key * H::kRow; },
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

// A step's tiles, of which there are at most two, and the runs that their keys are cut into.
template <class H, int kShares>
class StepTiles {
 public:
  static_assert(kShares % 32 == 0);

  struct Tile {
    DEVICE int end() const { return position + rows; }
    DEVICE int oldest() const { return max(position - H::kBehind, 0) / 16 * 16; }
    DEVICE int each() const { return (end() - oldest() + 16 * kShares - 1) / (16 * kShares) * 16; }

    DEVICE Range keys(int share) const {
      return {oldest() + share * each(), min(oldest() + (share + 1) * each(), end())};
    }

    int row, rows, position, pages;
  };

  DEVICE explicit StepTiles(const Pass& pass) {
    const auto* listed = reinterpret_cast<const Tile*>(pass.arguments.fields + pass.arguments.tiles);
    first_ = listed[0], second_ = listed[1];
  }

  DEVICE Tile operator[](int index) const { return index ? second_ : first_; }
  DEVICE Tile of_row(int row) const { return (*this)[row >= first_.rows]; }

 private:
  Tile first_, second_;
};

// Over a cache, a warp takes one run of a tile's keys, for all the heads that share them.
// `phase.out` gets [row, head, share] results, and after those their logarithms.
template <class H, int kShares>
DEVICE void attend_to_cache(Pass& pass, const Phase& phase) {
  constexpr int kToValue = H::kKeys * kPageTokens * H::kHead;
  const int count = pass.field(kTiles);
  const StepTiles<H, kShares> tiles(pass);
  for (int task = warp_in_grid(); task < count * H::kKeys * kShares; task += warps_in_grid()) {
    const int key_head = task % H::kKeys, share = task / H::kKeys / count;
    const auto tile = tiles[task / H::kKeys % count];
    const Range keys = tile.keys(share);
    if (keys.begin >= keys.end) continue;
    const auto look_up = [&](int key) {
      const long page = pass.field(pass.arguments.pages + tile.pages + key / kPageTokens);
      const long at = (page * 2 * H::kKeys + key_head) * kPageTokens + key % kPageTokens;
      return static_cast<const u16*>(phase.cache) + at * H::kHead;
    };
    // Each block of keys is on its way to L2 while the one before is worked on.
    const auto approach = [&](int key) {
      const u16* block = look_up(key);
      if (64 * lane() < 16 * H::kHead) prefetch(block + 64 * lane()), prefetch(block + kToValue + 64 * lane());
      return block;
    };
    const u16* next = approach(keys.begin);
    pass.grid.wait();

    const auto token = [](int half) { return (lane() / 4 + 8 * half) / H::kGroup; };
    const auto head = [&](int half) {
      return key_head * H::kGroup + (lane() / 4 + 8 * half) % H::kGroup;
    };
    const auto query = [&](int half) {
      const int at = (tile.row + token(half)) * H::kRow + head(half) * H::kHead;
      return token(half) < tile.rows ? static_cast<const u16*>(phase.x) + at : nullptr;
    };
    const Mix<H::kHead> mix(
        query(0), query(1), keys, H::kHead, kToValue,
        [&](int key) {
          const u16* block = next;
          if (key + 16 < keys.end) next = approach(key + 16);
          return block;
        },
        [&](int half, int key, float product) {
          return H::score(product, key - (tile.position + token(half)));
        });
    float* logarithms = static_cast<float*>(phase.out) + kRows * H::kWidth * kShares;
    UNROLL for (int half = 0; half < 2; ++half) {
      if (token(half) >= tile.rows) continue;
      const int at = ((tile.row + token(half)) * H::kCount + head(half)) * kShares + share;
      if (lane() % 4 == 0) logarithms[at] = mix.logarithm(half);
      mix.results(half, [&](int column, const Floats<8>& y) {
        store<float>(phase.out, at * H::kHead + column, y);
      });
    }
    meet_warp();
  }
  pass.grid.wait();
}

// A warp takes four columns of one head, and its lanes the runs.
template <class H, int kShares>
DEVICE void merge_shares(Pass& pass, const Phase& phase) {
  constexpr int kEach = kShares / 32;
  const int size = pass.field(kTokens) * H::kWidth;
  const StepTiles<H, kShares> tiles(pass);
  const float* logarithms = static_cast<const float*>(phase.x) + kRows * H::kWidth * kShares;
  pass.grid.wait();
  for (int at = 4 * warp_in_grid(); at < size; at += 4 * warps_in_grid()) {
    const auto tile = tiles.of_row(at / H::kWidth);
    float logarithm[kEach], peak = kLowest, total = 0;
    Floats<4> parts[kEach] = {}, y = {};
    UNROLL for (int i = 0; i < kEach; ++i) {
      const int share = 32 * i + lane(), index = at / H::kHead * kShares + share;
      const bool has_keys = tile.keys(share).begin < tile.end();
      logarithm[i] = has_keys ? logarithms[index] : kLowest;
      if (has_keys) parts[i] = Floats<4>::at(phase.x, index * H::kHead + at % H::kHead);
    }
    UNROLL for (int i = 0; i < kEach; ++i) peak = fmaxf(peak, logarithm[i]);
    peak = max_of<32>(peak);
    UNROLL for (int i = 0; i < kEach; ++i) {
      const float weight = exp2f(logarithm[i] - peak);
      total += weight;
      UNROLL for (int j = 0; j < 4; ++j) y[j] += weight * parts[i][j];
    }
    const float unit = 1 / sum_of<32>(total);
    UNROLL for (int j = 0; j < 4; ++j) y[j] = sum_of<32>(y[j]) * unit;
    if (lane() == 0) store<u16>(phase.out, at, y);
  }
}
