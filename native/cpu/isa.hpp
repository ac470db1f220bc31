// Which kernels this CPU and its operating system can run.
#pragma once

#include <vector>

#include "steps.hpp"

namespace crosslane {

// The fastest first. The last is the software model of AMX, which is for tests.
const std::vector<const Kernels*>& usable_kernels();

// The CPU has AMX, but the operating system does not let this process use it.
bool amx_withheld();

}  // namespace crosslane
