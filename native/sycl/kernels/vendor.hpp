// oneMKL's multiply, if the library was built with it.
#pragma once

#include "../step.hpp"

namespace crosslane {

// sums = the first `rows` of x @ weight. `sums` is fp32, and the other two have one type.
void vendor_multiply(sycl::queue& queue, size_t rows, Tensor x, Tensor weight, float* sums,
                     size_t stride);

}  // namespace crosslane
