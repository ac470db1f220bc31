// A device: its queues, and its pool of memory.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <unordered_map>

#include "step.hpp"

namespace crosslane {

// Blocks that are given back are kept for the next request of their size, since a driver's
// allocation is slow and its free waits for the whole device.
class Pool {
 public:
  explicit Pool(const sycl::queue& queue) : queue_(queue) {}
  void* take(size_t bytes);  // throws std::bad_alloc
  void give_back(void* block);
  size_t used() const { return used_; }
  size_t kept() const { return kept_; }

 private:
  void trim(size_t to);

  sycl::queue queue_;
  std::mutex mutex_;
  std::multimap<size_t, void*> free_;
  std::unordered_map<void*, size_t> sizes_;
  std::atomic<size_t> used_ = 0, kept_ = 0;
};

// It lives as long as the process.
struct Device {
  explicit Device(const sycl::device& device);
  sycl::queue make_queue(const sycl::property_list& properties) const;
  size_t free_bytes() const;

  sycl::device device;
  sycl::context context;
  bool has_graphs;
  // Both are in order. Offline work has its own, so that a query is never behind it.
  sycl::queue online, offline;
  std::mutex turn;  // to run a batch on `online`
  Pool pool;
};

const std::vector<sycl::device>& all_devices();
std::string describe_devices();  // as JSON
Device& open_device(size_t index);

}  // namespace crosslane
