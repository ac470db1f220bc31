// From the blocks of a GGUF file to the panels that pack.hpp draws. No weight changes.
#include <cstring>

#include "pack.hpp"

namespace crosslane {
namespace {

// One row's 32 weights.
struct Unpacked {
  uint8_t codes[kBlockDepth];
  uint8_t factors[2];
  uint8_t run[4];  // two f16
};

uint8_t nibble(uint8_t byte, int which) { return byte >> 4 * which & 15; }

// An f16 scale; for Q5_0, 32 high bits; then the codes, with weight i + 16 above weight i.
void unpack_simple(Format format, const uint8_t* from, Unpacked& to) {
  std::memcpy(to.factors, from, 2);
  if (format == Format::q8_0) {
    for (int i = 0; i < 32; ++i) to.codes[i] = from[2 + i] ^ 128;
    return;
  }
  const uint8_t* low = from + (format == Format::q5_0 ? 6 : 2);
  for (int i = 0; i < 16; ++i)
    to.codes[i] = nibble(low[i], 0), to.codes[i + 16] = nibble(low[i], 1);
  if (format != Format::q5_0) return;
  for (int i = 0; i < 32; ++i) to.codes[i] |= (from[2 + i / 8] >> i % 8 & 1) << 4;
}

// Two f16; 8 scales and 8 minimums of 6 bits; for Q5_K, 32 bytes with a high bit for each block;
// then 32 bytes for each two blocks.
void unpack_with_minimum(Format format, const uint8_t* from, int block, Unpacked& to) {
  std::memcpy(to.run, from, 4);
  const uint8_t *factors = from + 4, *high = from + 16;
  for (int which = 0; which < 2; ++which) {
    const uint8_t first = factors[4 * which + block % 4];
    to.factors[which] =
        block < 4 ? first & 63 : nibble(factors[4 + block], which) | first >> 6 << 4;
  }
  const uint8_t* low = high + (format == Format::q5_k ? 32 : 0) + block / 2 * 32;
  for (int i = 0; i < 32; ++i) to.codes[i] = nibble(low[i], block % 2);
  if (format != Format::q5_k) return;
  for (int i = 0; i < 32; ++i) to.codes[i] |= (high[i] >> block & 1) << 4;
}

// For each four blocks, 64 bytes of low bits; for each four, 32 of high bits; 16 scales; an f16.
void unpack_q6_k(const uint8_t* from, int block, Unpacked& to) {
  const uint8_t* low = from + block / 4 * 64 + block % 2 * 32;
  const uint8_t* high = from + 128 + block / 4 * 32;
  for (int i = 0; i < 32; ++i) {
    to.codes[i] = nibble(low[i], block % 4 / 2) | (high[i] >> block % 4 * 2 & 3) << 4;
  }
  std::memcpy(to.factors, from + 192 + 2 * block, 2);
  std::memcpy(to.run, from + 208, 2);
}

Unpacked unpack(Format format, const uint8_t* row, int block) {
  const Coding coding = kCodings[int(format)];
  const uint8_t* from = row + (coding.in_runs ? block / kRunBlocks : block) * coding.file_bytes;
  Unpacked to{};
  if (!coding.in_runs) {
    unpack_simple(format, from, to);
  } else if (format == Format::q6_k) {
    unpack_q6_k(from, block % kRunBlocks, to);
  } else {
    unpack_with_minimum(format, from, block % kRunBlocks, to);
  }
  return to;
}

void to_planes(const Unpacked& block, int bits, uint32_t (&planes)[8]) {
  uint32_t words[8];
  std::memcpy(words, block.codes, sizeof words);
  const int extra = bits - 4;
  for (int word = 0; word < 8; ++word) {
    if (bits == 8) {
      planes[word] = words[word];
      continue;
    }
    planes[word / 2] |= (words[word] & 0x0f0f0f0f) << word % 2 * 4;
    planes[4 + word * extra / 8] |= (words[word] >> 4 & 0x03030303) << word * extra % 8;
  }
}

}  // namespace

size_t file_bytes(Format format, int depth) {
  const Coding coding = kCodings[int(format)];
  return size_t(depth) / kBlockDepth / (coding.in_runs ? kRunBlocks : 1) * coding.file_bytes;
}

void fill_blocks(const PackedWeight& weight, int first, int count, const uint8_t* rows, int width) {
  const Coding coding = kCodings[int(weight.format)];
  for (int column = first; column < first + count; ++column) {
    const uint8_t* row = rows + (column - first) * file_bytes(weight.format, weight.depth);
    std::byte* to = weight.panels + column / width * weight.panel_bytes;
    auto put = [&](const void* field, size_t size) {
      std::memcpy(to + column % width * size, field, size);
      to += width * size;
    };
    for (int index = 0; index < weight.depth / kBlockDepth; ++index) {
      const Unpacked block = unpack(weight.format, row, index);
      if (coding.in_runs && index % kRunBlocks == 0) put(block.run, 2), put(block.run + 2, 2);
      put(block.factors, 2);
      uint32_t planes[8] = {};
      to_planes(block, coding.bits, planes);
      for (int plane = 0; plane < coding.bits; ++plane) put(planes + plane, 4);
    }
  }
}

}  // namespace crosslane
