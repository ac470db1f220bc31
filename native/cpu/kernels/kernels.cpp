// The kernel table of the instruction set that CROSSLANE_ISA names.
#include "attention.hpp"
#include "convert.hpp"
#include "embed.hpp"
#include "input.hpp"
#include "linear.hpp"
#include "lookup.hpp"
#include "norm.hpp"
#include "paged_attention.hpp"
#include "pick.hpp"
#include "pool.hpp"
#include "quantized_linear.hpp"
#include "rope.hpp"

#define CROSSLANE_QUOTE(name) #name
#define CROSSLANE_NAME(name) CROSSLANE_QUOTE(name)

namespace crosslane::CROSSLANE_ISA {

extern const Kernels kernels;
extern const ItemKernels item_kernels;

const Kernels kernels{
    .name = CROSSLANE_NAME(CROSSLANE_ISA),
    .panel_width = kStrip,
    .native_bf16 = kNativeBf16,
    .short_sums = kShortSums,
    .enter = [] { flush_subnormals(), tiles::configure(); },
    .leave = [] { tiles::release(), restore_subnormals(); },
    .exercise = [] { tiles::exercise(); },
    .give_way = [](const Stop* stop) { give_way(stop); },
    .embed = embed,
    .lookup = lookup,
    .input = input,
    .norm = norm,
    .convert = convert,
    .linear = linear,
    .quantized_linear = quantized_linear,
    .rope = rope,
    .attention = attention,
    .remember = remember,
    .paged_attention = paged_attention,
    .pick = pick,
    .pool = pool,
    .linear_weights = linear_weights,
    .scratch_bytes =
        [](const Extents& most) {
          size_t bytes = sizeof(float) * (most.width + kWidthMultiple);
          if (most.head_width) bytes += attention_scratch(most.length, most.head_width);
          if (most.paged_head_width) {
            bytes += paged_attention_scratch(most.length, most.paged_head_width);
          }
          return bytes + quantized_linear_scratch(most.quantized_depth);
        },
    .items = &item_kernels,
};

}  // namespace crosslane::CROSSLANE_ISA
