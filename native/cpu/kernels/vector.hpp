// The vector vocabulary. What differs between instruction sets is here and in tiles.hpp.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <type_traits>
#include <utility>

#include "../steps.hpp"

#define CROSSLANE_INLINE inline __attribute__((always_inline))
#define CROSSLANE_UNROLL _Pragma("GCC unroll 16")

namespace crosslane::CROSSLANE_ISA {

#if defined(__AVX512F__) || defined(CROSSLANE_TILE_MODEL)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kShortSums = true;
#else
constexpr bool kShortSums = false;
#endif

#if defined(__AVX512BF16__) || defined(CROSSLANE_TILE_MODEL)
constexpr bool kNativeBf16 = true;
#else
constexpr bool kNativeBf16 = false;
#endif

using std::byte;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Codes = uint8_t __attribute__((vector_size(2 * kLanes)));
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr Ints kLaneIndex = []<int... lane>(std::integer_sequence<int, lane...>) {
  return Ints{lane...};
}(kEachLane);

// Kernels walk a row in strips of two vectors. A weight panel is one strip wide.
struct Strip {
  Floats low, high;
};
constexpr int kStrip = 2 * kLanes;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class V = Floats>
CROSSLANE_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
CROSSLANE_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

CROSSLANE_INLINE Strip load_strip(const float* from) { return {load(from), load(from + kLanes)}; }

CROSSLANE_INLINE void store_strip(float* to, Strip x) {
  store(to, x.low);
  store(to + kLanes, x.high);
}

CROSSLANE_INLINE Floats splat(float x) { return x - Floats{}; }
CROSSLANE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
CROSSLANE_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// If either is NaN, these return `b`.
CROSSLANE_INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

CROSSLANE_INLINE Floats min(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Lane i of the result is lane `index(i)` of a and b laid end to end.
template <auto index, int... lane>
CROSSLANE_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, index(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{index(lane)...});
#endif
}

template <int distance>
constexpr int partner(int lane) {
  return lane ^ distance;
}

template <int distance = kLanes / 2>
CROSSLANE_INLINE float reduce(Floats x, auto combine) {
  x = combine(x, shuffle<partner<distance>>(x, x, kEachLane));
  if constexpr (distance == 1) {
    return x[0];
  } else {
    return reduce<distance / 2>(x, combine);
  }
}

CROSSLANE_INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

CROSSLANE_INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

template <int half>
constexpr int zipped(int lane) {
  return half * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}

// Zipping each row with the one half-way down, log2(kLanes) times, transposes a square.
CROSSLANE_INLINE void transpose(Floats (&rows)[kLanes]) {
  CROSSLANE_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats next[kLanes];
    CROSSLANE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<zipped<0>>(rows[i], rows[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = shuffle<zipped<1>>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
    CROSSLANE_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Lane i is the sum of `rows[i]`. It is a transpose that adds the two halves of each zip.
template <int count = kLanes>
CROSSLANE_INLINE Floats sums_of(const Floats* rows) {
  if constexpr (count == 1) {
    return rows[0];
  } else {
    Floats next[count / 2];
    CROSSLANE_UNROLL for (int i = 0; i < count / 2; ++i) {
      next[i] = shuffle<zipped<0>>(rows[i], rows[i + count / 2], kEachLane) +
                shuffle<zipped<1>>(rows[i], rows[i + count / 2], kEachLane);
    }
    return sums_of<count / 2>(next);
  }
}

// kLanes 16-bit values, each in the low half of a word.
CROSSLANE_INLINE Words load_halves(const void* from) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

CROSSLANE_INLINE Floats load_f16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const Words half = load_halves(from);
  const Ints size = Ints(half & 0x7fff);
  const Ints normal = (size << 13) + (112 << 23) + ((0x7bff - size) >> 31 & 112 << 23);
  const Ints subnormal = Ints(to_floats(size) * 0x1p-24f), is_subnormal = (size - 0x400) >> 31;
  return Floats(Words((subnormal & is_subnormal) | (normal & ~is_subnormal)) | half >> 15 << 31);
#endif
}

// To nearest even.
CROSSLANE_INLINE void store_f16(void* to, Floats x) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Floats size = abs(x);
  const Words normal = (Words(size) - (112 << 23) + 0xfff + (Words(size) >> 13 & 1)) >> 13;
  Words half = size < 0x1p-14f ? Words(size + .5f) - Words(splat(.5f)) : normal;
  half = size < 65520 ? half : size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  store(to, __builtin_convertvector(half | Words(x) >> 31 << 15, Halves));
#endif
}

// A word of two bf16 in each lane. Ties round away from zero.
CROSSLANE_INLINE Words pair_bf16(Floats first, Floats second) {
  return (Words(first) + 0x8000) >> 16 | ((Words(second) + 0x8000) & 0xffff0000);
}

CROSSLANE_INLINE void store_bf16(byte* to, Strip x) {
#if defined(__AVX512BF16__)
  store(to, _mm512_cvtne2ps_pbh(x.high, x.low));
#else
  auto round = [](Floats v) {  // to nearest even
    Words bits = v == v ? Words(v) : Words{} + 0x7fc00000;  // a NaN's payload could carry
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
  };
  store(to, round(x.low));
  store(to + sizeof(Halves), round(x.high));
#endif
}

// The lowest byte of each lane's bits.
CROSSLANE_INLINE void store_low_bytes(byte* to, Strip x) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x.low)));
  store(to + kLanes, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x.high)));
#elif defined(__AVX2__)
  __m256i halves = _mm256_packus_epi32(__m256i(Words(x.low) & 255), __m256i(Words(x.high) & 255));
  halves = _mm256_permute4x64_epi64(halves, 0b11'01'10'00);
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
  for (int i = 0; i < kLanes; ++i) {
    to[i] = byte(Words(x.low)[i]), to[kLanes + i] = byte(Words(x.high)[i]);
  }
#endif
}

// A 32-bit word holds one f32, two bf16 or four i8. In each lane, add the dot product of the word
// of `x` and the word of `w` to `sum`, which holds floats or, for i8, integers.
template <Type type>
CROSSLANE_INLINE Words dot(Words sum, Words x, Words w) {
  if constexpr (type == Type::f32) {
    return Words(Floats(sum) + Floats(x) * Floats(w));
  } else if constexpr (type == Type::bf16) {
#if defined(__AVX512BF16__)
    return Words(_mm512_dpbf16_ps(Floats(sum), __m512bh(x), __m512bh(w)));
#else
    return dot<Type::f32>(dot<Type::f32>(sum, x << 16, w << 16), x & 0xffff0000, w & 0xffff0000);
#endif
  } else {
    // In assembly, because GCC copies the sum to another register and back around each intrinsic.
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#elif defined(__AVX2__)
    __m256i pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(w));
    asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
#else
    // A product of two bytes fits in 16 bits, and every CPU multiplies those in vectors.
    Shorts even = Shorts(x & 0x00ff00ff) * (Shorts(w << 8 & 0xff00ff00) >> 8);
    Shorts odd = Shorts(x >> 8 & 0x00ff00ff) * (Shorts(w) >> 8);
    auto add_halves = [](Shorts v) { return (Ints(Words(v) << 16) >> 16) + (Ints(v) >> 16); };
    sum += Words(add_halves(even) + add_halves(odd));
#endif
    return sum;
  }
}

// Subnormal numbers take x86 a hundred cycles each, and a softmax makes many.
#if defined(__SSE2__)
inline thread_local unsigned callers_float_mode;
inline void flush_subnormals() { _mm_setcsr((callers_float_mode = _mm_getcsr()) | 0x8040); }
inline void restore_subnormals() { _mm_setcsr(callers_float_mode); }
#else
inline void flush_subnormals() {}
inline void restore_subnormals() {}
#endif

}  // namespace crosslane::CROSSLANE_ISA
