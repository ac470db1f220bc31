// A model of persistent/kernel/hardware.cuh, for any CPU. Each of a GPU's threads is a coroutine.
//
// It is as unkind as a GPU may be: one block runs for as long as it can before another does, and
// shared memory starts as NaNs.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#define DEVICE inline
#define KERNEL(threads) constexpr int kLaunched = threads;
#define UNROLL

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using std::max, std::min;

namespace model {

struct Meeting {
  int present = 0, round = 0;
};

struct Block {
  alignas(128) char memory[kSharedBytes];
  Meeting barriers[4], warps[32];
  u32 posted[32][32][6];  // by warp and lane
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  int index, block;
  bool has_ended = false;
};

inline thread_local Thread* current;
inline thread_local ucontext_t scheduler;
inline thread_local std::vector<Block> grid;
inline thread_local long progress;

inline void pause() { swapcontext(&current->context, &scheduler); }

inline void call(Meeting& meeting, int count) {
  ++progress;
  if (++meeting.present == count) meeting = {0, meeting.round + 1};
}

inline void attend(Meeting& meeting, int count) {
  const int round = meeting.round;
  call(meeting, count);
  while (meeting.round == round) pause();
}

}  // namespace model

inline int thread() { return model::current->index; }
inline int block() { return model::current->block; }
inline int blocks() { return model::grid.size(); }
inline char* shared_memory() { return model::grid[block()].memory; }

template <int kBarrier, int kThreads>
void meet() {
  model::attend(model::grid[block()].barriers[kBarrier], kThreads);
}

template <int kBarrier, int kThreads>
void call_at() {
  model::call(model::grid[block()].barriers[kBarrier], kThreads);
}

template <int>
void shrink_to() {}
template <int>
void grow_to() {}

inline void meet_warp() { model::attend(model::grid[block()].warps[thread() / 32], 32); }

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

inline u32 __byte_perm(u32 low, u32 high, u32 which) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((u64(high) << 32 | low) >> (which >> 4 * i & 7) * 8 & 255) << 8 * i;
  }
  return result;
}

inline float of_lane_xor(float x, int mask) {
  auto& lanes = model::grid[block()].posted[thread() / 32];
  lanes[thread() % 32][0] = std::bit_cast<u32>(x);
  meet_warp();
  x = __uint_as_float(lanes[thread() % 32 ^ mask][0]);
  meet_warp();
  return x;
}

inline u64 nanoseconds() {
  model::pause();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <bool kBf16>
u32 narrow(float first, float second) {
  const auto half = [](float x) -> u32 {
    if (!kBf16) return std::bit_cast<u16>(_Float16(x));
    const u32 bits = std::bit_cast<u32>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return half(first) | half(second) << 16;
}

template <bool kBf16>
float widen(u16 half) {
  return kBf16 ? __uint_as_float(u32(half) << 16) : float(std::bit_cast<_Float16>(half));
}

template <bool kBf16>
void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  auto& lanes = model::grid[block()].posted[thread() / 32];
  const u32 own[] = {a0, a1, a2, a3, b0, b1};
  std::copy_n(own, 6, lanes[thread() % 32]);
  meet_warp();
  for (int i = 0; i < 4; ++i) {
    const int g = thread() % 32 / 4, column = thread() % 4 * 2 + i % 2;
    for (int depth = 0; depth < 16; ++depth) {
      const u32 a = lanes[4 * g + depth % 8 / 2][depth / 8 * 2 + i / 2];
      const u32 b = lanes[4 * column + depth % 8 / 2][4 + depth / 8];
      sums[i] += widen<kBf16>(a >> depth % 2 * 16) * widen<kBf16>(b >> depth % 2 * 16);
    }
  }
  meet_warp();
}

inline void count_up(u32* counter) { ++*counter; }

inline u32 acquire(const u32* word) {
  model::pause();
  return *word;
}

inline u64 acquire_from_host(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

inline void fence_with_host() { std::atomic_thread_fence(std::memory_order_seq_cst); }

template <class T>
T fresh(const T* word) {
  return *static_cast<const volatile T*>(word);
}

inline void require_aligned(u64 bits) {
  if (bits % 16) std::fputs("a copy is not aligned\n", stderr), std::abort();
}

inline void prefetch(const void*) {}

struct Signal {
  void prepare(int count) { threads = missing = count, round = 0; }

  void arrive() {
    ++model::progress;
    if (--missing == 0) missing = threads, ++round;
  }

  void send(void* to, const void* from, int bytes) {
    require_aligned(u64(to) | u64(from) | bytes);
    std::memcpy(to, from, bytes);
    arrive();
  }

  void await(u32 parity) {
    while (round % 2 == parity) model::pause();
  }

  u16 threads, missing;
  u32 round;
};

namespace model {

inline void launch(int blocks, int threads, void (*kernel)()) {
  constexpr int kStack = 1 << 16;
  static thread_local void (*body)();
  body = kernel;
  grid.assign(blocks, {});
  std::vector<Thread> all(blocks * threads);
  for (int i = 0; i < blocks * threads; ++i) {
    Thread& each = all[i];
    each.index = i % threads, each.block = i / threads, each.stack.reset(new char[kStack]);
    if (each.index == 0) std::memset(grid[each.block].memory, 255, kSharedBytes);
    getcontext(&each.context);
    each.context.uc_stack = {each.stack.get(), 0, kStack}, each.context.uc_link = &scheduler;
    makecontext(&each.context, [] { body(), current->has_ended = true; }, 0);
  }
  const u64 seed = blocks;
  auto last_progress = std::chrono::steady_clock::now();
  for (u64 random = seed, left = all.size(); left;) {
    random = random * 6364136223846793005 + 1442695040888963407;
    const int first = (random >> 33) % blocks * threads;
    for (long before = -1; before != progress;) {
      before = progress;
      for (int i = 0; i < threads; ++i) {
        current = &all[first + (random >> 20 & 1 ? i : threads - 1 - i)];
        if (current->has_ended) continue;
        swapcontext(&scheduler, &current->context);
        left -= current->has_ended;
      }
      if (before != progress) last_progress = std::chrono::steady_clock::now();
    }
    if (std::chrono::steady_clock::now() - last_progress > std::chrono::minutes(2)) {
      std::fputs("the kernel hangs\n", stderr), std::abort();
    }
  }
}

}  // namespace model
