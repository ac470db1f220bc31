// Attention, one head of one sequence at a time, in f32 or bf16.
//
// The head's keys and values are repacked as weight panels, so that both products are the multiply
// that Linear uses, on tiles where there are any. Queries go 32 at a time, against one strip of
// keys at a time, so their scores never leave L1. Keys that none of the 32 sees are skipped.
//
// A softmax subtracts each row's peak only to stay in range, and finding it takes a pass of its
// own. So that is left out until a head's weights prove too large or too small.
#pragma once

#include "multiply.hpp"

namespace crosslane::CROSSLANE_ISA {

inline size_t attention_scratch(int max_length, int head_width) {
  size_t keys = round_up(max_length, kWidthMultiple);
  return sizeof(float) * (keys * (2 * head_width + kBlockRows) + kBlockRows * head_width);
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
        keys_(task.scratch),
        values_(keys_ + padded_length_ * width_ * kSize),
        queries_(values_ + padded_length_ * width_ * kSize, head_lines_, true),
        weights_(queries_.data + kBlockRows * width_ * kSize, key_lines_, true) {}

  void run() const {
    give_way(stop_);
    pack_keys();
    give_way(stop_);
    pack_values();
    bool needs_peaks = false;
    for (int query = 0; query < length_; query += kBlockRows) {
      const int rows = least(kBlockRows, length_ - query);
      const Block block{
          query,
          rows,
          {seen_by(query).begin / kKeyMultiple * kKeyMultiple, seen_by(query + rows - 1).end}};
      float peaks[kBlockRows] = {}, sums[kBlockRows];
      copy_queries(block);
      if (!needs_peaks) {
        weigh(block, peaks, sums);
        needs_peaks = !are_moderate(sums, rows);
      }
      if (needs_peaks) find_peaks(block, peaks), weigh(block, peaks, sums);
      mix(block, sums);
    }
  }

 private:
  static constexpr int kSize = int(type);
  static constexpr int kKeyMultiple = kStrip > kLine / kSize ? kStrip : kLine / kSize;
  enum Part { kQuery, kKey, kValue };

  struct Block {
    int query, rows;
    Span keys;
  };

  // Such sums leave half of the exponents for the values that their weights multiply.
  static bool are_moderate(const float* sums, int rows) {
    int count = 0;
    for (int row = 0; row < rows; ++row) count += (sums[row] > 0x1p-60f) & (sums[row] < 0x1p60f);
    return count == rows;
  }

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

  void copy_queries(const Block block) const {
    const Head h = *this;
    for (int offset = 0; offset < h.width_ * kSize; offset += sizeof(Floats)) {
      for (int row = 0; row < block.rows; ++row) {
        store(h.queries_[row].at(offset), load(h.source(kQuery, block.query + row, offset)));
      }
    }
  }

  void add_bias(const Block block, int key, float* scores) const {
    const float inverse_scale = 1 / step_.scale;
    const float* bias = step_.distance_bias + head_ * step_.bias_stride + (key - block.query);
    for (int row = 0; row < block.rows; ++row, --bias, scores += kStrip) {
      for (int i = 0; i < kStrip; i += kLanes) {
        store(scores + i, load(scores + i) + load(bias + i) * inverse_scale);
      }
    }
  }

  void hide_unseen(const Block block, int key, float* scores) const {
    const Head h = *this;
    for (int row = 0; row < block.rows; ++row, scores += kStrip) {
      const Span seen = h.seen_by(block.query + row);
      for (int i = 0; i < kStrip; i += kLanes) {
        const Words place = Words(kLaneIndex + (key + i - seen.begin));
        store(scores + i, place < unsigned(seen.end - seen.begin) ? load(scores + i) : kUnseen);
      }
    }
  }

  // Calls `use(key, scores)` on each strip. The next is multiplied first, so that the two overlap.
  CROSSLANE_INLINE void for_each_strip(const Block block, auto use) const {
    alignas(kLine) float buffers[2][kBlockRows * kStrip];
    const Span seen_by_all{seen_by(block.query + block.rows - 1).begin, seen_by(block.query).end};
    auto scores_of = [&](int key) { return buffers[key / kStrip % 2]; };
    auto score = [&](int key) {
      const byte* panel = keys_ + key / kStrip * head_lines_ * kPanelLine;
      multiply_near<type>({queries_.data, queries_.band_step, panel, block.rows, head_lines_,
                           scores_of(key), kStrip},
                          stop_);
    };
    const int end = round_up(block.keys.end, kKeyMultiple);
    score(block.keys.begin);
    for (int key = block.keys.begin; key < end; key += kStrip) {
      if (key + kStrip < end) score(key + kStrip);
      float* scores = scores_of(key);
      if (step_.distance_bias) add_bias(block, key, scores);
      if (key < seen_by_all.begin || key + kStrip > seen_by_all.end) hide_unseen(block, key, scores);
      use(key, scores);
    }
  }

  void find_peaks(const Block block, float* peaks) const {
    Floats highest[kBlockRows];
    for (Floats& each : highest) each = splat(kUnseen);
    for_each_strip(block, [&](int, const float* scores) {
      for (int row = 0; row < block.rows; ++row, scores += kStrip) {
        highest[row] = max(highest[row], max(load(scores), load(scores + kLanes)));
      }
    });
    for (int row = 0; row < block.rows; ++row) {
      peaks[row] = max_of(highest[row]) * (step_.scale * kLog2E);
    }
  }

  // The weights are left unnormalized: dividing the much narrower result is cheaper.
  void weigh(const Block block, const float* peaks, float* sums) const {
    const Matrix weights = weights_;
    const float scale = step_.scale * kLog2E;
    Floats totals[kBlockRows];
    CROSSLANE_UNROLL for (Floats& each : totals) each = Floats{};
    for_each_strip(block, [&](int key, const float* scores) {
      for (int band = 0; band < block.rows; band += kBand) {
        Row to{weights[band].at(key * kSize), kTile};
        const int end = least(band + kBand, block.rows);
        for (int row = band; row < end; ++row, scores += kStrip, to.data += kLine) {
          const Strip s{exp2_of_any<type>(load(scores) * scale - peaks[row]),
                        exp2_of_any<type>(load(scores + kLanes) * scale - peaks[row])};
          totals[row] += s.low + s.high;
          to.write(type, 0, s);
        }
      }
    });
    for (int row = 0; row < block.rows; row += kLanes) store(sums + row, sums_of(totals + row));
  }

  void mix(const Block block, const float* sums) const {
    const Head h = *this;
    const Type out_type = step_.out.type;
    alignas(kLine) float mixed[kBlockRows * kStrip], inverses[kBlockRows];
    for (int row = 0; row < block.rows; row += kLanes) store(inverses + row, 1 / load(sums + row));
    const int skipped = block.keys.begin * kSize / kLine;
    const int lines = ceil_div(block.keys.end * kSize, kLine) - skipped;
    const byte* weights = weights_.data + skipped * kTile;
    for (int column = 0; column < h.width_; column += kStrip) {
      const byte* panel = values_ + (column / kStrip * key_lines_ + skipped) * kPanelLine;
      multiply_near<type>({weights, weights_.band_step, panel, block.rows, lines, mixed, kStrip},
                          h.stop_);
      for (int row = 0; row < block.rows; ++row) {
        Strip y = load_strip(mixed + row * kStrip);
        y = {y.low * inverses[row], y.high * inverses[row]};
        h.out_[h.first_ + block.query + row].write(out_type, h.head_ * h.width_ + column, y);
      }
    }
  }

  const AttentionStep step_;
  const Stop* const stop_;
  const Matrix qkv_, out_;
  const int first_, length_, head_, width_, kv_head_, head_lines_, padded_length_, key_lines_;
  byte *const keys_, *const values_;
  const Matrix queries_, weights_;
};

// Threads share the heads of all the sequences by cost, which grows with the square of the length.
// If the parts divide the heads, each is a run of heads.
inline void attention(const AttentionStep& step, const Task& task) {
  const int32_t* offsets = task.group.offsets;
  auto cost_of = [&](int sequence) {
    int64_t length = offsets[sequence + 1] - offsets[sequence] + kBlockRows;
    return length * length;
  };
  int64_t total = 0, before = 0;
  for (int sequence = 0; sequence < task.rows; ++sequence) total += cost_of(sequence) * step.heads;
  const int64_t begin = total * task.part / task.parts, end = total * (task.part + 1) / task.parts;

  for (int head = 0; head < step.heads && before < end; ++head) {
    for (int sequence = 0; sequence < task.rows; before += cost_of(sequence++)) {
      if (before < begin || before >= end) continue;
      const int first = offsets[sequence] - offsets[0];
      const int length = offsets[sequence + 1] - offsets[sequence];
      if (step.qkv.type == Type::f32) Head<Type::f32>(step, task, first, length, head).run();
      if (step.qkv.type == Type::bf16) Head<Type::bf16>(step, task, first, length, head).run();
    }
  }
}

}  // namespace crosslane::CROSSLANE_ISA
