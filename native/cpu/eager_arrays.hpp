// Arrays in a caller's memory, and what each instruction set does to bring them to the kernels.
//
// Like steps.hpp, it is compiled for every instruction set, and so defines no functions.
#pragma once

#include "steps.hpp"

namespace crosslane {

enum class Number { f32, bf16, f16 };

// Each row is contiguous, and has no padding that may be read.
struct Array {
  std::byte* data;
  Number number;
  size_t rows, width, row_bytes;
};

constexpr int kLongestRun = 4096;  // that `sum_rows` takes

struct ArrayKernels {
  const char* name;  // of the Kernels that they go with
  void (*read)(const Array& from, const Slot& to, const Group&);  // pads the rows with zeros
  void (*write)(const Array& to, const Slot& from, const Group&);
  void (*pack)(const Array& from, const PackedWeight& to);  // to f32, or from bf16 to bf16
  void (*sum_rows)(const Array& x, const Array& sums);      // into the first column, of f32
};

}  // namespace crosslane
