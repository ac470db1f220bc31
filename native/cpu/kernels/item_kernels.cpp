// The table of kernels for items, of the instruction set that CROSSLANE_ISA names.
#include "carry.hpp"
#include "conv.hpp"
#include "feed.hpp"
#include "join.hpp"
#include "patches.hpp"
#include "scale.hpp"
#include "softmax.hpp"
#include "window.hpp"

namespace crosslane::CROSSLANE_ISA {

extern const ItemKernels item_kernels;

const ItemKernels item_kernels{
    .feed = feed,
    .conv = conv,
    .depthwise = depthwise,
    .window_pool = window_pool,
    .scale = scale,
    .softmax = softmax,
    .join = join,
    .patches = patches,
    .carry = carry,
    .conv_scratch = conv_scratch,
};

}  // namespace crosslane::CROSSLANE_ISA
