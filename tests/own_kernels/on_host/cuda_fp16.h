// Enough of CUDA to run linear.cu on a CPU. A block's threads take turns, each up to its next
// barrier, so a missing barrier gives a wrong result.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <memory>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

using half = _Float16;
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint4 blockIdx, threadIdx;
inline float __half2float(half x) { return x; }
inline half __float2half(float x) { return x; }

inline ucontext_t scheduler;
inline std::vector<ucontext_t> threads;
inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
inline void __syncwarp() { __syncthreads(); }

using Kernel = void(long, long, long, long, int, int, int, int);

extern "C" void launch(Kernel* kernel, unsigned across, unsigned down, unsigned count, long* args) {
  constexpr size_t STACK = 1 << 16;
  static Kernel* running;
  static long* a;
  static std::vector<bool> ended;
  std::unique_ptr<char[]> stacks(new char[count * STACK]);
  running = kernel, a = args, threads.resize(count);
  for (unsigned block = 0; block < across * down; ++block) {
    blockIdx = {block % across, block / across};
    ended.assign(count, false);
    for (unsigned n = 0; n < count; ++n) {
      getcontext(&threads[n]);
      threads[n].uc_stack = {&stacks[n * STACK], 0, STACK};
      threads[n].uc_link = &scheduler;
      auto body = [] {
        running(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
        ended[threadIdx.x] = true;
      };
      makecontext(&threads[n], body, 0);
    }
    while (ended != std::vector<bool>(count, true))
      for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x)
        if (!ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
  }
}
