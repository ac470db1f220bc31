// Exponentials, sines and activations, from polynomials.
//
// Each takes the type of the multiply beside it. For f32 the error is under 1e-6. For the narrower
// types it is about 1e-4, well under their own rounding, for two thirds of the instructions.
#pragma once

#include "vector.hpp"

namespace crosslane::CROSSLANE_ISA {

constexpr float kLog2E = 1.44269504f;
constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves an integer in the low bits
constexpr float kUnseen = -1e30f;       // the score of a key that a query does not see

// c0 + c1 x + c2 x^2 + ...
CROSSLANE_INLINE Floats polynomial(Floats x, float c0, auto... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

struct Turn {
  Floats cosine, sine;
};

// An angle may be many thousands of turns, so the whole ones are taken off in double precision.
CROSSLANE_INLINE Turn cos_sin(Floats angle) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Doubles turns = __builtin_convertvector(angle, Doubles) * .15915494309189535;
  const Floats part = __builtin_convertvector(turns - (turns + 0x1.8p52 - 0x1.8p52), Floats);
  auto sine = [](Floats quarter) {  // of up to a quarter of a turn, either way
    const Floats x = quarter * 6.28318531f;
    return x *
           polynomial(x * x, 1.f, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f, -1 / 39916800.f);
  };
  const Floats size = abs(part), positive = sine(min(size, .5f - size));
  return {sine(.25f - size), Floats(Words(positive) ^ (Words(part) & 0x80000000))};
}

// For x up to 128, which gives infinity.
template <Type type>
CROSSLANE_INLINE Floats exp2(Floats x) {
#if defined(__AVX512F__)
  if constexpr (type != Type::f32) {  // scalef rounds down, so this saves a subtraction
    const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Floats p = polynomial(f, 1.f, .695116825f, .227644822f, .0770671974f);
    return _mm512_maskz_scalef_ps(0xffff, p, x);
  }
  Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  x = max(splat(-127), x);
  Floats rounded = x + (kRounder + 127);
  Floats f = x - (rounded - (kRounder + 127));
#endif
  Floats p = type == Type::f32 ? polynomial(f, 1.f, .693146978f, .24022242f, .0555073376f,
                                            .00967151798f, .00132647423f)
                               : polynomial(f, 1.f, .69328297f, .242211375f, .0550089592f);
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, p, x - f);
#else
  return p * Floats(Words(rounded) << 23);
#endif
}

template <Type type>
CROSSLANE_INLINE Floats exp2_of_any(Floats x) {
#if !defined(__AVX512F__)
  x = min(splat(128), x);
#endif
  return exp2<type>(x);
}

// It must reach zero, since SiLU multiplies it by an x of any size.
template <Type type>
CROSSLANE_INLINE Floats sigmoid(Floats x) {
  return 1 / (1 + exp2_of_any<type>(x * -kLog2E));
}

// GELU(x) = max(x, 0) - |x| Phi(-|x|), and log2 Phi(-|x|) is smooth enough for a short polynomial.
template <Type type>
CROSSLANE_INLINE Floats gelu(Floats x) {
  Floats a = abs(x);
  Floats log_tail = type == Type::f32
                        ? polynomial(a, -1.f, -1.15100052f, -.459595917f, -.0521465382f,
                                     .00719867089f, -.000488093924f)
                        : polynomial(a, -1.f, -1.1409164f, -.488260612f, -.0276290885f);
  return max(Floats{}, x) - a * exp2<type>(log_tail);
}

CROSSLANE_INLINE Floats relu6(Floats x) { return min(splat(6), max(Floats{}, x)); }

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) = n / (n + 2). That is 1 from x = 20 on.
template <Type type, bool slope>
CROSSLANE_INLINE Floats mish(Floats x) {
  const Floats held = min(splat(20), x), e = exp2<type>(held * kLog2E), n = e * (e + 2);
  if (!slope) return x * (n / (n + 2));
  return (n + held * (4 * e * (e + 1) / (n + 2))) / (n + 2);
}

template <Type type>
CROSSLANE_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::gelu:
      return gelu<type>(x);
    case Activation::gelu_tanh:
      return x * sigmoid<type>(x * (1.59576912f + .0713548163f * x * x));
    case Activation::relu:
      return max(Floats{}, x);
    case Activation::silu:
      return x * sigmoid<type>(x);
    case Activation::tanh:
      return 2 * sigmoid<Type::f32>(2 * x) - 1;
    case Activation::sigmoid:
      return sigmoid<Type::f32>(x);
    case Activation::relu6:
      return relu6(x);
    case Activation::hard_swish:
      return x * (relu6(x + 3) * (1 / 6.f));
    case Activation::mish:
      return mish<type, false>(x);
    case Activation::mish_slope:
      return mish<type, true>(x);
  }
  return x;
}

}  // namespace crosslane::CROSSLANE_ISA
