#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "steps.hpp"

namespace crosslane {

void discard(std::byte* start, size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE), skipped = -reinterpret_cast<uintptr_t>(start) % page;
  if (size > skipped) madvise(start + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

Memory::~Memory() {
  for (auto [start, size] : mappings_) munmap(start, size);
}

std::byte* Memory::take_bytes(size_t size) {
  constexpr size_t kHugePage = 2 << 20, kSmallestMapping = 64 << 20;
  size = (size + kLine - 1) / kLine * kLine;
  if (size > left_) {
    const size_t usable = std::max(size, kSmallestMapping), mapped = usable + kHugePage;
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mappings_.push_back({start, mapped});
#if defined(MADV_HUGEPAGE)
    madvise(start, mapped, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
    next_ = static_cast<std::byte*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePage;
    left_ = usable;
  }
  left_ -= size;
  next_ += size;
  return next_ - size;
}

}  // namespace crosslane
