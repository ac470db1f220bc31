// Linear, for one dense slab. Its weight is transposed: [depth, columns].
//
// The first large batch of each shape races our tiles against oneMKL and a pass for the epilogue.
// The race waits, and oneMKL may allocate, so a batch that may be in a graph keeps to our tiles.
#include <map>
#include <mutex>

#include "../../clock.hpp"
#include "activation.hpp"
#include "matmul.hpp"
#include "rows.hpp"
#include "vendor.hpp"

namespace crosslane {
namespace {

constexpr size_t kLeastVendorRows = 128;

enum class Winner { kUnknown = 1, kOurs, kVendor };  // as in backends/sycl/lowering.py

std::atomic<Winner>& winner_for(const Traits& device, Tensor x, Tensor weight) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::array<int, 4>, std::atomic<Winner>>;
  const std::lock_guard lock(mutex);
  const std::array key{device.index, x.width, weight.width, weight.is_half};
  return all.try_emplace(key, Winner::kUnknown).first->second;
}

template <class Run>
double seconds_of(sycl::queue& queue, Run run) {
  double least = INFINITY;
  for (int i = 0; i < 3; ++i) {
    queue.wait_and_throw();
    const double began = now();
    run();
    queue.wait_and_throw();
    least = std::min(least, now() - began);
  }
  return least;
}

Launch linear(const Arguments& a) {
  const Tensor x = a.tensor("x"), weight = a.tensor("weight"), sums = a.tensor("sums");
  const Epilogue epilogue(a);
  const Traits traits = a.traits;
  const auto forced = a.whole<Winner>("winner");
  std::atomic<Winner>* winner =
      x.is_half == weight.is_half ? &winner_for(traits, x, weight) : nullptr;
  return [=](sycl::queue& queue, const Batch& batch) {
    const size_t rows = x.height(batch);
    const auto ours = [&] {
      multiply(
          queue, traits, rows, weight.width, x.width,
          [=](size_t row, size_t k) { return x.load(row, k); },
          [=](size_t column, size_t k) { return weight.load(k, column); }, epilogue);
    };
    const auto vendor = [&] {
      float* at = static_cast<float*>(sums.data) + epilogue.first;
      const size_t stride = sums.width;
      vendor_multiply(queue, rows, x, weight, at, stride);
      for_elements(queue, rows, weight.width, [=](size_t row, size_t column) {
        epilogue(row, column, at[row * stride + column]);
      });
    };
    if (!winner || batch.may_be_recorded || rows < kLeastVendorRows) return ours();
    if (forced != Winner::kUnknown) return forced == Winner::kVendor ? vendor() : ours();
    if (*winner == Winner::kUnknown) {
      const double to_beat = seconds_of(queue, ours);
      try {
        *winner = seconds_of(queue, vendor) < to_beat ? Winner::kVendor : Winner::kOurs;
      } catch (const std::exception&) {
        *winner = Winner::kOurs;  // oneMKL is absent, or does not have this device or type
      }
    }
    *winner == Winner::kVendor ? vendor() : ours();
  };
}

const Kernel kLinear("linear", linear);

}  // namespace
}  // namespace crosslane
