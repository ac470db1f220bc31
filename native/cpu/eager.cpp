#include "eager.hpp"

namespace crosslane {

void bind_eager(nanobind::module_&) {}

}  // namespace crosslane
