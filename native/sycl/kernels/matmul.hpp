// The tiled multiply: store(row, column, the sum over k of a(row, k) * b(column, k)).
//
// A work-group makes a tile of 64 x 64, and stages both operands in local memory as floats, 32 deep
// at a time, or 128 on a CPU, whose barriers are dear. Neighbouring work-items take neighbouring k
// of `a`, and neighbouring columns of `b`. A work-item keeps 4 x 4 sums. Nothing depends on the
// size of a sub-group.
#pragma once

#include "../step.hpp"

namespace crosslane {

constexpr int kTileDepth = 32;

// A `b` that decodes blocks has `fill(column, k, put)` instead, which calls put(i, weight k + i)
// for each i below kTileDepth. Then the depth is a multiple of that.
template <class B>
concept FillsColumns = requires(const B b) { b.fill(size_t{}, size_t{}, [](int, float) {}); };

template <int kDeep, class A, class B, class Store>
void multiply_tiles(sycl::queue& queue, size_t rows, size_t columns, size_t depth, A a, B b,
                    Store store) {
  constexpr int kLanes = 16, kBands = 16, kEach = 4, kSide = 64;
  const Tiling tiling{ceil_div(rows, kSide), uint32_t(ceil_div(columns, kSide))};
  queue.submit([&](sycl::handler& handler) {
    sycl::local_accessor<float> left(kSide * kDeep, handler), right(kDeep * kSide, handler);
    handler.parallel_for(tiling.range(kBands, kLanes), [=](sycl::nd_item<2> item) {
      const size_t band = item.get_local_id(0), lane = item.get_local_id(1);
      const size_t top = tiling.row(item) * kSide, side = tiling.column(item) * kSide;
      float sums[kEach][kEach] = {};
      for (size_t from = 0; from < depth; from += kDeep) {
        for (int i = 0; i < kEach; ++i) {
          const size_t row = band * kEach + i;
          for (int j = 0; j < kDeep; j += kLanes) {
            const size_t k = from + j + lane;
            left[row * kDeep + j + lane] = top + row < rows && k < depth ? a(top + row, k) : 0;
          }
        }
        if constexpr (FillsColumns<B>) {
          // Beyond the depth, the last round's weights stay, and meet zeros.
          const size_t column = band % kEach * kLanes + lane, k = band / kEach * kTileDepth;
          if (k < kDeep && from + k < depth && side + column < columns) {
            b.fill(side + column, from + k,
                   [&](int i, float weight) { right[(k + i) * kSide + column] = weight; });
          }
        } else {
          for (size_t k = band; k < kDeep; k += kBands) {
            for (int j = 0; j < kSide; j += kLanes) {
              const size_t column = side + j + lane;
              right[k * kSide + j + lane] =
                  column < columns && from + k < depth ? b(column, from + k) : 0;
            }
          }
        }
        sycl::group_barrier(item.get_group());
        float part[kEach][kEach] = {};  // on a CPU, what crosses a barrier lives in memory
#pragma unroll 2
        for (size_t k = 0; k < kDeep; ++k) {
#pragma unroll
          for (int i = 0; i < kEach; ++i) {
#pragma unroll
            for (int j = 0; j < kEach; ++j) {
              part[i][j] +=
                  left[(band * kEach + i) * kDeep + k] * right[k * kSide + j * kLanes + lane];
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
#pragma unroll
          for (int j = 0; j < kEach; ++j) sums[i][j] += part[i][j];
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

// No operand is asked for anything out of range.
template <class A, class B, class Store>
void multiply(sycl::queue& queue, const Traits& traits, size_t rows, size_t columns, size_t depth,
              A a, B b, Store store) {
  constexpr int kCpuDepth = 4 * kTileDepth;
  if (traits.is_cpu && (depth % kCpuDepth == 0 || depth > 4 * kCpuDepth)) {
    multiply_tiles<kCpuDepth>(queue, rows, columns, depth, a, b, store);
  } else {
    multiply_tiles<kTileDepth>(queue, rows, columns, depth, a, b, store);
  }
}

}  // namespace crosslane
