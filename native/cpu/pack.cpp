#include "pack.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace crosslane {
namespace {

void to_bf16(const float* weights, int depth, std::byte* to) {
  for (int k = 0; k < depth; ++k) {
    const uint32_t bits = std::bit_cast<uint32_t>(weights[k]);
    const uint16_t rounded =
        std::isnan(weights[k]) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(to + 2 * k, &rounded, 2);
  }
}

// The bits of magnitudes order as the magnitudes do, with NaN on top, and compare in vectors.
int32_t magnitude(float x) { return std::bit_cast<int32_t>(x) & 0x7fffffff; }

// Symmetric, with one scale for the column. AVX2 sums four products in 16 bits: two neighbours, and
// the same two of the next word. That holds if the codes of one sign among them add up to at most
// 128, rounding included. Scaling for that costs far less than dropping to 6 bits.
void to_i8(const float* weights, int depth, bool short_sums, std::byte* to, float& scale,
           float& sum) {
  int32_t largest = 0;
  for (int k = 0; k < depth; ++k) largest = std::max(largest, magnitude(weights[k]));
  if (short_sums) {
    for (int k = 0; k < depth; k += k % 8 ? 6 : 2) {
      const float a = weights[k], b = weights[k + 1], c = weights[k + 4], d = weights[k + 5];
      const float sizes = std::abs(a) + std::abs(b) + std::abs(c) + std::abs(d);
      largest = std::max(largest, magnitude(.501f * (sizes + std::abs(a + b + c + d))));
    }
  }
  scale = std::bit_cast<float>(largest) / 127;
  const bool codable = std::isnormal(scale);  // if not, the scale alone makes the result 0 or NaN
  const float inverse = codable ? 1 / scale : 0;
  int total = 0;
  for (int k = 0; k < depth; ++k) {
    const float scaled = codable ? weights[k] * inverse : 0;
    const int code = int(scaled + std::copysign(.5f, scaled));
    to[k] = std::byte(code);
    total += code;
  }
  sum = total * scale;
}

}  // namespace

PackedWeight reserve(Format format, Type type, int columns, int depth, const Kernels& kernels,
                     Memory& memory) {
  const Coding coding = kCodings[int(format)];
  const size_t blocks = depth / kBlockDepth;
  const size_t column_bytes =
      format == Format::dense
          ? (depth * int(type) + kLine - 1) / kLine * kLine
          : blocks * (2 + 4 * coding.bits) + (coding.in_runs ? blocks / kRunBlocks * 4 : 0);
  const bool scaled = format == Format::dense && type == Type::i8;
  float* scales = scaled ? memory.take<float>(columns) : nullptr;
  float* sums = scaled ? memory.take<float>(columns) : nullptr;
  std::byte* panels = memory.take(columns * column_bytes);
  return {format, type, columns, depth, kernels.panel_width * column_bytes, panels, scales, sums};
}

void fill_dense(const PackedWeight& weight, int begin, int count, const float* rows,
                const Kernels& kernels) {
  const int width = kernels.panel_width, depth = weight.depth;
  const size_t words = weight.panel_bytes / width / 4;
  const Type type = weight.type;
  std::vector<uint32_t> staged(width * words);  // one panel, a column at a time
  for (int first = begin; first < begin + count; first += width) {
    for (int i = 0; i < width; ++i) {
      const int column = first + i;
      const float* from = rows + size_t(column - begin) * depth;
      auto* to = reinterpret_cast<std::byte*>(&staged[i * words]);
      if (type == Type::f32) std::memcpy(to, from, depth * sizeof(float));
      if (type == Type::bf16) to_bf16(from, depth, to);
      if (type == Type::i8) {
        to_i8(from, depth, kernels.short_sums, to, weight.scales[column], weight.sums[column]);
      }
    }
    uint32_t* panel = reinterpret_cast<uint32_t*>(weight.panels) + first * words;
    for (size_t word = 0; word < words; ++word) {
      for (int i = 0; i < width; ++i) *panel++ = staged[i * words + word];
    }
  }
}

}  // namespace crosslane
