// The part of KFD's interface that a guest uses. Many systems' headers are too old to have it, so
// it is declared here, and tests/amd/abi_check.cpp compares it with the kernel's.
#pragma once

#include <cstdint>

namespace crosslane::amd {

constexpr uint32_t kGetVersion = 0x80084B01, kSetCuMask = 0x40104B1A, kDebugTrap = 0xC0204B26;

enum class Op : uint32_t {
  kEnable = 0,
  kDisable = 1,
  kSendRuntimeEvent = 2,
  kSuspend = 6,
  kResume = 7,
  kQueryEvent = 11,
  kQueueSnapshot = 13,
};

constexpr uint64_t kQueueIsNew = 1ull << 30, kRuntimeChanged = 1ull << 47;  // exceptions
constexpr uint32_t kIdError = 1u << 30, kIdInvalid = 1u << 31;              // set in a queue's id
constexpr uint32_t kCompute = 0, kComputeAql = 2;                           // types of queue

struct Version {
  uint32_t major, minor;
};

struct CuMask {
  uint32_t queue_id, bits;
  const uint32_t* mask;
};

struct RuntimeInfo {
  uint64_t r_debug;
  uint32_t state, ttmp_setup;
};

struct QueueEntry {
  uint64_t exceptions, ring, write_pointer, read_pointer, save_area;
  uint32_t id, gpu_id, ring_size, type, save_area_size, reserved;
};

struct DebugTrap {
  uint32_t pid;
  Op op;
  union {
    struct {
      uint64_t exceptions;
      RuntimeInfo* info;
      uint32_t info_size, event_file;
    } enable;
    struct {
      uint64_t exceptions;
      uint32_t gpu_id, queue_id;
    } event;
    struct {
      uint64_t to_clear;
      uint32_t* ids;
      uint32_t count, grace_period;
    } suspend;
    struct {
      uint32_t* ids;
      uint32_t count, pad;
    } resume;
    struct {
      uint64_t to_clear;
      QueueEntry* entries;
      uint32_t count, entry_size;
    } snapshot;
  };
};

}  // namespace crosslane::amd
