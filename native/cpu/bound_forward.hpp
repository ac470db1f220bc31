// What the bindings of all steps share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "forward.hpp"

namespace crosslane {

// A forward pass, with the Python arrays that its steps point into.
struct BoundForward : Forward {
  using Floats = nanobind::ndarray<const float, nanobind::c_contig, nanobind::device::cpu>;
  using Forward::Forward;

  const float* keep(const Floats& array) { return arrays.emplace_back(array).data(); }

  template <class T>
  const T* keep(const std::vector<T>& list) {
    T* kept = weights().take<T>(list.size());
    std::copy(list.begin(), list.end(), kept);
    return kept;
  }

  std::vector<Floats> arrays;
  Memory cache_memory;
  Cache cache{};
};

inline Outputs outputs(const std::vector<Slot>& slots) {
  Outputs out{{}, int(slots.size())};
  if (slots.empty() || slots.size() > std::size(out.slots)) throw std::length_error("outputs");
  std::copy(slots.begin(), slots.end(), out.slots);
  return out;
}

}  // namespace crosslane
