// The table of kernels for items, of the instruction set that CROSSLANE_ISA names.
#include "scale.hpp"

namespace crosslane::CROSSLANE_ISA {

extern const ItemKernels item_kernels;

const ItemKernels item_kernels{
    .scale = scale,
};

}  // namespace crosslane::CROSSLANE_ISA
