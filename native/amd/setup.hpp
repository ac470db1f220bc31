// What preemption/amd/guest.py has read from the topology: the driver's file, then each GPU.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

namespace crosslane::amd {

struct Setup {
  struct Gpu {
    uint32_t id;
    uint32_t units, slots;  // the most that a guest may take, or zeros if it yields at the gate
    std::string gate;
  };

  explicit Setup(const std::string& text) {
    std::istringstream words(text);
    words >> device;
    for (Gpu gpu; words >> gpu.id >> gpu.units >> gpu.slots >> gpu.gate;) gpus.push_back(gpu);
  }

  std::string device;
  std::vector<Gpu> gpus;
};

}  // namespace crosslane::amd
