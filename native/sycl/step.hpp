// What a kernel file sees: its arguments, the batch, and how it makes itself known.
//
// Each file under kernels/ defines a Kernel. backends/sycl/ adds a step by the kernel's name, with
// named arguments, and the Launch that comes back is replayed for every batch.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <sycl/sycl.hpp>

namespace crosslane {

constexpr int kPageTokens = 32;

enum class Rows : int32_t { kTokens = 1, kSequences, kPicks, kPixels };  // as in program/ops.py

// All that a launch may depend on. Batches of one Shape replay one graph.
struct Shape {
  int32_t tokens, sequences, picks;
  int32_t longest;       // the most tokens that one sequence brings
  int32_t page_columns;  // of Batch::pages. No sequence of a step goes beyond so many pages.
  int32_t pool_from;
  auto operator<=>(const Shape&) const = default;
};

// Its pointers are the device's.
struct Batch : Shape {
  const int32_t *ids, *types, *positions, *sequence_of;  // [tokens]
  const int32_t* offsets;                                // [sequences + 1]
  const int32_t* pages;                                  // [sequences, page_columns]
  const int32_t* picked;                                 // [picks]
  const void* items;                                     // [sequences, the form's size]
  bool may_be_recorded;  // in a graph, now or when its Shape comes again
};

// A row-major matrix with no padding, of floats or halves. Arithmetic is in fp32 either way.
struct Tensor {
  void* data;  // null if the argument was None
  int32_t width;
  int32_t is_half;
  Rows rows;       // of a value; a weight has none
  int32_t pixels;  // of each item

  explicit operator bool() const { return data != nullptr; }

  int height(const Shape& shape) const {
    if (rows == Rows::kTokens) return shape.tokens;
    return rows == Rows::kPicks ? shape.picks : shape.sequences * pixels;
  }

  float load(size_t row, size_t column) const {
    const size_t at = row * width + column;
    return is_half ? float(static_cast<const sycl::half*>(data)[at])
                   : static_cast<const float*>(data)[at];
  }

  void store(size_t row, size_t column, float value) const {
    const size_t at = row * width + column;
    if (is_half) {
      static_cast<sycl::half*>(data)[at] = value;
    } else {
      static_cast<float*>(data)[at] = value;
    }
  }
};

struct Argument {
  const char* name;
  double number;
  Tensor tensor;
};

// What kernels adapt to. backends/sycl/library.py has the same layout.
struct Traits {
  int32_t index;  // of the device
  int32_t is_cpu;
  size_t local_bytes;
};

// They last only while a step is made, so a Launch captures values and not this.
struct Arguments {
  std::span<const Argument> all;
  Traits traits;

  const Argument& operator[](std::string_view name) const;  // throws if there is none
  Tensor tensor(std::string_view name) const { return (*this)[name].tensor; }
  float real(std::string_view name) const { return (*this)[name].number; }
  template <class T = int>
  T whole(std::string_view name) const {
    return static_cast<T>(static_cast<int64_t>((*this)[name].number));
  }
  template <class T = const float>
  T* pointer(std::string_view name) const {
    return static_cast<T*>(tensor(name).data);
  }
};

// It submits kernels to an in-order queue. It must not wait or allocate if the batch may be
// recorded. It is not called if its argument `out` has no rows.
using Launch = std::function<void(sycl::queue&, const Batch&)>;

// All the kernel files are compiled as one unit, so their names must differ.
struct Kernel {
  using Make = Launch (*)(const Arguments&);
  Kernel(const char* name, Make make);
  static Make named(std::string_view name);
};

inline std::length_error too_wide(size_t head_width) {
  return std::length_error("attention heads of " + std::to_string(head_width) +
                           " do not fit in its local memory; use the cpu");
}

constexpr size_t ceil_div(size_t count, size_t by) { return (count + by - 1) / by; }
constexpr size_t round_up(size_t count, size_t to) { return ceil_div(count, to) * to; }

// A grid of work-groups, laid end to end in the last dimension: CUDA limits the others to 65,535.
struct Tiling {
  size_t down;
  uint32_t across;

  sycl::nd_range<2> range(size_t height, size_t width) const {
    return {{height, down * across * width}, {height, width}};
  }
  size_t row(const sycl::nd_item<2>& item) const { return uint32_t(item.get_group(1)) / across; }
  size_t column(const sycl::nd_item<2>& item) const { return uint32_t(item.get_group(1)) % across; }
};

}  // namespace crosslane
