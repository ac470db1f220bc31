// The tiled multiply: store(row, column, the sum over k of a(row, k) * b(column, k)).
//
// A work-group makes a tile of 64 x 64, and stages both operands in local memory as floats, 32 deep
// at a time. Neighbouring work-items take neighbouring k of `a`, and neighbouring columns of `b`.
// A work-item keeps 4 x 4 sums. Nothing depends on the size of a sub-group.
#pragma once

#include "../step.hpp"

namespace crosslane {

constexpr int kTileDepth = 32;

// A `b` that decodes blocks has `fill(column, k, put)` instead, which calls put(i, weight k + i)
// for each i below kTileDepth. Then the depth is a multiple of that.
template <class B>
concept FillsColumns = requires(const B b) { b.fill(size_t{}, size_t{}, [](int, float) {}); };

// No operand is asked for anything out of range.
template <class A, class B, class Store>
void multiply(sycl::queue& queue, size_t rows, size_t columns, size_t depth, A a, B b,
              Store store) {
  constexpr int kLanes = 16, kBands = 16, kEach = 4, kSide = 64;
  const Tiling tiling{ceil_div(rows, kSide), uint32_t(ceil_div(columns, kSide))};
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<float, 2> left({kSide, kTileDepth}, handler);
    sycl::local_accessor<float, 2> right({kTileDepth, kSide}, handler);
    handler.parallel_for(tiling.range(kBands, kLanes), [=](sycl::nd_item<2> item) {
      const size_t band = item.get_local_id(0), lane = item.get_local_id(1);
      const size_t top = tiling.row(item) * kSide, side = tiling.column(item) * kSide;
      float sums[kEach][kEach] = {};
      for (size_t from = 0; from < depth; from += kTileDepth) {
        for (int i = 0; i < kEach; ++i) {
          const size_t row = band * kEach + i;
          for (int j = 0; j < kTileDepth; j += kLanes) {
            const size_t k = from + j + lane;
            left[row][j + lane] = top + row < rows && k < depth ? a(top + row, k) : 0;
          }
        }
        if constexpr (FillsColumns<B>) {
          const size_t column = band * kLanes + lane;
          if (band < kEach && side + column < columns) {
            b.fill(side + column, from, [&](int k, float weight) { right[k][column] = weight; });
          }
        } else {
          for (size_t k = band; k < kTileDepth; k += kBands) {
            for (int j = 0; j < kSide; j += kLanes) {
              const size_t column = side + j + lane;
              right[k][j + lane] = column < columns && from + k < depth ? b(column, from + k) : 0;
            }
          }
        }
        sycl::group_barrier(item.get_group());
        for (int k = 0; k < kTileDepth; ++k) {
#pragma unroll
          for (int i = 0; i < kEach; ++i) {
#pragma unroll
            for (int j = 0; j < kEach; ++j) {
              sums[i][j] += left[band * kEach + i][k] * right[k][j * kLanes + lane];
            }
          }
        }
        sycl::group_barrier(item.get_group());
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
#pragma unroll
        for (int j = 0; j < kEach; ++j) {
          const size_t row = top + band * kEach + i, column = side + j * kLanes + lane;
          if (row < rows && column < columns) store(row, column, sums[i][j]);
        }
      }
    });
  });
}

}  // namespace crosslane
