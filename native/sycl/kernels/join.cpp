// One part of a Join, or a Flatten: a work-item for each number.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch join(const Arguments& a) {
  const Tensor out = a.tensor("out");
  Tensor x = a.tensor("x");
  x.width *= x.pixels / out.pixels;
  const size_t first = a.whole("first");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, out.height(batch), x.width, [=](size_t row, size_t column) {
      out.store(row, first + column, x.load(row, column));
    });
  };
}
const Kernel kJoin("join", join);

}  // namespace
}  // namespace crosslane
