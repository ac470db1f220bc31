#include "isa.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace crosslane {

#define CROSSLANE_DECLARE(isa)  \
  namespace isa {               \
  extern const Kernels kernels; \
  }
CROSSLANE_DECLARE(portable)
CROSSLANE_DECLARE(amx_model)
CROSSLANE_DECLARE(avx2)
CROSSLANE_DECLARE(avx2_vnni)
CROSSLANE_DECLARE(avx512)
CROSSLANE_DECLARE(avx512_bf16)
CROSSLANE_DECLARE(amx)

namespace {

struct Support {
  std::vector<const Kernels*> kernels;
  bool amx_withheld = false;
};

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Linux saves the 8 KiB of tile state only for a process that has asked.
bool request_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void find_x86(Support& support) {
  const Leaf basic(1, 0), extended(7, 0), more(7, 1);
  if (!has(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
  unsigned saved, unused;  // the registers that the operating system saves
  asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  constexpr unsigned kYmm = 0x6, kZmm = 0xe0, kTiles = 0x60000;
  constexpr unsigned kAvxVnni = 1 << 4, kBf16 = 1 << 5, kAmx = 1 << 22 | 1 << 24 | 1 << 25;

  const bool avx2 = has(saved, kYmm) && has(extended.ebx, bit_AVX2);
  const bool avx512 = avx2 && has(saved, kZmm) && has(extended.ecx, bit_AVX512VNNI) &&
                      has(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  const bool bf16 = avx512 && has(more.eax, kBf16);
  if (bf16 && has(extended.edx, kAmx)) {
    support.amx_withheld = !(has(saved, kTiles) && request_tiles());
    if (!support.amx_withheld) support.kernels.push_back(&amx::kernels);
  }
  if (bf16) support.kernels.push_back(&avx512_bf16::kernels);
  if (avx512) support.kernels.push_back(&avx512::kernels);
  if (avx2 && has(more.eax, kAvxVnni)) support.kernels.push_back(&avx2_vnni::kernels);
  if (avx2) support.kernels.push_back(&avx2::kernels);
}

#endif

const Support& support() {
  static const Support found = [] {
    Support support;
#if defined(__x86_64__)
    find_x86(support);
#endif
    support.kernels.push_back(&portable::kernels);
    support.kernels.push_back(&amx_model::kernels);
    return support;
  }();
  return found;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() { return support().kernels; }
bool amx_withheld() { return support().amx_withheld; }

}  // namespace crosslane
