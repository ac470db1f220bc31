// Pick: a work-item for each number.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch pick(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.picks, out.width, [=](size_t row, size_t column) {
      out.store(row, column, x.load(batch.picked[row], column));
    });
  };
}
const Kernel kPick("pick", pick);

}  // namespace
}  // namespace crosslane
