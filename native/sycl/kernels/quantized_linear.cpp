// Linear, for one quantized slab. Weights are decoded where they are used, and x is not rounded.
//
// Many rows go through the tiled multiply, which decodes a tile of weights into local memory. A few
// rows are bound by reading the weights, so there a work-group takes one panel: a work-item has one
// of its rows and every n-th block, and decodes those in registers. Local memory joins the n sums.
#include "activation.hpp"
#include "blocks.hpp"
#include "matmul.hpp"

namespace crosslane {
namespace {

constexpr int kFewRows = 32, kMostParts = 16;

struct Decoded {
  Blocks weight;
  static_assert(kTileDepth == kBlock);

  template <class Put>
  void fill(size_t column, size_t k, Put put) const {
    weight.expand(column / kPanel, column % kPanel, k / kBlock, [&](int at, const float* eight) {
#pragma unroll
      for (int i = 0; i < 8; ++i) put(at + i, eight[i]);
    });
  }
};

template <int kRows>
void multiply_vectors(sycl::queue& queue, const float* x, size_t rows, Blocks weight, size_t parts,
                      Epilogue epilogue) {
  // Not the constant: Intel's CPU compiler does not vectorize the kernel if it sees that it is 1.
  const size_t most = std::min<size_t>(kRows, rows);
  const sycl::range<2> all(ceil_div(weight.rows, kPanel) * parts, ceil_div(rows, kRows) * kPanel);
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<float, 1> shared(parts * kRows * kPanel, handler);
    handler.parallel_for(sycl::nd_range<2>(all, {parts, kPanel}), [=](sycl::nd_item<2> item) {
      const size_t part = item.get_local_id(0), lane = item.get_local_id(1);
      const size_t panel = item.get_group(0), top = item.get_group(1) * kRows;
      const size_t live = rows - top < most ? rows - top : most;
      float sums[kRows][2] = {};  // two chains, so that one multiply need not wait for the last
      for (size_t block = part; block < size_t(weight.count); block += parts) {
        weight.expand(panel, lane, block, [&](int at, const float* eight) {
#pragma unroll
          for (int row = 0; row < kRows; ++row) {
            const size_t index = (row < live ? top + row : top) * weight.count + block;
            const auto from =
                static_cast<const float*>(__builtin_assume_aligned(x + index * kBlock, 16));
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[row][i % 2] += from[at + i] * eight[i];
          }
        });
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        shared[(part * kRows + row) * kPanel + lane] = sums[row][0] + sums[row][1];
      }
      sycl::group_barrier(item.get_group());
      const size_t column = panel * kPanel + lane;
      for (size_t row = part; row < live; row += parts) {
        float sum = 0;
        for (size_t i = 0; i < parts; ++i) sum += shared[(i * kRows + row) * kPanel + lane];
        if (column < size_t(weight.rows)) epilogue(top + row, column, sum);
      }
    });
  });
}

Launch quantized_linear(const Arguments& a) {
  const Tensor x = a.tensor("x");
  const Blocks weight(a);
  const Epilogue epilogue(a);
  const Traits traits = a.traits;
  // A GPU needs many work-items to hide its memory's latency. A CPU would only run them in turn.
  const size_t parts = std::clamp(weight.count / (traits.is_cpu ? 8 : 2), 1, kMostParts);
  return [=](sycl::queue& queue, const Batch& batch) {
    const int rows = x.height(batch);
    if (rows > kFewRows || x.is_half) {
      const auto left = [=](size_t row, size_t k) { return x.load(row, k); };
      multiply(queue, traits, rows, weight.rows, x.width, left, Decoded{weight}, epilogue);
    } else {
      const auto vectors = rows == 1 ? multiply_vectors<1> : multiply_vectors<4>;
      vectors(queue, static_cast<const float*>(x.data), rows, weight, parts, epilogue);
    }
  };
}
const Kernel kQuantizedLinear("quantized_linear", quantized_linear);

}  // namespace
}  // namespace crosslane
