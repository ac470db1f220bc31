// Attention, one head of one sequence at a time, in f32 or bf16.
//
// The head's keys and values are repacked as weight panels, so that both products are the multiply
// that Linear uses, on tiles where there are any. Queries go 32 at a time: their scores are then a
// few KiB for a typical text, and the softmax reads them back from L1. Keys that none of the 32
// sees are skipped.
#pragma once

#include "multiply.hpp"

namespace crosslane::CROSSLANE_ISA {

inline size_t attention_scratch(int max_length, int head_width) {
  size_t keys = round_up(max_length, kWidthMultiple) + kBand;
  return sizeof(float) * (2 * keys * (head_width + kBlockRows) + kBlockRows * head_width);
}

template <Type type>
class Head {
 public:
  Head(const AttentionStep& step, const Task& task, int first, int length, int head)
      : step_(step),
        stop_(task.stop),
        qkv_(step.qkv, task.group),
        out_(step.out, task.group),
        first_(first),
        length_(length),
        head_(head),
        width_(step.out.width / step.heads),
        kv_head_(head / (step.heads / step.kv_heads)),
        head_lines_(width_ * kSize / kLine),
        padded_length_(round_up(length, kKeyMultiple)),
        key_lines_(padded_length_ * kSize / kLine),
        scores_step_(padded_length_ + kBand),  // off a power of two, for the cache's sake
        keys_(task.scratch),
        values_(keys_ + padded_length_ * width_ * kSize),
        queries_(values_ + padded_length_ * width_ * kSize, head_lines_, true),
        weights_(queries_.data + kBlockRows * width_ * kSize, key_lines_, true),
        scores_(reinterpret_cast<float*>(weights_.data + kBlockRows * padded_length_ * kSize)) {}

  void run() const {
    give_way(stop_);
    pack_keys();
    give_way(stop_);
    pack_values();
    for (int query = 0; query < length_; query += kBlockRows) {
      const int rows = least(kBlockRows, length_ - query);
      float inverse_sums[kBlockRows];
      const Span keys{seen_by(query).begin / kKeyMultiple * kKeyMultiple,
                      seen_by(query + rows - 1).end};
      score(query, rows, keys);
      give_way(stop_);
      softmax(query, rows, keys, inverse_sums);
      mix(query, rows, keys, inverse_sums);
    }
  }

 private:
  static constexpr int kSize = int(type);
  static constexpr int kKeyMultiple = kStrip > kLine / kSize ? kStrip : kLine / kSize;
  enum Part { kQuery, kKey, kValue };

  Span seen_by(int query) const {
    return {query - least(query, step_.behind), least(length_, query + 1 + step_.ahead)};
  }

  // Tokens past the end read as zeros: their weights are zero, but zero times NaN is not.
  CROSSLANE_INLINE const byte* source(Part part, int token, int offset) const {
    alignas(kLine) static constexpr byte zeros[kLine] = {};
    if (token >= length_) return zeros;
    const int head =
        part == kQuery ? head_ : step_.heads + (part - kKey) * step_.kv_heads + kv_head_;
    return qkv_[first_ + token].at(head * width_ * kSize + offset);
  }

  // A panel's columns are keys, and its depth runs along the head.
  void pack_keys() const {
    const Head h = *this;  // a copy that the stores cannot alias
    for (int key = 0; key < h.padded_length_; key += kLanes) {
      byte* to = h.keys_ + key / kStrip * h.head_lines_ * kPanelLine + key % kStrip * 4;
      for (int offset = 0; offset < h.width_ * kSize; offset += sizeof(Floats)) {
        Floats square[kLanes];
    CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = load(h.source(kKey, key + i, offset));
        }
        transpose(square);
        CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i, to += kPanelWord) store(to, square[i]);
      }
    }
  }

  // A panel's columns run along the head, and its depth is keys.
  void pack_values() const {
    const Head h = *this;
    for (int column = 0; column < h.width_; column += kLanes) {
      byte* to = h.values_ + column / kStrip * h.key_lines_ * kPanelLine + column % kStrip * 4;
      for (int key = 0; key < h.padded_length_; key += 4 / kSize, to += kPanelWord) {
        const byte* from = h.source(kValue, key, column * kSize);
        if constexpr (type == Type::f32) {
          store(to, load(from));
        } else {
          store(to, load_halves(from) | load_halves(h.source(kValue, key + 1, column * kSize))
                                            << 16);
        }
      }
    }
  }

  void score(int query, int rows, Span keys) const {
    const Head h = *this;
    for (int offset = 0; offset < h.width_ * kSize; offset += sizeof(Floats)) {
      for (int row = 0; row < rows; ++row) {
        store(h.queries_[row].at(offset), load(h.source(kQuery, query + row, offset)));
      }
    }
    Prefetcher none;
    for (int key = keys.begin; key < keys.end; key += kStrip) {
      const byte* panel = keys_ + key / kStrip * head_lines_ * kPanelLine;
      multiply<type>({queries_.data, queries_.band_step, panel, rows, head_lines_, scores_ + key,
                      scores_step_},
                     none, h.stop_);
    }
  }

  // The weights are left unnormalized: dividing the much narrower result is cheaper.
  void softmax(int query, int rows, Span keys, float* inverse_sums) const {
    const Head h = *this;
    const float scale = step_.scale * kLog2E, inverse_scale = 1 / step_.scale;
    const int padded = round_up(keys.end, kKeyMultiple), whole = keys.end / kLanes * kLanes;

    if (step_.distance_bias) {
      for (int row = 0; row < rows; ++row) {
        float* scores = h.scores_ + row * h.scores_step_;
        const float* bias = step_.distance_bias + h.head_ * step_.bias_stride - (query + row);
        for (int key = keys.begin; key < keys.end; key += kLanes) {
          store(scores + key, load(scores + key) + load(bias + key) * inverse_scale);
        }
      }
    }
    if (step_.behind < length_ || step_.ahead < length_) {
      for (int row = 0; row < rows; ++row) {
        float* scores = h.scores_ + row * h.scores_step_;
        const Span seen = seen_by(query + row);
        for (int key = keys.begin; key < seen.begin; ++key) scores[key] = kUnseen;
        for (int key = seen.end; key < keys.end; ++key) scores[key] = kUnseen;
      }
    }
    float peaks[kBlockRows];
    for (int row = 0; row < rows; ++row) {
      float* scores = h.scores_ + row * h.scores_step_;
      const Floats absent = splat(kUnseen);
      Floats peak = absent;
      for (int key = keys.begin; key < whole; key += kLanes) peak = max(peak, load(scores + key));
      for (int key = whole; key < padded; key += kLanes) {
        Floats masked = kLaneIndex < keys.end - key ? load(scores + key) : absent;
        store(scores + key, masked);
        peak = max(peak, masked);
      }
      peaks[row] = max_of(peak) * scale;
    }
    for (int row = 0; row < rows; ++row) {
      const float* scores = h.scores_ + row * h.scores_step_;
      const Row to = h.weights_[row];
      const float peak = peaks[row];
      Floats sum{};
      for (int key = keys.begin; key < padded; key += kStrip) {
        Strip s = load_strip(scores + key);
        s = {exp2<type>(s.low * scale - peak), exp2<type>(s.high * scale - peak)};
        sum += s.low + s.high;
        to.write(type, key, s);
      }
      inverse_sums[row] = 1 / sum_of(sum);
    }
  }

  void mix(int query, int rows, Span keys, const float* inverse_sums) const {
    const Head h = *this;
    const Type out_type = step_.out.type;
    alignas(kLine) float sums[kBlockRows * kStrip];
    const int skipped = keys.begin * kSize / kLine, lines = ceil_div(keys.end * kSize, kLine) - skipped;
    const byte* weights = weights_.data + skipped * kTile;
    Prefetcher none;
    for (int column = 0; column < h.width_; column += kStrip) {
      const byte* panel = values_ + (column / kStrip * key_lines_ + skipped) * kPanelLine;
      multiply<type>({weights, weights_.band_step, panel, rows, lines, sums, kStrip}, none, h.stop_);
      for (int row = 0; row < rows; ++row) {
        Strip y = load_strip(sums + row * kStrip);
        y = {y.low * inverse_sums[row], y.high * inverse_sums[row]};
        h.out_[h.first_ + query + row].write(out_type, h.head_ * h.width_ + column, y);
      }
    }
  }

  const AttentionStep step_;
  const Stop* const stop_;
  const Matrix qkv_, out_;
  const int first_, length_, head_, width_, kv_head_, head_lines_, padded_length_, key_lines_;
  const size_t scores_step_;
  byte *const keys_, *const values_;
  const Matrix queries_, weights_;
  float* const scores_;
};

// Threads share the heads of all the sequences by cost, which grows with the square of the length.
inline void attention(const AttentionStep& step, const Task& task) {
  const int32_t* offsets = task.group.offsets;
  auto cost_of = [&](int sequence) {
    int64_t length = offsets[sequence + 1] - offsets[sequence] + kBlockRows;
    return length * length;
  };
  int64_t total = 0, before = 0;
  for (int sequence = 0; sequence < task.rows; ++sequence) total += cost_of(sequence) * step.heads;
  const int64_t begin = total * task.part / task.parts, end = total * (task.part + 1) / task.parts;

  for (int sequence = 0; sequence < task.rows && before < end; ++sequence) {
    const int first = offsets[sequence] - offsets[0];
    const int length = offsets[sequence + 1] - offsets[sequence];
    for (int head = 0; head < step.heads; ++head, before += cost_of(sequence)) {
      if (before < begin || before >= end) continue;
      if (step.qkv.type == Type::f32) Head<Type::f32>(step, task, first, length, head).run();
      if (step.qkv.type == Type::bf16) Head<Type::bf16>(step, task, first, length, head).run();
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
