// Feed: a work-item for each number.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch feed(const Arguments& a) {
  const Tensor out = a.tensor("out");
  const float *scale = a.pointer("scale"), *shift = a.pointer("shift");
  const size_t size = a.whole<size_t>("size"), offset = a.whole<size_t>("offset");
  const bool planar = a.whole("planar"), is_bytes = a.whole("is_bytes");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, out.height(batch), out.width, [=](uint32_t row, size_t column) {
      const size_t item = row / out.pixels, pixel = row % out.pixels;
      const size_t at = item * size + offset +
                        (planar ? column * out.pixels + pixel : pixel * out.width + column);
      const float x = is_bytes ? static_cast<const uint8_t*>(batch.items)[at]
                               : static_cast<const float*>(batch.items)[at];
      out.store(row, column, x * scale[column] + shift[column]);
    });
  };
}
const Kernel kFeed("feed", feed);

}  // namespace
}  // namespace crosslane
