// The few functions of NVIDIA's driver that a batch calls. They are found at run time, so building
// takes no CUDA toolkit, and the wheel imports on a machine with no GPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace crosslane {

using Handle = uintptr_t;  // a context, a stream, an event, a graph or an address

// Calling one throws std::runtime_error if it fails.
template <class... Arguments>
class Function {
 public:
  Function(void* library, const char* name) : library_(library), name_(name) {
    call_ = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
    if (!call_) throw std::runtime_error(std::string("the driver has no ") + name);
  }

  // Returns false if a query's answer is "not yet".
  bool operator()(Arguments... arguments) const {
    const int status = call_(arguments...);
    if (status == 0 || status == kNotReady) return status == 0;
    const char* cause = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(dlsym(library_, "cuGetErrorString"))(status,
                                                                                      &cause);
    throw std::runtime_error(std::string(cause ? cause : "unknown error") + " in " + name_);
  }

  // For clean-ups, which can do nothing about a failure.
  void unchecked(Arguments... arguments) const { call_(arguments...); }

 private:
  static constexpr int kNotReady = 600;

  void* library_;
  const char* name_;
  int (*call_)(Arguments...);
};

struct Driver {
  static void* open(const std::string& path) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW)) return library;
    throw std::runtime_error(dlerror());
  }

  explicit Driver(const std::string& path) : library(open(path)) {}

  void* library;
  Function<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Function<Handle> destroy_event{library, "cuEventDestroy_v2"};
  Function<Handle, Handle> record{library, "cuEventRecord"};
  Function<Handle> has_happened{library, "cuEventQuery"};
  Function<Handle> await_event{library, "cuEventSynchronize"};
  Function<Handle> await_stream{library, "cuStreamSynchronize"};
  Function<float*, Handle, Handle> milliseconds{library, "cuEventElapsedTime"};
  Function<Handle, Handle, unsigned> follow{library, "cuStreamWaitEvent"};
  Function<Handle, Handle, size_t, Handle> copy_up{library, "cuMemcpyHtoDAsync_v2"};
  Function<Handle, Handle, size_t, Handle> copy_down{library, "cuMemcpyDtoHAsync_v2"};
  Function<Handle, Handle> launch{library, "cuGraphLaunch"};
};

}  // namespace crosslane
