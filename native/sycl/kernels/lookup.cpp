// Lookup. The table is laid out as a Linear's weight, so a model that ties the two holds it once.
#include "blocks.hpp"
#include "rows.hpp"

namespace crosslane {
namespace {

// A work-item for each number.
Launch lookup(const Arguments& a) {
  const Tensor out = a.tensor("out"), words = a.tensor("words");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.tokens, out.width, [=](size_t row, size_t column) {
      out.store(row, column, words.load(column, batch.ids[row]));
    });
  };
}
const Kernel kLookup("lookup", lookup);

// A work-item for each block.
Launch quantized_lookup(const Arguments& a) {
  const Tensor out = a.tensor("out");
  const Blocks words(a);
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.tokens, words.count, [=](size_t row, size_t block) {
      const size_t id = batch.ids[row];
      words.expand(id / kPanel, id % kPanel, block, [&](int at, const float* eight) {
        for (int i = 0; i < 8; ++i) out.store(row, block * kBlock + at + i, eight[i]);
      });
    });
  };
}
const Kernel kQuantizedLookup("quantized_lookup", quantized_lookup);

}  // namespace
}  // namespace crosslane
