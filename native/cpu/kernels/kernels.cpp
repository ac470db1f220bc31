// The kernel table of the instruction set that CROSSLANE_ISA names.
#include "attention.hpp"
#include "convert.hpp"
#include "embed.hpp"
#include "input.hpp"
#include "linear.hpp"
#include "norm.hpp"
#include "pool.hpp"

#define CROSSLANE_QUOTE(name) #name
#define CROSSLANE_NAME(name) CROSSLANE_QUOTE(name)

namespace crosslane::CROSSLANE_ISA {

extern const Kernels kernels;

const Kernels kernels{
    .name = CROSSLANE_NAME(CROSSLANE_ISA),
    .panel_width = kStrip,
    .native_bf16 = kNativeBf16,
    .saturating_pairs = kSaturatingPairs,
    .enter = [] { flush_subnormals(), tiles::configure(); },
    .leave = [] { tiles::release(), restore_subnormals(); },
    .exercise = [] { tiles::exercise(); },
    .give_way = [](const Stop* stop) { give_way(stop); },
    .embed = embed,
    .input = input,
    .norm = norm,
    .convert = convert,
    .linear = linear,
    .attention = attention,
    .pool = pool,
    .linear_weights = linear_weights,
    .scratch_bytes =
        [](int max_length, int max_width, int max_head_width) {
          size_t row = sizeof(float) * (max_width + kWidthMultiple);
          return row + attention_scratch(max_length, max_head_width);
        },
};

}  // namespace crosslane::CROSSLANE_ISA
