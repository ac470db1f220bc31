// Rope: a sub-group for each head of each token, since a head may have to be normed first.
#include "rows.hpp"

namespace crosslane {
namespace {

Launch rope(const Arguments& a) {
  const Tensor out = a.tensor("out"), qkv = a.tensor("qkv");
  const float *frequencies = a.pointer("frequencies"), *norms = a.pointer("norms");
  const float magnitude = a.real("magnitude"), epsilon = a.real("epsilon");
  const uint32_t heads = a.whole("heads"), kv_heads = a.whole("kv_heads");
  const uint32_t all = heads + 2 * kv_heads, width = out.width / all, half = width / 2;
  return [=](sycl::queue& queue, const Batch& batch) {
    for_rows(queue, size_t(batch.tokens) * all, [=](uint32_t index, Team team) {
      const size_t row = index / all, head = index % all, first = head * width;
      const auto at = [&](size_t i) { return qkv.load(row, first + i); };
      if (head >= heads + kv_heads) {
        team.each(width, [&](size_t i) { out.store(row, first + i, at(i)); });
        return;
      }
      float scale = magnitude;
      if (norms) {
        float squares = 0;
        team.each(width, [&](size_t i) { squares += at(i) * at(i); });
        scale *= sycl::rsqrt(team.sum(squares) / width + epsilon);
      }
      const size_t norm = head < heads ? 0 : width;
      const auto scaled = [&](size_t i) { return at(i) * scale * (norms ? norms[norm + i] : 1); };
      team.each(half, [&](size_t i) {
        const float angle = batch.positions[row] * frequencies[i];
        const float cosine = sycl::cos(angle), sine = sycl::sin(angle);
        const float x = scaled(i), y = scaled(half + i);
        out.store(row, first + i, x * cosine - y * sine);
        out.store(row, first + half + i, y * cosine + x * sine);
      });
    });
  };
}
const Kernel kRope("rope", rope);

}  // namespace
}  // namespace crosslane
