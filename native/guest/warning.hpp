// A warning on standard error, which is said at most once.
#pragma once

#include <atomic>
#include <cstdio>

namespace crosslane::guest {

class Warning {
 public:
  explicit constexpr Warning(const char* effect) : effect_(effect) {}

  void say(const char* cause) {
    if (!is_said_.exchange(true)) dprintf(2, "crosslane: warning: %s: %s\n", effect_, cause);
  }

  bool is_said() const { return is_said_; }

 private:
  const char* effect_;
  std::atomic<bool> is_said_ = false;
};

}  // namespace crosslane::guest
