// Pool, in one mode: a work-item for each column of each sequence.
#include "rows.hpp"

namespace crosslane {
namespace {

enum class Pooling { kFirst = 1, kLast, kMax, kMean, kMeanSqrt, kWeightedMean };  // program/ops.py

Launch pool(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x");
  const auto mode = a.whole<Pooling>("mode");
  const int first = a.whole("first");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_elements(queue, batch.sequences, x.width, [=](size_t sequence, size_t column) {
      const int begin = batch.offsets[sequence], end = batch.offsets[sequence + 1];
      const int from = begin + sycl::min(batch.pool_from, end - begin - 1);
      float result = x.load(mode == Pooling::kLast ? end - 1 : from, column);
      if (mode == Pooling::kMax) {
        for (int row = from + 1; row < end; ++row) {
          const float next = x.load(row, column);
          if (next > result || next != next) result = next;
        }
      } else if (mode > Pooling::kMax) {
        float sum = 0, weights = 0;
        for (int row = from; row < end; ++row) {
          const float weight = mode == Pooling::kWeightedMean ? row - begin + 1 : 1;
          sum += weight * x.load(row, column);
          weights += weight;
        }
        result = sum / (mode == Pooling::kMeanSqrt ? sycl::sqrt(weights) : weights);
      }
      out.store(sequence, first + column, result);
    });
  };
}
const Kernel kPool("pool", pool);

}  // namespace
}  // namespace crosslane
