// Reading quantized weights, which pack.hpp lays out: 32 of depth by one vector of columns.
#pragma once

#include "vector.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr int kBlockWords = kBlockDepth / 4;

// Weight = scales[word / 4] * (code - kZero) - minimum, for the four codes in each lane's word.
template <Format format>
class Block {
 public:
  static constexpr int kBits = kCodings[int(format)].bits, kZero = kCodings[int(format)].zero;
  static constexpr bool kHasMinimum = format == Format::q4_k || format == Format::q5_k;
  static constexpr bool kTwoScales = format == Format::q6_k;
  static constexpr bool kInRuns = kCodings[int(format)].in_runs;
  static constexpr int kBytes = kStrip * (2 + 4 * kBits), kRunHeader = kInRuns ? 4 * kStrip : 0;

  // `half` is which of the panel's two vectors.
  CROSSLANE_INLINE Block(const byte* panel, unsigned index, int half) {
    run_ = panel + size_t(index / kRunBlocks) * (kRunHeader + kRunBlocks * kBytes);
    const byte* block =
        kInRuns ? run_ + kRunHeader + index % kRunBlocks * kBytes : panel + size_t(index) * kBytes;
    run_ += half * sizeof(Halves);
    factors_ = block + half * sizeof(Halves);
    planes_ = block + 2 * kStrip + half * sizeof(Words);
  }

  CROSSLANE_INLINE Words codes(int word) const {
    if constexpr (kBits == 8) return plane(word);
    const Words low = plane(word / 2) >> word % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kBits == 4) return low;
    constexpr int extra = kBits - 4;
    const Words high = plane(4 + word * extra / 8);
    const int at = word * extra % 8;
    return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & 0x10101010 * (2 * extra - 1));
  }

  CROSSLANE_INLINE Floats scale(int group) const {
    if constexpr (!kInRuns) return load_f16(factors_);
    return load_f16(run_) * factor(kTwoScales ? group : 0);
  }

  CROSSLANE_INLINE Floats minimum() const { return load_f16(run_ + 2 * kStrip) * factor(1); }

  // Every product here is exact, so these are the file's weights to the last bit.
  CROSSLANE_INLINE void expand(auto use) const {
    const Floats scales[2] = {scale(0), scale(1)}, taken = kHasMinimum ? minimum() : Floats{};
    CROSSLANE_UNROLL for (int word = 0; word < kBlockWords; ++word) {
      const Words four = codes(word);
      Floats weights[4];
      CROSSLANE_UNROLL for (int i = 0; i < 4; ++i) {
        weights[i] = to_floats(Ints(four >> 8 * i & 255) - kZero) * scales[word / 4] - taken;
      }
      use(word, weights);
    }
  }

 private:
  CROSSLANE_INLINE Words plane(int index) const {
    return load<Words>(planes_ + index * 2 * sizeof(Words));
  }

  CROSSLANE_INLINE Floats factor(int which) const {
    return to_floats(Ints(load_halves(factors_) << (24 - 8 * which)) >> 24);
  }

  const byte *run_, *factors_, *planes_;
};

// Calls `use.operator()<format>()`, for any format but the dense one.
CROSSLANE_INLINE void with_format(Format format, auto use) {
  if (format == Format::q8_0) use.template operator()<Format::q8_0>();
  if (format == Format::q4_0) use.template operator()<Format::q4_0>();
  if (format == Format::q5_0) use.template operator()<Format::q5_0>();
  if (format == Format::q4_k) use.template operator()<Format::q4_k>();
  if (format == Format::q5_k) use.template operator()<Format::q5_k>();
  if (format == Format::q6_k) use.template operator()<Format::q6_k>();
}

}  // namespace crosslane::CROSSLANE_ISA
