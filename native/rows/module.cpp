// The passes over a call's tokens and results that every query makes.
//
// NumPy gives up the GIL even for one vector, and getting it back from a busy event loop costs far
// more than the arithmetic. These keep it unless the array is large.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "../unlocked.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
using Offsets = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr size_t kLarge = 1 << 18;    // values: about 0.1 ms of work
constexpr double kLeastNorm = 1e-12;  // so that a zero vector stays zero

// Calls `visit(index, row)` for each row, until it returns false.
template <class T>
void for_rows(const Matrix<T>& matrix, auto visit) {
  if (matrix.shape(0) && matrix.shape(1) > 1 && matrix.stride(1) != 1) {
    throw std::invalid_argument("each row must be contiguous");
  }
  std::optional<Unlocked> unlocked;
  if (matrix.size() > kLarge) unlocked.emplace();
  for (size_t i = 0; i < matrix.shape(0) && visit(i, matrix.data() + i * matrix.stride(0));) ++i;
}

std::optional<size_t> first_not_finite(Matrix<const float> rows) {
  constexpr int32_t kExponent = 0x7f800000;
  const size_t width = rows.shape(1);
  std::optional<size_t> found;
  for_rows(rows, [&](size_t index, const float* row) {
    int32_t bad = 0;
    for (size_t i = 0; i < width; ++i) {
      bad |= (std::bit_cast<int32_t>(row[i]) & kExponent) == kExponent;
    }
    if (bad) found = index;
    return !bad;
  });
  return found;
}

// The sums are in fp64, where no square overflows.
void normalize(Matrix<float> rows) {
  const size_t width = rows.shape(1);
  for_rows(rows, [&](size_t, float* row) {
    double sums[8] = {}, sum = 0;
    size_t i = 0;
    for (; i + 8 <= width; i += 8) {
      for (int j = 0; j < 8; ++j) sums[j] += double(row[i + j]) * row[i + j];
    }
    for (; i < width; ++i) sum += double(row[i]) * row[i];
    for (double part : sums) sum += part;
    const float scale = 1 / std::max(std::sqrt(sum), kLeastNorm);
    for (i = 0; i < width; ++i) row[i] *= scale;
    return true;
  });
}

// Seen as unsigned, a negative index is a huge one.
std::optional<std::pair<size_t, int32_t>> first_outside(
    Matrix<const int32_t> tokens, std::tuple<uint32_t, uint32_t, uint32_t> sizes) {
  if (tokens.shape(0) != 3) throw std::invalid_argument("tokens have three rows");
  const uint32_t size[] = {std::get<0>(sizes), std::get<1>(sizes), std::get<2>(sizes)};
  const size_t count = tokens.shape(1);
  std::optional<std::pair<size_t, int32_t>> found;
  for_rows(tokens, [&](size_t index, const int32_t* row) {
    uint32_t largest = 0;
    for (size_t i = 0; i < count; ++i) largest = std::max(largest, uint32_t(row[i]));
    if (largest >= size[index]) found = {index, int32_t(largest)};
    return !found;
  });
  return found;
}

std::tuple<int64_t, int64_t, int64_t, int64_t> survey(Offsets offsets) {
  if (offsets.size() < 2) throw std::invalid_argument("there is no sequence");
  const int32_t* at = offsets.data();
  int64_t shortest = INT64_MAX, longest = 0;
  for (size_t i = 1; i < offsets.size(); ++i) {
    const int64_t length = int64_t(at[i]) - at[i - 1];
    shortest = std::min(shortest, length), longest = std::max(longest, length);
  }
  return {at[0], at[offsets.size() - 1], shortest, longest};
}

}  // namespace

NB_MODULE(_rows, m) {
  m.def("first_not_finite", first_not_finite);
  m.def("normalize", normalize, nb::arg().noconvert());
  m.def("first_outside", first_outside);
  m.def("survey", survey);
}

}  // namespace crosslane
