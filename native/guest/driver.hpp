// The functions of NVIDIA's driver that a guest calls, from inside the program's own launches.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "abi.hpp"

namespace crosslane::guest {

// A function of the driver or of CUPTI. Both return zero for success.
template <class... Arguments>
class Function {
 public:
  Function(void* library, const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
    if (!call_) throw std::runtime_error(std::string(name) + " is missing; update NVIDIA's driver");
  }

  int status(Arguments... arguments) const { return call_(arguments...); }

  void check(int status) const {
    if (status) throw std::runtime_error(name_ + (" failed with error " + std::to_string(status)));
  }

  void operator()(Arguments... arguments) const { check(call_(arguments...)); }

 private:
  const char* name_;
  int (*call_)(Arguments...);
};

struct Driver {
  void* library;
  Function<int*> current_device{library, "cuCtxGetDevice"};
  Function<unsigned char*, int> device_uuid{library, "cuDeviceGetUuid_v2"};
  Function<void*, size_t, unsigned> register_memory{library, "cuMemHostRegister_v2"};
  Function<Handle*, void*, unsigned> device_address{library, "cuMemHostGetDevicePointer_v2"};
  Function<Handle, int*> capture_status{library, "cuStreamIsCapturing"};
  Function<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Function<Handle, Handle, uint32_t, unsigned> wait{library, "cuStreamWaitValue32_v2"};
  Function<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Function<Handle, Handle> record{library, "cuEventRecord"};
  Function<float*, Handle, Handle> milliseconds{library, "cuEventElapsedTime"};

  // A stream that cannot be asked is left alone too. The program's launch will report why.
  bool may_add_to(Handle stream) const {
    int status;
    return capture_status.status(stream, &status) == 0 && status == kNotCapturing;
  }
};

// For its life, this thread's calls do not invalidate a graph capture in any thread.
class BesideCaptures {
 public:
  explicit BesideCaptures(const Driver& driver) : driver_(driver) {
    driver.exchange_capture_mode(&mode_);
  }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { driver_.exchange_capture_mode.status(&mode_); }

 private:
  const Driver& driver_;
  int mode_ = kRelaxedCapture;
};

}  // namespace crosslane::guest
