// Norm: a sub-group for each row. The variance is taken about the mean, in a pass of its own.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch norm(const Arguments& a) {
  const Tensor out = a.tensor("out"), x = a.tensor("x"), residual = a.tensor("residual");
  const float *weight = a.pointer("weight"), *bias = a.pointer("bias");
  const float epsilon = a.real("epsilon");
  const bool centred = a.whole("centred");
  return [=](sycl::queue& queue, const Batch& batch) {
    for_rows(queue, out.height(batch), [=](size_t row, Team team) {
      const auto at = [&](size_t i) {
        return x.load(row, i) + (residual ? residual.load(row, i) : 0);
      };
      float mean = 0, squares = 0;
      if (centred) {
        team.each(x.width, [&](size_t i) { mean += at(i); });
        mean = team.sum(mean) / x.width;
      }
      team.each(x.width, [&](size_t i) {
        const float centred = at(i) - mean;
        squares += centred * centred;
      });
      const float scale = sycl::rsqrt(team.sum(squares) / x.width + epsilon);
      team.each(x.width,
                [&](size_t i) { out.store(row, i, (at(i) - mean) * scale * weight[i] + bias[i]); });
    });
  };
}
const Kernel kNorm("norm", norm);

}  // namespace
}  // namespace crosslane
