// Lookup: a token's row is one column of a packed weight. A model whose output matrix is its table
// of words then holds it once.
#pragma once

#include "blocks.hpp"
#include "multiply.hpp"

namespace crosslane::CROSSLANE_ISA {

inline void lookup(const LookupStep& step, const Task& task) {
  const PackedWeight words = step.words;
  for_each_row(step.out, task, [&](int token, float* y) {
    const int id = task.group.tokens[0][token], column = id % kStrip;
    const byte* panel = words.panels + id / kStrip * words.panel_bytes;
    if (words.format == Format::dense) {
      const byte* from = panel + 4 * column;
      for (int i = 0; i < words.depth; from += kPanelWord) {
        const uint32_t word = load<uint32_t>(from);
        if (words.type == Type::bf16) store(y + i++, word << 16);
        store(y + i++, words.type == Type::bf16 ? word & 0xffff0000 : word);
      }
    }
    with_format(words.format, [&]<Format format> {
      for (int block = 0; block < words.depth / kBlockDepth; ++block) {
        Block<format>(panel, block, column / kLanes).expand([&](int word, const Floats* four) {
          for (int i = 0; i < 4; ++i) {
            y[block * kBlockDepth + 4 * word + i] = four[i][column % kLanes];
          }
        });
      }
    });
  });
}

}  // namespace crosslane::CROSSLANE_ISA
