// Attention within packed sequences, with a running softmax.
//
// A work-group takes some queries of one head, a work-item each. The queries and their sums stay
// in local memory, transposed. Keys and then values pass through it 16 at a time, and every
// work-item reads the same one, so the scores need no exchange.
#include <cmath>

#include "../step.hpp"

namespace crosslane {
namespace {

constexpr int kStaged = 16;

Launch attention(const Arguments& a) {
  const Tensor out = a.tensor("out"), qkv = a.tensor("qkv"), bias = a.tensor("bias");
  const int heads = a.whole("heads"), kv_heads = a.whole("kv_heads");
  const int behind = a.whole("behind"), ahead = a.whole("ahead");
  const float scale = a.real("scale");
  const size_t width = out.width / heads;
  const auto fits = [&](size_t n) { return (2 * n + kStaged) * width * 4 <= a.traits.local_bytes; };
  const size_t lanes = !a.traits.is_cpu && fits(32) ? 32 : 16;
  if (!fits(lanes)) throw too_wide(width);

  return [=](sycl::queue& queue, const Batch& batch) {
    const size_t tiles = ceil_div(batch.longest, lanes);
    const sycl::nd_range<1> range(batch.sequences * heads * tiles * lanes, lanes);
    queue.submit([&](sycl::handler& handler) {
      sycl::local_accessor<float> queries(width * lanes, handler), sums(width * lanes, handler);
      sycl::local_accessor<float> staged(kStaged * width, handler);
      handler.parallel_for(range, [=](sycl::nd_item<1> item) {
        const size_t group = item.get_group(0), lane = item.get_local_id(0);
        const int sequence = group / tiles / heads, head = group / tiles % heads;
        const int begin = batch.offsets[sequence], length = batch.offsets[sequence + 1] - begin;
        const int top = group % tiles * lanes, query = sycl::min(top + int(lane), length - 1);
        if (top >= length) return;
        const size_t keys = (heads + head / (heads / kv_heads)) * width;
        // Past the end, the last row stands in.
        const auto stage = [&](int from, size_t column) {
          sycl::group_barrier(item.get_group());
          for (int j = 0; j < kStaged; ++j) {
            const size_t row = begin + sycl::min(from + j, length - 1);
            for (size_t d = 0; d < width; d += lanes) {
              staged[j * width + d + lane] = qkv.load(row, column + d + lane);
            }
          }
          sycl::group_barrier(item.get_group());
        };
        for (size_t d = 0; d < width; ++d) {
          queries[d * lanes + lane] = qkv.load(begin + query, head * width + d) * scale;
          sums[d * lanes + lane] = 0;
        }
        float most = -1e30f, total = 0;
        const int end = sycl::min(length, top + int(lanes) + ahead);
        for (int from = sycl::max(top - behind, 0); from < end; from += kStaged) {
          stage(from, keys);
          float scores[kStaged] = {};
          for (size_t d = 0; d < width; ++d) {
            const float q = queries[d * lanes + lane];
#pragma unroll
            for (int j = 0; j < kStaged; ++j) scores[j] += q * staged[j * width + d];
          }
          const float before = most;
#pragma unroll
          for (int j = 0; j < kStaged; ++j) {
            const int distance = sycl::min(from + j, length - 1) - query;
            if (bias) scores[j] += bias.load(head, bias.width / 2 + distance);
            if (from + j >= length || distance < -behind || distance > ahead) scores[j] = -INFINITY;
            most = scores[j] > most ? scores[j] : most;
          }
          const float fade = sycl::exp(before - most);
          total *= fade;
#pragma unroll
          for (int j = 0; j < kStaged; ++j) {
            const float below = scores[j] - most;  // exp is slow where it underflows
            total += scores[j] = below < -80 ? 0 : sycl::exp(below < -80 ? 0 : below);
          }
          stage(from, keys + kv_heads * width);
          for (size_t d = 0; d < width; ++d) {
            float sum = sums[d * lanes + lane] * fade;
#pragma unroll
            for (int j = 0; j < kStaged; ++j) sum += scores[j] * staged[j * width + d];
            sums[d * lanes + lane] = sum;
          }
        }
        if (top + int(lane) >= length) return;
        for (size_t d = 0; d < width; ++d) {
          out.store(begin + query, head * width + d, sums[d * lanes + lane] / total);
        }
      });
    });
  };
}

const Kernel kAttention("attention", attention);

}  // namespace
}  // namespace crosslane
