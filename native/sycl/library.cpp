// The library's C interface, which backends/sycl/library.py calls through ctypes. So it needs no
// Python to build, and the GIL is released for every call.
#include "../gate/page.hpp"
#include "forward.hpp"

namespace crosslane {
namespace {

constexpr int kVersion = 3;  // of this interface and the kernels' arguments, as in library.py
constexpr int64_t kFailed = -1, kOutOfMemory = -2;

thread_local std::string text;  // the last error, or description

// No result is negative.
template <class Work>
int64_t guarded(Work work) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(work())>) {
      work();
      return 0;
    } else {
      return (int64_t)work();
    }
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const sycl::exception& error) {
    text = error.what();
    return error.code() == sycl::errc::memory_allocation ? kOutOfMemory : kFailed;
  } catch (const std::exception& error) {
    text = error.what();
    return kFailed;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int64_t crosslane_version() { return kVersion; }
const char* crosslane_text() { return text.c_str(); }

int64_t crosslane_describe() {
  return guarded([] { text = describe_devices(); });
}

int64_t crosslane_open(size_t index) {
  return guarded([=] { return &open_device(index); });
}

int64_t crosslane_free_bytes(Device* device) {
  return guarded([=] { return device->free_bytes(); });
}

int64_t crosslane_used_bytes(Device* device) { return device->pool.used(); }

// A device's address may have its top bit set, so it is not the result.
int64_t crosslane_take(Device* device, size_t bytes, void** block) {
  return guarded([=] { *block = device->pool.take(bytes); });
}

int64_t crosslane_give_back(Device* device, void* block) {
  return guarded([=] { device->pool.give_back(block); });
}

// With no source, it writes zeros.
int64_t crosslane_write(Device* device, void* to, const void* from, size_t bytes) {
  return guarded([=] {
    sycl::queue& queue = device->offline;
    (from ? queue.memcpy(to, from, bytes) : queue.memset(to, 0, bytes)).wait_and_throw();
  });
}

int64_t crosslane_make(Device* device, int32_t* ints, size_t count, void* input, float* result) {
  return guarded([=] { return new Forward(*device, ints, count, input, result); });
}

int64_t crosslane_add(Forward* forward, const char* kernel, const Argument* all, size_t count,
                      const Traits* traits) {
  return guarded([=] { forward->add(kernel, {{all, count}, *traits}); });
}

int64_t crosslane_run(Forward* forward, Request* request) {
  return guarded([=] { forward->run(*request); });
}

int64_t crosslane_run_offline(Forward* forward, Request* request, const GatePage* gate) {
  return guarded([=] { return forward->run_offline(*request, gate->word); });
}

int64_t crosslane_graph_count(Forward* forward) { return forward->graph_count(); }

int64_t crosslane_destroy(Forward* forward) {
  return guarded([=] { delete forward; });
}
}
#pragma GCC visibility pop

}  // namespace crosslane
