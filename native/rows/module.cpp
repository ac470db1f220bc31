// The passes over a call's tokens and results that every query makes. _rows.pyi describes them.
//
// NumPy gives up the GIL even for one vector, and getting it back from a busy thread costs far more
// than the arithmetic. These keep it unless the array is large.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <unordered_set>

#include "../unlocked.hpp"
#include "../view.hpp"

namespace nb = nanobind;

namespace crosslane {
namespace {

constexpr size_t kLarge = 1 << 16;  // values
constexpr size_t kManyTokens = 4096;
constexpr double kLeastNorm = 1e-12;  // so that a zero vector stays zero

bool is_finite(const float* row, size_t width) {
  constexpr int32_t kExponent = 0x7f800000;
  int32_t bad = 0;
  for (size_t i = 0; i < width; ++i) {
    bad |= (std::bit_cast<int32_t>(row[i]) & kExponent) == kExponent;
  }
  return !bad;
}

// The sums are in fp64, where no square overflows.
double norm(const float* row, size_t width) {
  double sums[8] = {}, sum = 0;
  size_t i = 0;
  for (; i + 8 <= width; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += double(row[i + j]) * row[i + j];
  }
  for (; i < width; ++i) sum += double(row[i]) * row[i];
  for (double part : sums) sum += part;
  return std::sqrt(sum);
}

std::optional<size_t> deliver(nb::handle from, nb::handle to, size_t at, bool normalize) {
  const View<const float> rows(from);
  const View<float> out(to);
  require(out.width <= rows.width && at <= out.rows && rows.rows <= out.rows - at, "no room");
  std::optional<Unlocked> unlocked;
  if (rows.rows * rows.width > kLarge) unlocked.emplace();
  for (size_t index = 0; index < rows.rows; ++index) {
    const float* row = rows[index];
    if (!is_finite(row, rows.width)) return at + index;
    const float scale = normalize ? 1 / std::max(norm(row, out.width), kLeastNorm) : 1;
    std::transform(row, row + out.width, out[at + index], [=](float x) { return x * scale; });
  }
  return std::nullopt;
}

std::tuple<bool, int64_t, int64_t, uint32_t, uint32_t, uint32_t> extremes(nb::handle tokens_in,
                                                                          nb::handle offsets_in) {
  const View<const int32_t> tokens(tokens_in), offsets(offsets_in);
  require(tokens.rows == 3 && offsets.width > 0, "not a batch");
  std::optional<Unlocked> unlocked;
  if (tokens.width > kManyTokens) unlocked.emplace();
  const int32_t* at = offsets[0];
  int64_t shortest = INT64_MAX, longest = 0;
  for (size_t i = 1; i < offsets.width; ++i) {
    const int64_t length = int64_t(at[i]) - at[i - 1];
    shortest = std::min(shortest, length), longest = std::max(longest, length);
  }
  uint32_t largest[3] = {};
  for (int kind = 0; kind < 3; ++kind) {
    const int32_t* row = tokens[kind];
    uint32_t most = 0;
    for (size_t i = 0; i < tokens.width; ++i) most = std::max(most, uint32_t(row[i]));
    largest[kind] = most;
  }
  const bool spans = at[0] == 0 && size_t(at[offsets.width - 1]) == tokens.width;
  return {spans, shortest, longest, largest[0], largest[1], largest[2]};
}

std::optional<std::vector<int>> first_copies(nb::handle tokens_in, nb::handle offsets_in) {
  const View<const int32_t> tokens(tokens_in), offsets(offsets_in);
  const int32_t *at = offsets[0], count = offsets.width - 1;
  require(tokens.rows == 3 && count >= 0 && at[0] >= 0 && std::is_sorted(at, at + count + 1) &&
              size_t(at[count]) <= tokens.width,
          "not a batch");
  std::optional<Unlocked> unlocked;
  if (tokens.width > kManyTokens) unlocked.emplace();
  auto bytes = [&](int kind, int i) {
    return std::string_view(reinterpret_cast<const char*>(tokens[kind] + at[i]),
                            sizeof(int32_t) * (at[i + 1] - at[i]));
  };
  auto hash = [&](int i) { return std::hash<std::string_view>()(bytes(0, i)); };
  auto same = [&](int i, int j) {
    return bytes(0, i) == bytes(0, j) && bytes(1, i) == bytes(1, j) && bytes(2, i) == bytes(2, j);
  };
  std::unordered_set<int, decltype(hash), decltype(same)> seen(count, hash, same);
  std::vector<int> firsts(count);
  for (int i = 0; i < count; ++i) firsts[i] = *seen.insert(i).first;
  if (seen.size() == size_t(count)) return std::nullopt;
  return firsts;
}

}  // namespace

NB_MODULE(_rows, m) {
  m.def("deliver", deliver);
  m.def("extremes", extremes);
  m.def("first_copies", first_copies);
}

}  // namespace crosslane
