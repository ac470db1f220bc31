// Softmax: a sub-group for each row.
#include <cmath>

#include "rows.hpp"

namespace crosslane {
namespace {

Launch softmax(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x");
  const bool log = a.whole("log");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_rows(queue, out.height(batch), [=](size_t row, Team team) {
      float peak = -INFINITY, total = 0;
      team.each(x.width, [&](size_t i) { peak = sycl::fmax(peak, x.load(row, i)); });
      peak = team.max(peak);
      team.each(x.width, [&](size_t i) { total += sycl::exp(x.load(row, i) - peak); });
      total = team.sum(total);
      team.each(x.width, [&](size_t i) {
        const float y = x.load(row, i) - peak;
        out.store(row, i, log ? y - sycl::log(total) : sycl::exp(y) / total);
      });
    });
  };
}
const Kernel kSoftmax("softmax", softmax);

}  // namespace
}  // namespace crosslane
