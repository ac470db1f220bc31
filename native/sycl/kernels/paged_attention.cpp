// Attention over a layer's cache, which is [pages, keys or values, kv heads] of
//
//     keys     [head width, kPageTokens]    a work-item scores one key
//     values   [kPageTokens, head width]    a work-item mixes one column
//
// so neighbours read neighbouring numbers of both. A work-group takes a tile of the queries that
// share a key, over tokens and heads, and walks two pages at a time with an online softmax. A small
// step has too few tiles to fill a GPU, so several work-groups each take a share of a tile's keys,
// and their results are merged.
#include <cmath>

#include "rows.hpp"

namespace crosslane {
namespace {

constexpr int kPages = 2, kKeys = kPages * kPageTokens;
constexpr int kSmallTile = 4, kLargeTile = 16;
constexpr int kMostSplits = 16, kLeastShare = 2 * kKeys;
constexpr float kLowest = -3e38f;  // finite, so that a query that has seen no key gets no NaN

struct Layer {
  Tensor out, qkv, cache;
  float* shares;  // [tokens, heads, splits, the mixed values | their peak | their total]
  int heads, kv_heads, width, behind;
  float scale;

  // Where a page has a head. The values' heads follow the keys'.
  size_t start(size_t page, size_t head) const {
    return (page * 2 * kv_heads + head) * width * kPageTokens;
  }
  float* share(size_t row, size_t head, int splits, int split) const {
    return shares + ((row * heads + head) * splits + split) * (width + 2);
  }
  size_t local_bytes(int tile) const { return tile * (2 * width + kKeys + 3) * sizeof(float); }
};

const int32_t* pages_of(const Batch& batch, size_t sequence) {
  return batch.pages + sequence * batch.page_columns;
}

void remember(sycl::queue& queue, const Batch& batch, const Layer& layer) {
  const uint32_t pairs = 2 * layer.kv_heads;
  for_elements(queue, size_t(batch.tokens) * pairs, layer.width, [=](uint32_t index, size_t i) {
    const uint32_t row = index / pairs, head = index % pairs, position = batch.positions[row];
    const size_t page = pages_of(batch, batch.sequence_of[row])[position / kPageTokens];
    const size_t token = position % kPageTokens;
    const size_t at = head < pairs / 2 ? i * kPageTokens + token : token * layer.width + i;
    layer.cache.store(0, layer.start(page, head) + at,
                      layer.qkv.load(row, (layer.heads + head) * layer.width + i));
  });
}

// Queries `first` to `first + count` of a sequence, where query n is head n % group of its token
// n / group. Each sequence gets one tile more than it fills, so the host need not list them.
struct Tile {
  int sequence, first, count;
  int row, position;  // of the sequence's first token in this step

  Tile(const Batch& batch, int group, int size, int index) : sequence(0) {
    const auto first_tile = [&](int of) { return batch.offsets[of] * group / size + of; };
    for (int end = batch.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (first_tile(middle) <= index) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    row = batch.offsets[sequence], position = batch.positions[row];
    first = (index - first_tile(sequence)) * size;
    count = sycl::min(size, (batch.offsets[sequence + 1] - row) * group - first);
  }
};

// A query's softmax so far. `decay` is what its last round did to the earlier ones.
struct Running {
  float peak, total, decay;

  // Turns a round's scores into weights. Only the team's first work-item touches `this`.
  void take(Team team, float* scores) {
    const bool leads = team.lane() == 0;
    float highest = leads ? peak : kLowest, sum = 0;
    team.each(kKeys, [&](size_t i) { highest = sycl::fmax(highest, scores[i]); });
    highest = team.max(highest);
    team.each(kKeys, [&](size_t i) { sum += scores[i] = sycl::exp(scores[i] - highest); });
    sum = team.sum(sum);
    if (leads) {
      decay = sycl::exp(peak - highest);
      peak = highest, total = total * decay + sum;
    }
  }
};

template <int kTile>
void attend(sycl::queue& queue, const Batch& batch, const Layer& layer, int splits) {
  const int group = layer.heads / layer.kv_heads;
  const size_t width = layer.width, tiles = batch.tokens * group / kTile + batch.sequences;
  const sycl::range<3> all(layer.kv_heads * splits, tiles * kPages, kPageTokens);
  const sycl::nd_range<3> range(all, {1, kPages, kPageTokens});
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<float, 1> queries(width * kTile, handler), mixed(kTile * width, handler);
    sycl::local_accessor<float, 1> weights(kTile * kKeys, handler);
    sycl::local_accessor<Running, 1> running(kTile, handler);
    handler.parallel_for(range, [=](sycl::nd_item<3> item) {
      const Tile tile(batch, group, kTile, item.get_group(1));
      if (tile.count <= 0) return;
      const int kv_head = item.get_group(0) / splits, split = item.get_group(0) % splits;
      const size_t band = item.get_local_id(1), lane = item.get_local_id(2);
      const Team team{item.get_sub_group()};
      const auto token_of = [&](int query) { return (tile.first + query) / group; };
      const auto head_of = [&](int query) {
        return kv_head * group + (tile.first + query) % group;
      };
      // A head's width is a multiple of kPageTokens, so these loops do not diverge.
      const auto each_column = [&](auto visit) {
        for (size_t from = band * kPageTokens; from < width; from += kKeys) visit(from + lane);
      };

      for (int query = 0; query < kTile; ++query) {
        const int live = sycl::min(query, tile.count - 1);
        each_column([&](size_t i) {
          const float x = layer.qkv.load(tile.row + token_of(live), head_of(live) * width + i);
          queries[i * kTile + query] = x * layer.scale;
          mixed[query * width + i] = 0;
        });
      }
      if (band == 0 && lane < kTile) running[lane] = {kLowest, 0, 0};

      const int32_t* pages = pages_of(batch, tile.sequence);
      const int newest = tile.position + token_of(tile.count - 1);
      const int oldest = sycl::max(tile.position + token_of(0) - layer.behind, 0) & -kPageTokens;
      const int share = ((newest - oldest) / (splits * kKeys) + 1) * kKeys;
      const int begin = oldest + split * share, end = sycl::min(begin + share, newest + 1);
      sycl::group_barrier(item.get_group());
      for (int from = begin; from < end; from += kKeys) {
        float scores[kTile] = {};
        const int first_key = from + band * kPageTokens;
        if (first_key < end) {
          const size_t keys = layer.start(pages[first_key / kPageTokens], kv_head) + lane;
          for (size_t i = 0; i < width; ++i) {
            const float key = layer.cache.load(0, keys + i * kPageTokens);
#pragma unroll
            for (int query = 0; query < kTile; ++query) {
              scores[query] += key * queries[i * kTile + query];
            }
          }
        }
#pragma unroll
        for (int query = 0; query < kTile; ++query) {
          const int age = tile.position + token_of(query) - first_key - int(lane);
          weights[query * kKeys + band * kPageTokens + lane] =
              age >= 0 && age <= layer.behind ? scores[query] : -INFINITY;
        }
        sycl::group_barrier(item.get_group());

        for (int query = team.group.get_group_linear_id(); query < tile.count;
             query += team.group.get_group_linear_range()) {
          running[query].take(team, &weights[query * kKeys]);
        }
        sycl::group_barrier(item.get_group());

        // What a page has beyond `end` may be another sequence's NaNs, so it is not read.
        each_column([&](size_t i) {
          float sums[kTile] = {};
          for (int top = 0; top < kKeys && from + top < end; top += kPageTokens) {
            const size_t page = pages[(from + top) / kPageTokens];
            const size_t values = layer.start(page, layer.kv_heads + kv_head) + i;
            const size_t count = sycl::min(kPageTokens, end - from - top);
            for (size_t key = 0; key < count; ++key) {
              const float value = layer.cache.load(0, values + key * width);
#pragma unroll
              for (int query = 0; query < kTile; ++query) {
                sums[query] += value * weights[query * kKeys + top + key];
              }
            }
          }
#pragma unroll
          for (int query = 0; query < kTile; ++query) {
            float& sum = mixed[query * width + i];
            sum = sum * running[query].decay + sums[query];
          }
        });
        sycl::group_barrier(item.get_group());
      }

      for (int query = 0; query < tile.count; ++query) {
        const size_t row = tile.row + token_of(query), head = head_of(query);
        const Running softmax = running[query];
        if (splits == 1) {
          each_column([&](size_t i) {
            layer.out.store(row, head * width + i, mixed[query * width + i] / softmax.total);
          });
        } else {
          float* to = layer.share(row, head, splits, split);
          each_column([&](size_t i) { to[i] = mixed[query * width + i]; });
          if (band == 0 && lane == 0) to[width] = softmax.peak, to[width + 1] = softmax.total;
        }
      }
    });
  });
}

void merge(sycl::queue& queue, const Batch& batch, const Layer& layer, int splits) {
  const uint32_t heads = layer.heads, width = layer.width;
  for_elements(queue, size_t(batch.tokens) * heads, width, [=](uint32_t index, size_t i) {
    const uint32_t row = index / heads, head = index % heads;
    float peak = kLowest, sum = 0, total = 0;
    for (int split = 0; split < splits; ++split) {
      peak = sycl::fmax(peak, layer.share(row, head, splits, split)[width]);
    }
    for (int split = 0; split < splits; ++split) {
      const float* share = layer.share(row, head, splits, split);
      const float weight = sycl::exp(share[width] - peak);
      sum += weight * share[i], total += weight * share[width + 1];
    }
    layer.out.store(row, head * width + i, sum / total);
  });
}

Launch paged_attention(const Arguments& a) {
  const Tensor out = a.tensor("out");
  const int heads = a.whole("heads"), share_rows = a.whole("share_rows");
  const Layer layer{.out = out,
                    .qkv = a.tensor("qkv"),
                    .cache = a.tensor("cache"),
                    .shares = a.pointer<float>("shares"),
                    .heads = heads,
                    .kv_heads = a.whole("kv_heads"),
                    .width = out.width / heads,
                    .behind = a.whole("behind"),
                    .scale = a.real("scale")};
  const size_t room = std::min<size_t>(a.traits.local_bytes, 32 << 10);
  if (layer.local_bytes(kSmallTile) > room) throw too_wide(layer.width);
  return [=](sycl::queue& queue, const Batch& batch) {
    const bool is_large = batch.longest * (heads / layer.kv_heads) > 2 * kSmallTile &&
                          layer.local_bytes(kLargeTile) <= room;
    const int keys = std::min(batch.page_columns * kPageTokens, layer.behind + 1);
    const int splits = std::clamp<int>(ceil_div(keys, kLeastShare), 1,
                                       std::clamp(share_rows / batch.tokens, 1, kMostSplits));
    remember(queue, batch, layer);
    (is_large ? attend<kLargeTile> : attend<kSmallTile>)(queue, batch, layer, splits);
    if (splits > 1) merge(queue, batch, layer, splits);
  };
}
const Kernel kPagedAttention("paged_attention", paged_attention);

}  // namespace
}  // namespace crosslane
