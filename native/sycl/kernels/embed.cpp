// Embed: a work-item for each number.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch embed(const Arguments& a) {
  const Tensor out = a.tensor("out"), words = a.tensor("words"), types = a.tensor("types"),
               positions = a.tensor("positions");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.tokens, out.width, [=](size_t row, size_t column) {
      out.store(row, column,
                words.load(batch.ids[row], column) + types.load(batch.types[row], column) +
                    positions.load(batch.positions[row], column));
    });
  };
}
const Kernel kEmbed("embed", embed);

}  // namespace
}  // namespace crosslane
