// The clock of Python's time.monotonic.
//
// A lane reads it before it asks for the GIL back, so that a busy interpreter does not look like a
// slow device.
#pragma once

#include <chrono>

namespace crosslane {

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace crosslane
