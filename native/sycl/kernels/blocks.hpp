// Reading quantized weights. The planes are those of backends/repacking.py, with the rows in panels
// so that neighbouring work-items, which take neighbouring rows, read neighbouring words:
//
//     plane[row / kPanel][element][row % kPanel]
//
// The format is a branch that a whole launch takes alike, and not a template, so one kernel serves
// them all. No product here has more than 24 bits, so the weights equal the `gguf` package's.
#pragma once

#include "../step.hpp"

namespace crosslane {

constexpr int kPanel = 16, kBlock = 32;

class Blocks {
 public:
  int rows, count;  // of blocks in a row

  explicit Blocks(const Arguments& a)
      : rows(a.whole("rows")),
        count(a.whole("depth") / kBlock),
        bits_(a.whole("bits")),
        low_(a.pointer<const uint32_t>("low")),
        high_(a.pointer<const uint32_t>("high")),
        scales_(a.pointer<const void>("scales")),
        subscales_(a.pointer<const uint16_t>("subscales")) {}

  // use(i, weights) for each 8 weights, from the block's i-th on. The last panel is whole.
  template <class Use>
  void expand(size_t panel, size_t lane, size_t block, Use use) const {
    const size_t index = panel * count + block;
    const Scaling scaling = scaling_of(index, lane);
#pragma unroll
    for (int word = 0; word < kBlock / 8; ++word) {
      uint32_t codes[8];
      read_codes(index, lane, word, codes);
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights[i] = int(codes[i]) * scaling.scale[word / 2] - scaling.offset[word / 2];
      }
      use(8 * word, weights);
    }
  }

 private:
  struct Scaling {
    float scale[2], offset[2];  // of each half of a block
  };

  static float low_half(uint32_t bits) { return sycl::bit_cast<sycl::half>(uint16_t(bits)); }

  Scaling scaling_of(size_t index, size_t lane) const {
    const auto halves = static_cast<const sycl::half*>(scales_);
    if (!subscales_) {
      const float scale = halves[index * kPanel + lane], offset = scale * (1 << (bits_ - 1));
      return {{scale, scale}, {offset, offset}};
    }
    const uint32_t small = subscales_[index * kPanel + lane];
    const size_t run = index / 8 * kPanel + lane;
    if (bits_ == 6) {
      const float whole = halves[run];
      const float first = whole * int8_t(small), second = whole * int8_t(small >> 8);
      return {{first, second}, {32 * first, 32 * second}};
    }
    const uint32_t pair = static_cast<const uint32_t*>(scales_)[run];
    const float scale = low_half(pair) * int(small & 255);
    const float offset = low_half(pair >> 16) * int(small >> 8);
    return {{scale, scale}, {offset, offset}};
  }

  void read_codes(size_t index, size_t lane, int word, uint32_t (&codes)[8]) const {
    if (bits_ == 8) {
      const size_t at = (8 * index + 2 * word) * kPanel + lane;
      const uint32_t words[2] = {low_[at], low_[at + kPanel]};
#pragma unroll
      for (int i = 0; i < 8; ++i) codes[i] = words[i / 4] >> i % 4 * 8 & 255;
      return;
    }
    const uint32_t low = low_[(4 * index + word) * kPanel + lane];
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = low >> 4 * i & 15;
    if (bits_ == 5) add_high<1>(index, lane, word, codes);
    if (bits_ == 6) add_high<2>(index, lane, word, codes);
  }

  template <int kExtra>
  void add_high(size_t index, size_t lane, int word, uint32_t (&codes)[8]) const {
    const int bit = 8 * kExtra * word;
    const uint32_t high = high_[(kExtra * index + bit / 32) * kPanel + lane] >> bit % 32;
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] |= (high >> kExtra * i & (2 * kExtra - 1)) << 4;
  }

  int bits_;
  const uint32_t *low_, *high_;
  const void* scales_;
  const uint16_t* subscales_;
};

}  // namespace crosslane
