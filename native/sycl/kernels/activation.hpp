// The activations, and the epilogue of a Linear.
#pragma once

#include <cmath>

#include "../step.hpp"

namespace crosslane {

enum class Activation {  // as in program/ops.py
  kNone = 1,
  kGelu,
  kGeluTanh,
  kRelu,
  kSilu,
  kTanh,
  kSigmoid,
  kRelu6,
  kHardSwish,
  kMish,
  kMishSlope
};

inline float sigmoid(float x) { return 1 / (1 + sycl::exp(-x)); }

// Unlike fmin and fmax, it keeps a NaN.
inline float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

inline float tanh_softplus(float x) {
  const float e = sycl::exp(clip(x, -INFINITY, 20)), n = e * (e + 2);
  return n / (n + 2);
}

inline float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kGelu:
      return 0.5f * x * (1 + sycl::erf(x * 0.70710678f));
    case Activation::kGeluTanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kTanh:
      return sycl::tanh(x);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kRelu6:
      return clip(x, 0, 6);
    case Activation::kHardSwish:
      return x * clip(x + 3, 0, 6) / 6;
    case Activation::kMish:
      return x * tanh_softplus(x);
    case Activation::kMishSlope: {
      const float t = tanh_softplus(x);
      return t + x * sigmoid(x) * (1 - t * t);
    }
  }
  return x;
}

// out = activation(sum + bias) * gate + residual, for the slab that starts at column `first`.
struct Epilogue {
  Tensor out, gate, residual;
  const float* bias;
  Activation activation;
  int first;

  explicit Epilogue(const Arguments& a)
      : out(a.tensor("out")),
        gate(a.tensor("gate")),
        residual(a.tensor("residual")),
        bias(a.pointer("bias")),
        activation(a.whole<Activation>("activation")),
        first(a.whole("first")) {}

  void operator()(size_t row, size_t column, float sum) const {
    column += first;
    float y = activate(activation, sum + bias[column]);
    if (gate) y *= gate.load(row, column);
    if (residual) y += residual.load(row, column);
    out.store(row, column, y);
  }
};

}  // namespace crosslane
