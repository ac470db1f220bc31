// The AMX instructions that we use, on eight tiles of 16 rows by 64 bytes.
//
// With CROSSLANE_TILE_MODEL they are a software model, so that any machine can check the packing
// and the indexing of the kernels that use them.
#pragma once

#include "vector.hpp"

namespace crosslane::CROSSLANE_ISA::tiles {

// The model's vectors are emulated, and slow to compile: kernels unroll less for it.
#if defined(CROSSLANE_TILE_MODEL)
constexpr bool kModelled = true;
#else
constexpr bool kModelled = false;
#endif

#if defined(__AMX_TILE__)

#define CROSSLANE_TILES
constexpr bool kPresent = true;

// In assembly, because GCC 12's intrinsics do not declare the memory that they touch.
inline void configure() {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {kLine, kLine, kLine, kLine, kLine, kLine, kLine, kLine};
    uint8_t rows[16] = {kBand, kBand, kBand, kBand, kBand, kBand, kBand, kBand};
  } config;
  asm volatile("ldtilecfg %0" : : "m"(config));
}

// Tiles left in use keep a core out of its deeper sleep states, and slow each context switch.
inline void release() { asm volatile("tilerelease"); }

template <int t>
CROSSLANE_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(t));
}

// What is streamed is not kept in L1.
template <int t, bool streams = false>
CROSSLANE_INLINE void load(const void* from, size_t stride) {
  if constexpr (streams) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(t) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(t) : "memory");
  }
}

template <int t>
CROSSLANE_INLINE void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(t) : "memory");
}

// Bring a tile's bytes into L1. In assembly, so that it stays where it is put.
CROSSLANE_INLINE void prefetch(const byte* tile) {
  CROSSLANE_UNROLL for (int row = 0; row < kBand; ++row) {
    asm volatile("prefetcht0 %0" : : "m"(tile[row * kLine]));
  }
}

template <Type type, int sum, int x, int w>
CROSSLANE_INLINE void multiply() {
  if constexpr (type == Type::bf16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sum), "i"(x), "i"(w));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sum), "i"(x), "i"(w));
  }
}

inline void exercise() {
  configure();
  multiply<Type::bf16, 0, 1, 2>();
  release();
}

#elif defined(CROSSLANE_TILE_MODEL)

#define CROSSLANE_TILES
constexpr bool kPresent = true;

inline thread_local bool configured;
inline thread_local Words registers[8][kBand];

inline void configure() { configured = true; }
inline void release() { configured = false; }
inline void prefetch(const byte*) {}
inline void exercise() {}

inline Words* rows_of(int tile) {
  if (!configured) __builtin_trap();  // as the hardware does
  return registers[tile];
}

template <int t>
void zero() {
  __builtin_memset(rows_of(t), 0, kBand * kLine);
}

template <int t, bool streams = false>
void load(const void* from, size_t stride) {
  for (int row = 0; row < kBand; ++row) {
    __builtin_memcpy(rows_of(t) + row, static_cast<const byte*>(from) + row * stride, kLine);
  }
}

template <int t>
void store(void* to, size_t stride) {
  for (int row = 0; row < kBand; ++row) {
    __builtin_memcpy(static_cast<byte*>(to) + row * stride, rows_of(t) + row, kLine);
  }
}

template <Type type, int sum, int x, int w>
__attribute__((noinline)) void multiply() {
  Words *sums = rows_of(sum), *xs = rows_of(x), *ws = rows_of(w);
  for (int row = 0; row < kBand; ++row) {
    for (int k = 0; k < kLanes; ++k) sums[row] = dot<type>(sums[row], Words{} + xs[row][k], ws[k]);
  }
}

#else

constexpr bool kPresent = false;

inline void configure() {}
inline void release() {}
inline void exercise() {}

#endif

}  // namespace crosslane::CROSSLANE_ISA::tiles
