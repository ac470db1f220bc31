// Numbers in memory are `float`, or `u16` for the model's 16 bits. In registers all are float.
#pragma once

#include <hardware.cuh>

constexpr float kLog2E = 1.44269504f;
constexpr float kLowest = -3e38f;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  DEVICE static Pack at(const void* array, long index) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(array) + index);
  }

  DEVICE T& operator[](int i) { return each[i]; }
  DEVICE T operator[](int i) const { return each[i]; }

  T each[kCount];
};

template <int kCount>
using Floats = Pack<float, kCount>;
template <int kCount>
using Pairs = Pack<u32, kCount>;

// An even count of numbers as they lie in memory. Nothing waits for the load until they are used.
template <class T, int kCount>
struct Stored {
  DEVICE static Stored at(const void* array, long index) {
    return {Pairs<kWords>::at(static_cast<const T*>(array) + index, 0)};
  }

  DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return widen<kBf16>(u16(words[i / 2] >> i % 2 * 16));
    }
  }

  static constexpr int kWords = kCount * sizeof(T) / 4;
  Pairs<kWords> words;
};

template <class T, int kCount>
DEVICE void store(void* array, long index, const Floats<kCount>& x) {
  void* to = static_cast<T*>(array) + index;
  if constexpr (sizeof(T) == 4) {
    *static_cast<Floats<kCount>*>(to) = x;
  } else {
    Pairs<kCount / 2> pairs;
  UNROLL for (int i = 0; i < kCount / 2; ++i) pairs[i] = narrow<kBf16>(x[2 * i], x[2 * i + 1]);
    *static_cast<Pairs<kCount / 2>*>(to) = pairs;
  }
}

// Over each run of so many lanes.

template <int kLanes>
DEVICE float sum_of(float x) {
  UNROLL for (int mask = 1; mask < kLanes; mask *= 2) x += of_lane_xor(x, mask);
  return x;
}

template <int kLanes>
DEVICE float max_of(float x) {
  UNROLL for (int mask = 1; mask < kLanes; mask *= 2) x = fmaxf(x, of_lane_xor(x, mask));
  return x;
}

// 32 depths of a multiply. A lane has eight neighbouring depths of a's rows g and g + 8, and of b's
// column g. That is not the order that `mma` names, but it is the same on both sides.
DEVICE void multiply(float (&sums)[4], const Pairs<4> (&a)[2], const Pairs<4>& b) {
  mma<kBf16>(sums, a[0][0], a[1][0], a[0][1], a[1][1], b[0], b[1]);
  mma<kBf16>(sums, a[0][2], a[1][2], a[0][3], a[1][3], b[2], b[3]);
}

enum class Activation { NONE, GELU, GELU_TANH, RELU, SILU, TANH };

template <Activation kActivation, bool kExact = false>
DEVICE float activate(float x) {
  const auto sigmoid = [](float y) { return __fdividef(1, 1 + exp2f(-kLog2E * y)); };
  if (kActivation == Activation::GELU && kExact) return x * 0.5f * (1 + erff(x * 0.70710678f));
  if (kActivation == Activation::GELU) {  // as in kernels/activation.py
    const float a = fabsf(x);
    return fmaxf(x, 0) - a * exp2f(((-0.0276290885f * a - 0.488260612f) * a - 1.1409164f) * a - 1);
  }
  if (kActivation == Activation::GELU_TANH) return x * sigmoid(x * (1.5957691f + 0.07135482f * x * x));
  if (kActivation == Activation::RELU) return x < 0 ? 0 : x;
  if (kActivation == Activation::SILU) return x * sigmoid(x);
  return kActivation == Activation::TANH ? tanhf(x) : x;
}
