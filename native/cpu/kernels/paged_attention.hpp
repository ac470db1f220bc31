// Attention over the paged cache, which holds f32 or f16. In a page, each key head of a layer has
//
//   keys     [head width][32 tokens]
//   values   [32 tokens][head width]
//
// so that both products are a few rows of f32 times a strip that is read straight from the page.
// The rows are the queries that share the key head, of one token or of several. Sums run in the
// order of the positions, so a result does not depend on how a sequence was cut into steps.
#pragma once

#include "matrix.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kQueriesPerPass = tiles::kModelled ? 2 : kLanes == 16 ? 8 : 6;

inline size_t paged_attention_scratch(int max_length, int head_width) {
  const size_t scores = round_up(max_length, kPageTokens) + kBand;
  return sizeof(float) * kQueriesPerPass * (2 * head_width + scores);
}

// T is float, or uint16_t for f16.
template <class T>
class Pages {
 public:
  Pages(const PagedStep& step, const Task& task, int sequence, int head)
      : width_(step.out.width / step.heads),
        page_bytes_(step.cache.page_bytes),
        first_(step.cache.layer + sizeof(T) * 2 * kPageTokens * width_ * head),
        table_(task.group.paging.pages + sequence * task.group.paging.pages_step) {}

  T* keys(int page) const { return reinterpret_cast<T*>(first_ + table_[page] * page_bytes_); }
  T* values(int page) const { return keys(page) + kPageTokens * width_; }

  static CROSSLANE_INLINE Floats read(const T* from) {
    return sizeof(T) == 2 ? load_f16(from) : load(from);
  }

  static CROSSLANE_INLINE void write(T* to, Floats x) {
    sizeof(T) == 2 ? store_f16(to, x) : store(to, x);
  }

 private:
  const int width_;
  const size_t page_bytes_;
  byte* const first_;
  const int32_t* const table_;
};

template <class T>
void remember_as(const PagedStep& step, const Task& task) {
  const Matrix qkv(step.qkv, task.group);
  const int width = step.out.width / step.heads;
  const auto [begin, end] = share(task.rows, task.part, task.parts);
  for (int row = begin, sequence = 0; row < end; ++row) {
    give_way(task.stop);
    while (task.group.offsets[sequence + 1] <= row) ++sequence;
    const int position = task.group.tokens[2][row];
    const int page = position / kPageTokens, place = position % kPageTokens;
    const float* key = reinterpret_cast<const float*>(qkv[row].data) + step.out.width;
    for (int head = 0; head < step.kv_heads; ++head, key += width) {
      const Pages<T> pages(step, task, sequence, head);
      T *keys = pages.keys(page) + place, *values = pages.values(page) + place * width;
      for (int i = 0; i < width; i += kLanes) {
        T coded[kLanes];
        pages.write(coded, load(key + i));
        for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kPageTokens] = coded[lane];
        pages.write(values + i, load(key + step.kv_heads * width + i));
      }
    }
  }
}

inline void remember(const RememberStep& step, const Task& task) {
  step.cache.f16 ? remember_as<uint16_t>(step, task) : remember_as<float>(step, task);
}

struct FloatRows {
  float* data;
  size_t step;

  CROSSLANE_INLINE float* operator[](size_t row) const { return data + row * step; }
  CROSSLANE_INLINE FloatRows from(int column) const { return {data + column, step}; }
};

// sums (+)= x @ part, where `part` is [depth, width] of a page.
template <class T, int rows = kQueriesPerPass>
void multiply_page(int count, FloatRows x, const T* part, int depth, int width, FloatRows sums,
                   bool adds) {
  if constexpr (rows > 1) {
    if (count < rows) return multiply_page<T, rows - 1>(count, x, part, depth, width, sums, adds);
  }
  for (int column = 0; column < width; column += kStrip) {
    Floats low[rows], high[rows];
  CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
      low[r] = adds ? load(sums[r] + column) : Floats{};
      high[r] = adds ? load(sums[r] + column + kLanes) : Floats{};
    }
    const T* from = part + column;
    for (int k = 0; k < depth; ++k, from += width) {
      const Floats a = Pages<T>::read(from), b = Pages<T>::read(from + kLanes);
      CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) {
        const Floats same = splat(x[r][k]);
        low[r] += same * a, high[r] += same * b;
      }
    }
    CROSSLANE_UNROLL for (int r = 0; r < rows; ++r) store_strip(sums[r] + column, {low[r], high[r]});
  }
}

// From scores to unnormalized weights, which are zero outside `seen`. Returns their sum.
inline float weigh(float* scores, int count, Span seen) {
  for (int key = 0; key < seen.begin; ++key) scores[key] = kUnseen;
  for (int key = seen.end; key < count; ++key) scores[key] = kUnseen;
  Floats peak = splat(kUnseen), sum{};
  for (int key = 0; key < count; key += kStrip) {
    peak = max(peak, max(load(scores + key), load(scores + key + kLanes)));
  }
  const float highest = max_of(peak);
  for (int key = 0; key < count; key += kLanes) {
    const Floats weights = exp2<Type::f32>(load(scores + key) - highest);
    store(scores + key, weights);
    sum += weights;
  }
  return sum_of(sum);
}

// `queries` counts through the heads of one token that share `kv_head`, and then the next token's.
template <class T>
void attend(const PagedStep& step, const Task& task, int sequence, int kv_head, Span queries) {
  const Matrix qkv(step.qkv, task.group), out(step.out, task.group);
  const Pages<T> pages(step, task, sequence, kv_head);
  const int width = step.out.width / step.heads, sharing = step.heads / step.kv_heads;
  const int count = queries.end - queries.begin;
  auto row_of = [&](int r) { return task.group.offsets[sequence] + (queries.begin + r) / sharing; };
  auto column_of = [&](int r) { return (kv_head * sharing + (queries.begin + r) % sharing) * width; };
  auto seen_by = [&](int r) {
    const int position = task.group.tokens[2][row_of(r)];
    return Span{position - least(position, step.behind), position + 1};
  };
  const int first_page = seen_by(0).begin / kPageTokens, origin = first_page * kPageTokens;
  const int keys = seen_by(count - 1).end - origin, page_count = ceil_div(keys, kPageTokens);

  const FloatRows q{reinterpret_cast<float*>(task.scratch), size_t(width)};
  const FloatRows mixed{q[kQueriesPerPass], size_t(width)};
  const FloatRows scores{mixed[kQueriesPerPass], size_t(page_count) * kPageTokens + kBand};
  for (int r = 0; r < count; ++r) {
    const float* from = reinterpret_cast<const float*>(qkv[row_of(r)].data) + column_of(r);
    for (int i = 0; i < width; i += kLanes) store(q[r] + i, load(from + i) * (step.scale * kLog2E));
  }
  for (int page = 0; page < page_count; ++page) {
    give_way(task.stop);
    multiply_page(count, q, pages.keys(first_page + page), width, kPageTokens,
                  scores.from(page * kPageTokens), false);
  }
  float totals[kQueriesPerPass];
  for (int r = 0; r < count; ++r) {
    const Span seen = seen_by(r);
    totals[r] = weigh(scores[r], page_count * kPageTokens, {seen.begin - origin, seen.end - origin});
  }
  // The rest of the last page is another sequence's leavings, and zero times NaN is not zero.
  for (int page = 0; page < page_count; ++page) {
    give_way(task.stop);
    multiply_page(count, scores.from(page * kPageTokens), pages.values(first_page + page),
                  least(kPageTokens, keys - page * kPageTokens), width, mixed, page > 0);
  }
  for (int r = 0; r < count; ++r) {
    const Row to = out[row_of(r)];
    const float inverse = 1 / totals[r];
    for (int i = 0; i < width; i += kStrip) {
      const Strip y = load_strip(mixed[r] + i);
      to.write(step.out.type, column_of(r) + i, {y.low * inverse, y.high * inverse});
    }
  }
}

// Threads take passes in turn, which evens out a cost that grows along each sequence. Passes are
// smaller if that gives more threads one.
inline void paged_attention(const PagedStep& step, const Task& task) {
  const int32_t* offsets = task.group.offsets;
  const int each = least(kQueriesPerPass, ceil_div(offsets[task.rows] * step.heads, task.parts));
  for (int sequence = 0, turn = 0; sequence < task.rows; ++sequence) {
    const int queries = (offsets[sequence + 1] - offsets[sequence]) * (step.heads / step.kv_heads);
    for (int head = 0; head < step.kv_heads; ++head) {
      for (int first = 0; first < queries; first += each) {
        if (turn++ % task.parts != task.part) continue;
        const Span pass{first, least(first + each, queries)};
        step.cache.f16 ? attend<uint16_t>(step, task, sequence, head, pass)
                       : attend<float>(step, task, sequence, head, pass);
      }
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
