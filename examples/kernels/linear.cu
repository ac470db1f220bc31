// out = activation(x @ weight.T + bias) in fp16, summed in fp32, three times over.
// x is [rows, depth], weight is [columns, depth] and out is [rows, columns], all row-major.

#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda;

enum Activation { NONE, RELU, GELU };

__device__ half finish(float total, half bias, int activation) {
  float y = total + __half2float(bias);
  if (activation == RELU) y = y < 0 ? 0 : y;
  if (activation == GELU) y *= 0.5f + 0.5f * erff(y * 0.70710678f);
  return __float2half(y);
}

// 1. A thread for each output, in blocks of 32 x 32. Every multiply loads both of its operands, and
// a warp's 32 loads of weight fall in 32 different rows.
extern "C" __global__ void __launch_bounds__(1024)
    naive(half* out, const half* x, const half* weight, const half* bias, int rows, int columns,
          int depth, int activation) {
  size_t row = blockIdx.y * 32 + threadIdx.x / 32, column = blockIdx.x * 32 + threadIdx.x % 32;
  if (row >= rows || column >= columns) return;
  float total = 0;
  for (int k = 0; k < depth; ++k)
    total += __half2float(x[row * depth + k]) * __half2float(weight[column * depth + k]);
  out[row * columns + column] = finish(total, bias[column], activation);
}

// 2. The same threads first copy a tile of each matrix to shared memory, a warp to a row. So the
// loads are coalesced, and each one serves 32 multiplies.
extern "C" __global__ void __launch_bounds__(1024)
    tiled(half* out, const half* x, const half* weight, const half* bias, int rows, int columns,
          int depth, int activation) {
  __shared__ float a[32][32], b[32][33];  // 33 puts a column of b in 32 different banks
  int i = threadIdx.x / 32, j = threadIdx.x % 32;
  size_t row = blockIdx.y * 32 + i, first = blockIdx.x * 32;
  float total = 0;
  for (int k = j; k - j < depth; k += 32) {
    a[i][j] = row < rows && k < depth ? __half2float(x[row * depth + k]) : 0;
    b[i][j] = first + i < columns && k < depth ? __half2float(weight[(first + i) * depth + k]) : 0;
    __syncthreads();
    for (int n = 0; n < 32; ++n) total += a[i][n] * b[j][n];
    __syncthreads();
  }
  if (row < rows && first + j < columns)
    out[row * columns + first + j] = finish(total, bias[first + j], activation);
}

constexpr int TILE = 128, DEEP = 64, PITCH = DEEP + 8;  // 8 more spread the rows over the banks

// Copies 16 bytes at a time, so depth must be a multiple of 8. Past the edges it writes zeros.
__device__ void fetch(half (*tile)[PITCH], const half* matrix, size_t first, int rows, int start,
                      int depth) {
  for (int at = threadIdx.x * 8; at < TILE * DEEP; at += 256 * 8) {
    int i = at / DEEP, k = at % DEEP;
    bool inside = first + i < rows && start + k < depth;
    *(uint4*)&tile[i][k] =
        inside ? *(const uint4*)&matrix[(first + i) * depth + start + k] : uint4{};
  }
}

// 3. Eight warps share a 128 x 128 tile. Each keeps 64 x 32 of it in registers, as 4 x 2 fragments
// of 16 x 16, and multiplies on the Tensor Cores.
extern "C" __global__ void __launch_bounds__(256)
    tensor_core(half* out, const half* x, const half* weight, const half* bias, int rows,
                int columns, int depth, int activation) {
  __shared__ __align__(32) half a[TILE][PITCH], b[TILE][PITCH];
  __shared__ __align__(32) float done[8][16 * 16];
  int warp = threadIdx.x / 32, top = warp / 4 * 64, left = warp % 4 * 32;
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> down;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> across[2];
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> totals[4][2];
  for (int n = 0; n < 8; ++n) wmma::fill_fragment(totals[n / 2][n % 2], 0.0f);

  for (int start = 0; start < depth; start += DEEP) {
    fetch(a, x, blockIdx.y * TILE, rows, start, depth);
    fetch(b, weight, blockIdx.x * TILE, columns, start, depth);
    __syncthreads();
    for (int k = 0; k < DEEP; k += 16) {
      for (int j = 0; j < 2; ++j) wmma::load_matrix_sync(across[j], &b[left + 16 * j][k], PITCH);
      for (int i = 0; i < 4; ++i) {
        wmma::load_matrix_sync(down, &a[top + 16 * i][k], PITCH);
        for (int j = 0; j < 2; ++j) wmma::mma_sync(totals[i][j], down, across[j], totals[i][j]);
      }
    }
    __syncthreads();
  }

  // Which thread holds which element of a fragment is not specified, so each goes through memory.
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    wmma::store_matrix_sync(done[warp], totals[n / 2][n % 2], 16, wmma::mem_row_major);
    __syncwarp();
    for (int at = threadIdx.x % 32; at < 16 * 16; at += 32) {
      size_t row = blockIdx.y * TILE + top + n / 2 * 16 + at / 16;
      size_t column = blockIdx.x * TILE + left + n % 2 * 16 + at % 16;
      if (row < rows && column < columns)
        out[row * columns + column] = finish(done[warp][at], bias[column], activation);
    }
    __syncwarp();
  }
}
