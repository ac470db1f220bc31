// Finding a CUPTI that works, and being its one subscriber.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "driver.hpp"

namespace crosslane::guest {

class Subscription {
 public:
  using Callback = void (*)(void*, int domain, uint32_t id, const Call*);

  // `paths` are more files to try, joined by colons. Throws std::runtime_error.
  Subscription(std::string_view paths, Callback callback) {
    std::string problem =
        "CUPTI (libcupti.so.13 or .12) was not found; install the nvidia-cuda-cupti wheel, or set "
        "CUDA_HOME";
    for (const auto& [path, flags] : candidates(paths)) {
      if (!(library_ = dlopen(path.c_str(), RTLD_LAZY | flags))) continue;
      const int status = Function<Handle*, Callback, void*>(library_, "cuptiSubscribe")
                             .status(&subscriber_, callback, nullptr);
      if (status == 0) return;
      if (status == kHasSubscriber) {
        throw std::runtime_error(
            "a profiler or a debugger holds CUPTI, which serves one at a time; run without it");
      }
      problem = path + " failed to start with error " + std::to_string(status) +
                "; install a CUPTI that matches the driver";
    }
    throw std::runtime_error(problem);
  }
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;

  ~Subscription() {
    if (void* unsubscribe = dlsym(library_, "cuptiUnsubscribe")) {
      reinterpret_cast<int (*)(Handle)>(unsubscribe)(subscriber_);
    }
  }

  // Ask for the callbacks, with ids below `ids`, of the driver functions that `choose` accepts.
  void enable(uint32_t ids, const std::function<bool(uint32_t, std::string_view)>& choose) const {
    const Function<int, uint32_t, const char**> name_of(library_, "cuptiGetCallbackName");
    const Function<uint32_t, Handle, int, uint32_t> enable(library_, "cuptiEnableCallback");
    for (uint32_t id = 1; id < ids; ++id) {
      const char* name = nullptr;
      if (name_of.status(kDriverDomain, id, &name) == 0 && name && choose(id, name)) {
        enable(1, subscriber_, kDriverDomain, id);
      }
    }
  }

 private:
  // One that the program has loaded comes first: two copies would not know of each other.
  static std::vector<std::pair<std::string, int>> candidates(std::string_view paths) {
    std::vector<std::pair<std::string, int>> found;
    for (int flags : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libcupti.so.13", "libcupti.so.12"}) found.emplace_back(name, flags);
    }
    for (size_t from = 0, to; from < paths.size(); from = to + 1) {
      to = std::min(paths.find(':', from), paths.size());
      if (to > from) found.emplace_back(paths.substr(from, to - from), 0);
    }
    return found;
  }

  void* library_ = nullptr;
  Handle subscriber_ = 0;
};

}  // namespace crosslane::guest
