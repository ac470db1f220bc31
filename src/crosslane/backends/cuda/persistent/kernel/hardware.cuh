// Every instruction that is not plain C++. The tests have a model of this file, for any CPU.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1)
#define UNROLL _Pragma("unroll")

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

DEVICE int thread() { return threadIdx.x & 511; }  // so that it divides as a shift
DEVICE int block() { return blockIdx.x; }
DEVICE int blocks() { return gridDim.x; }

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

DEVICE u32 in_shared(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A whole warp waits for so many threads of the block, at one of its barriers.
template <int kBarrier, int kThreads>
DEVICE void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Counts as there, and goes on.
template <int kBarrier, int kThreads>
DEVICE void call_at() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Four neighbouring warps give registers up, or take those that others have.
template <int kCount>
DEVICE void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void grow_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

DEVICE void meet_warp() { __syncwarp(); }
DEVICE float of_lane_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Two 16-bit numbers in a word, the first in its low half.

template <bool kBf16>
DEVICE u32 narrow(float first, float second) {
  u32 pair;
  if (kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <bool kBf16>
DEVICE float widen(u16 half) {
  if (kBf16) return __uint_as_float(u32(half) << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// A warp's 16 x 16 by 16 x 8 multiply. With g = lane / 4 and t = lane % 4, a lane has the pairs of
// depths t and t + 4 of a's rows g and g + 8, as (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4);
// the same two pairs of b's column g; and the sums of columns 2t and 2t + 1 in those two rows.
template <bool kBf16>
DEVICE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if (kBf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}

// Between blocks, and with the host.

DEVICE void count_up(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE u32 acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DEVICE u64 acquire_from_host(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void fence_with_host() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

template <class T>
DEVICE T fresh(const T* word) {
  return *static_cast<const volatile T*>(word);
}

DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// An mbarrier: each round ends when so many threads, and the bytes that they sent, have arrived.
struct Signal {
  DEVICE void prepare(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(threads));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(in_shared(this)) : "memory");
  }

  // Arrives, and has the copy engine bring some bytes to shared memory. L2 drops them first.
  DEVICE void send(void* to, const void* from, int bytes) {
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy;}" ::"r"(in_shared(to)),
        "l"(from), "r"(bytes), "r"(in_shared(this))
        : "memory");
  }

  // Waits for the end of the current round if it is of this parity.
  DEVICE void await(u32 parity) {
    for (u32 ended = 0; !ended;) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(ended)
          : "r"(in_shared(this)), "r"(parity)
          : "memory");
    }
  }

  u64 state;
};
