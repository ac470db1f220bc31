// Patches: a work-item for each number.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch patches(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x"), table = a.tensor("table");
  const uint32_t length = a.whole("length"), leading = length - x.pixels;
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.tokens, out.width, [=](uint32_t row, size_t column) {
      const size_t item = row / length, token = row % length;
      float y = table.load(token, column);
      if (token >= leading) y += x.load(item * x.pixels + token - leading, column);
      out.store(row, column, y);
    });
  };
}
const Kernel kPatches("patches", patches);

}  // namespace
}  // namespace crosslane
