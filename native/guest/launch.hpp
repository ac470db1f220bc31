// The driver functions that launch work, and where each keeps its stream.
#pragma once

#include <string_view>

#include "abi.hpp"

namespace crosslane::guest {

struct Launch {
  Handle stream;  // never null, which means different streams to different functions
  Handle graph;   // null for a kernel
};

struct Launcher {
  enum Form : char { kNone, kKernel, kConfigured, kGraph };

  static Launcher named(std::string_view name) {
    const bool per_thread = name.ends_with("_ptsz");
    if (per_thread) name.remove_suffix(5);
    if (name == "cuLaunchKernel") return {kKernel, per_thread};
    if (name == "cuLaunchCooperativeKernel") return {kKernel, per_thread};
    if (name == "cuLaunchKernelEx") return {kConfigured, per_thread};
    if (name == "cuGraphLaunch") return {kGraph, per_thread};
    return {};
  }

  Launch read(const void* arguments) const {
    Launch launch{};
    if (form == kKernel) {
      launch.stream = static_cast<const KernelArguments*>(arguments)->stream;
    } else if (form == kGraph) {
      const auto* given = static_cast<const GraphArguments*>(arguments);
      launch = {given->stream, given->graph};
    } else if (const auto* config = static_cast<const ConfiguredArguments*>(arguments)->config) {
      launch.stream = config->stream;
    }
    if (!launch.stream) launch.stream = is_per_thread ? kPerThreadStream : kLegacyStream;
    return launch;
  }

  Form form = kNone;
  bool is_per_thread = false;
};

}  // namespace crosslane::guest
