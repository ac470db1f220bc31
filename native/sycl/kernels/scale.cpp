// Scale: a work-item for each number.
#include "activation.hpp"
#include "rows.hpp"

namespace crosslane {
namespace {

Launch scale(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x");
  const Tensor residual = a.tensor("residual"), gate = a.tensor("gate");
  const float *scale = a.pointer("scale"), *shift = a.pointer("shift");
  const auto activation = a.whole<Activation>("activation");
  const uint32_t served = gate ? x.pixels / gate.pixels : 1;
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, out.height(batch), out.width, [=](uint32_t row, size_t column) {
      float y = x.load(row, column) * scale[column] + shift[column];
      if (residual) y += residual.load(row, column);
      y = activate(activation, y);
      out.store(row, column, gate ? y * gate.load(row / served, column) : y);
    });
  };
}
const Kernel kScale("scale", scale);

}  // namespace
}  // namespace crosslane
