#include "device.hpp"

#include <bit>
#include <iomanip>
#include <sstream>

namespace crosslane {
namespace {

namespace info = sycl::info::device;
namespace priority = sycl::ext::oneapi::property::queue;
using InOrder = sycl::property::queue::in_order;

constexpr size_t kMostKept = size_t{256} << 20;

bool has_graphs_on(const sycl::device& device) {
  return device.has(sycl::aspect::ext_oneapi_limited_graph);
}

void describe(std::ostream& out, const sycl::device& device) {
  const auto text = [&](const char* key, std::string value) {
    std::erase_if(value, [](char c) { return c < ' '; });
    out << std::quoted(key) << ':' << std::quoted(value) << ',';
  };
  const auto number = [&](const char* key, size_t value) {
    out << std::quoted(key) << ':' << value << ',';
  };
  std::ostringstream runtime;
  runtime << device.get_backend();
  out << '{';
  text("model", device.get_info<info::name>());
  text("runtime", runtime.str());
  text("driver", device.get_info<info::driver_version>());
  number("is_cpu", device.is_cpu());
  number("memory_bytes", device.get_info<info::global_mem_size>());
  number("local_bytes", device.get_info<info::local_mem_size>());
  number("compute_units", device.get_info<info::max_compute_units>());
  number("max_group", device.get_info<info::max_work_group_size>());
  number("has_fp16", device.has(sycl::aspect::fp16));
  number("has_usm", device.has(sycl::aspect::usm_device_allocations) &&
                        device.has(sycl::aspect::usm_host_allocations));
  number("has_graphs", has_graphs_on(device));
  out << "\"sub_groups\":[";
  const char* comma = "";
  for (size_t size : device.get_info<info::sub_group_sizes>()) {
    out << std::exchange(comma, ",") << size;
  }
  out << "]}";
}

}  // namespace

void* Pool::take(size_t bytes) {
  // Sixteen sizes to each doubling, so that blocks are found again and little is wasted.
  bytes = round_up(std::max<size_t>(bytes, 1), std::max<size_t>(std::bit_floor(bytes) / 16, 256));
  const std::lock_guard lock(mutex_);
  void* block;
  if (const auto found = free_.find(bytes); found != free_.end()) {
    block = found->second;
    free_.erase(found);
    kept_ -= bytes;
  } else if (!(block = sycl::aligned_alloc_device(128, bytes, queue_))) {
    trim(0);
    if (!(block = sycl::aligned_alloc_device(128, bytes, queue_))) throw std::bad_alloc();
  }
  sizes_[block] = bytes;
  used_ += bytes;
  return block;
}

void Pool::give_back(void* block) {
  const std::lock_guard lock(mutex_);
  const size_t bytes = sizes_.at(block);
  sizes_.erase(block);
  free_.emplace(bytes, block);
  used_ -= bytes;
  kept_ += bytes;
  trim(kMostKept);
}

void Pool::trim(size_t to) {
  while (kept_ > to) {
    const auto largest = free_.extract(std::prev(free_.end()));
    kept_ -= largest.key();
    sycl::free(largest.mapped(), queue_);
  }
}

Device::Device(const sycl::device& device)
    : device(device),
      context(device),
      has_graphs(has_graphs_on(device)),
      online(make_queue({InOrder()})),
      offline(make_queue({InOrder(), priority::priority_low()})),
      pool(online) {}

// A kernel's failure is thrown by wait_and_throw. The default handler would end the process.
sycl::queue Device::make_queue(const sycl::property_list& properties) const {
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  return sycl::queue(context, device, rethrow, properties);
}

// Where the driver does not tell, other processes are not counted.
size_t Device::free_bytes() const {
  if (device.has(sycl::aspect::ext_intel_free_memory)) {
    return device.get_info<sycl::ext::intel::info::device::free_memory>() + pool.kept();
  }
  const size_t all = device.get_info<info::global_mem_size>();
  return all - std::min(all, pool.used());
}

// GPUs come first. One that Level Zero has is not listed again for OpenCL.
const std::vector<sycl::device>& all_devices() {
  static const auto& found = *new std::vector<sycl::device>([] {
    std::vector<sycl::device> all = sycl::device::get_devices(), kept;
    for (const sycl::device& device : all) {
      const auto is_better = [&](const sycl::device& other) {
        return other.get_backend() != sycl::backend::opencl &&
               other.get_info<info::name>() == device.get_info<info::name>();
      };
      const bool is_repeat =
          device.get_backend() == sycl::backend::opencl && std::ranges::any_of(all, is_better);
      if (!is_repeat && (device.is_gpu() || device.is_cpu())) kept.push_back(device);
    }
    std::ranges::stable_partition(kept, &sycl::device::is_gpu);
    return kept;
  }());
  return found;
}

std::string describe_devices() {
  std::ostringstream out;
  const char* comma = "";
  out << '[';
  for (const sycl::device& device : all_devices())
    describe(out << std::exchange(comma, ","), device);
  out << ']';
  return out.str();
}

Device& open_device(size_t index) {
  static std::mutex mutex;
  static auto& open = *new std::map<size_t, Device>;
  const std::lock_guard lock(mutex);
  return open.try_emplace(index, all_devices().at(index)).first->second;
}

}  // namespace crosslane
