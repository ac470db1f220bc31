// WindowPool: a work-item for each number.
#include <cmath>

#include "pixels.hpp"
#include "rows.hpp"

namespace crosslane {
namespace {

Launch window_pool(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x");
  const Window window(a);
  const bool is_max = a.whole("is_max"), counts_padding = a.whole("counts_padding");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, out.height(batch), out.width, [=](size_t row, size_t column) {
      float highest = -INFINITY, sum = 0;
      int taps = 0;
      window.each_tap(row, [&](size_t, size_t pixel) {
        const float next = x.load(pixel, column);
        if (next > highest || next != next) highest = next;
        sum += next, ++taps;
      });
      if (counts_padding) taps = window.down.size * window.across.size;
      out.store(row, column, is_max ? highest : sum / taps);
    });
  };
}
const Kernel kWindowPool("window_pool", window_pool);

}  // namespace
}  // namespace crosslane
