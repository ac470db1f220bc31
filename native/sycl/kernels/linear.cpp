// Linear, for one dense slab. Its weight is transposed: [depth, columns].
#include "activation.hpp"
#include "matmul.hpp"

namespace crosslane {
namespace {

const Kernel linear("linear", [](const Arguments& a) -> Launch {
  const Tensor x = a.tensor("x"), weight = a.tensor("weight");
  const Epilogue epilogue(a);
  return [=](sycl::queue& queue, const Batch& batch) {
    multiply(
        queue, x.height(batch), weight.width, x.width,
        [=](size_t row, size_t k) { return x.load(row, k); },
        [=](size_t column, size_t k) { return weight.load(k, column); }, epilogue);
  };
});

}  // namespace
}  // namespace crosslane
