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
//
// A quantized panel is stored a block of 32 deep at a time. Each field is there for every column
// before the next begins, and a code is unsigned:
//
//   run header   f16 scale | f16 scale of the minimums     before every 8 blocks of a K format
//   factors      an f16 scale, or for a K format two bytes: a scale and a minimum, or two scales
//   planes       a word for each bit of a code. With 8 bits, plane i is word i of depth.
//                With fewer, the nibbles of plane i are the low bits of words 2i and 2i + 1, and
//                the bytes of planes 4 and 5 hold the high bits of each word in turn.
#pragma once

#include "memory.hpp"
#include "steps.hpp"

namespace crosslane {

// All zeros. `columns` and `depth` are multiples of kWidthMultiple.
PackedWeight reserve(Format format, Type type, int columns, int depth, const Kernels& kernels,
                     Memory& memory);

// Columns `first` to `first + count`, both multiples of kWidthMultiple, from [count, depth].
void fill_dense(const PackedWeight& weight, int first, int count, const float* rows,
                const Kernels& kernels);

// Any columns, each from `file_bytes` of GGUF's blocks.
void fill_blocks(const PackedWeight& weight, int first, int count, const uint8_t* rows,
                 int panel_width);
size_t file_bytes(Format format, int depth);

}  // namespace crosslane
