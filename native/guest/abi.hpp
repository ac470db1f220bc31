// The little of CUDA's and CUPTI's headers that a guest needs, so that building takes no toolkit.
// A struct stops at the last field that is read. A test compares all of this with the real headers.
#pragma once

#include <cstdint>

namespace crosslane::guest {

using Handle = uintptr_t;  // a context, a stream, an event, a graph or an address

constexpr Handle kLegacyStream = 1, kPerThreadStream = 2;
constexpr unsigned kWaitUntilEqual = 1, kPortableAndMapped = 1 | 2;
constexpr int kNotCapturing = 0, kRelaxedCapture = 2, kNotReady = 600;
constexpr int kDriverDomain = 1, kEnter = 0, kHasSubscriber = 39;

struct Call {  // CUpti_CallbackData
  int site;
  const char* name;
  const void* arguments;
  void* result;
  const char* symbol;
  Handle context;
  uint32_t context_id;
};

struct KernelArguments {  // of cuLaunchKernel and cuLaunchCooperativeKernel
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
};

struct ConfiguredArguments {  // of cuLaunchKernelEx
  const LaunchConfig* config;
};

struct GraphArguments {
  Handle graph;
  Handle stream;
};

}  // namespace crosslane::guest
