// Weights are packed once, into the order in which the multiply reads them.
//
// A 32-bit word holds the next one f32, two bf16 or four i8 weights of one output column. A panel
// is `panel_width` columns, stored a word of depth at a time:
//
//   panel 0   word 0 of columns 0-31 | word 1 of columns 0-31 | ...
//   panel 1   word 0 of columns 32-63 | ...
//
// Sixteen words of depth by sixteen columns are an AMX tile, and one word by sixteen columns is the
// vector that AVX-512's dot products take. Depth is padded with zeros to whole lines.
#pragma once

#include "memory.hpp"
#include "steps.hpp"

namespace crosslane {

// `weight` is [columns, depth], both multiples of kWidthMultiple.
PackedWeight pack(const float* weight, int columns, int depth, Type type, const Kernels& kernels,
                  Memory& memory);

}  // namespace crosslane
