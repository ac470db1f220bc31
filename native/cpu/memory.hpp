// Zeroed memory on huge pages, handed out in order and freed all at once.
//
// A forward pass streams through every weight, so on 4 KiB pages it would miss the TLB every four
// tiles. Pages that are never touched cost nothing.
#pragma once

#include <cstddef>
#include <vector>

namespace crosslane {

// Give back the whole pages in a range. They read as zeros afterwards.
void discard(std::byte* start, size_t size);

class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Aligned to a cache line. Throws std::bad_alloc.
  template <class T = std::byte>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  struct Mapping {
    void* start;
    size_t size;
  };

  std::byte* take_bytes(size_t size);

  std::vector<Mapping> mappings_;
  std::byte* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace crosslane
