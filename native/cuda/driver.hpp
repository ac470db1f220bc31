// The few functions of NVIDIA's driver, or of AMD's HIP, that a batch calls. They are found at run
// time, so building takes no toolkit, and the wheel imports on a machine with no GPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace crosslane {

using Handle = uintptr_t;  // a context, a stream, an event, a graph or an address

struct Library {
  explicit Library(const std::string& path) : handle(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle) throw std::runtime_error(dlerror());
    is_hip = dlsym(handle, "hipSetDevice");
  }

  void* handle;
  bool is_hip;
};

// Calling one throws std::runtime_error if it fails.
template <class... Arguments>
class Function {
 public:
  // It has no name in a library where it is never called.
  Function(const Library& library, const char* in_cuda, const char* in_hip)
      : library_(library), name_(library.is_hip ? in_hip : in_cuda) {
    if (!name_) return;
    call_ = reinterpret_cast<int (*)(Arguments...)>(dlsym(library.handle, name_));
    if (!call_) throw std::runtime_error(std::string("the driver has no ") + name_);
  }

  // Returns false if a query's answer is "not yet".
  bool operator()(Arguments... arguments) const {
    const int status = call_(arguments...);
    if (status == 0 || status == kNotReady) return status == 0;
    const char* cause = nullptr;
    const char* explain = library_.is_hip ? "hipDrvGetErrorString" : "cuGetErrorString";
    reinterpret_cast<int (*)(int, const char**)>(dlsym(library_.handle, explain))(status, &cause);
    throw std::runtime_error(std::string(cause ? cause : "unknown error") + " in " + name_);
  }

  // For clean-ups, which can do nothing about a failure.
  void unchecked(Arguments... arguments) const { call_(arguments...); }

 private:
  static constexpr int kNotReady = 600;  // in both

  const Library library_;
  const char* name_;
  int (*call_)(Arguments...) = nullptr;
};

struct Driver {
  explicit Driver(const std::string& path) : library(path) {}

  // Make a GPU the thread's current one. On HIP, `context` is its number, because popping a context
  // there does not restore the device. Returns what `leave` takes.
  int enter(Handle context) const {
    int before = 0;
    if (library.is_hip) {
      get_device(&before);
      set_device(int(context));
    } else {
      push_context(context);
    }
    return before;
  }

  void leave(int before) const {
    Handle context;
    library.is_hip ? set_device.unchecked(before) : pop_context.unchecked(&context);
  }

  const Library library;
  Function<Handle> push_context{library, "cuCtxPushCurrent_v2", nullptr};
  Function<Handle*> pop_context{library, "cuCtxPopCurrent_v2", nullptr};
  Function<int*> get_device{library, nullptr, "hipGetDevice"};
  Function<int> set_device{library, nullptr, "hipSetDevice"};
  Function<Handle*, unsigned> create_event{library, "cuEventCreate", "hipEventCreateWithFlags"};
  Function<Handle> destroy_event{library, "cuEventDestroy_v2", "hipEventDestroy"};
  Function<Handle, Handle> record{library, "cuEventRecord", "hipEventRecord"};
  Function<Handle> has_happened{library, "cuEventQuery", "hipEventQuery"};
  Function<Handle> await_event{library, "cuEventSynchronize", "hipEventSynchronize"};
  Function<Handle> await_stream{library, "cuStreamSynchronize", "hipStreamSynchronize"};
  Function<Handle> is_idle{library, "cuStreamQuery", nullptr};
  Function<float*, Handle, Handle> milliseconds{library, "cuEventElapsedTime",
                                                "hipEventElapsedTime"};
  Function<Handle, Handle, unsigned> follow{library, "cuStreamWaitEvent", "hipStreamWaitEvent"};
  Function<Handle, Handle, size_t, Handle> copy_up{library, "cuMemcpyHtoDAsync_v2",
                                                   "hipMemcpyHtoDAsync"};
  Function<Handle, Handle, size_t, Handle> copy_down{library, "cuMemcpyDtoHAsync_v2",
                                                     "hipMemcpyDtoHAsync"};
  Function<Handle, Handle> launch{library, "cuGraphLaunch", "hipGraphLaunch"};
};

}  // namespace crosslane
