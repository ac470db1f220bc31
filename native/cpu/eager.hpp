#pragma once

#include <nanobind/nanobind.h>

namespace crosslane {

void bind_eager(nanobind::module_& module);

}  // namespace crosslane
