#include "kernels/common/cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <string>

#include "kernels/common/base/dtype.h"
#include "kernels/common/base/errors.h"

namespace pmo {
namespace {

Isa SupportedIsa() {
#ifdef __x86_64__
  // One by one, because GCC 11 does not know the levels x86-64-v3 and v4.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2) return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#endif
  return Isa::kPortable;
}

std::string IsaSetting() {
  const char* setting = std::getenv("PADDLE_MOE_OPS_ISA");
  return setting && *setting ? setting : "amx";
}

Isa AllowedIsa() {
  const std::string name = IsaSetting();
  if (name == "portable") return Isa::kPortable;
  if (name == "avx2") return Isa::kAvx2;
  Require(name == "avx512" || name == "amx", "PADDLE_MOE_OPS_ISA is '", name,
          "' but must be portable, avx2, avx512 or amx");
  return Isa::kAvx512;
}

// The tiles enlarge each thread's saved state, so a process must ask for them.
bool ObtainTiles() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  constexpr unsigned kTilesOfBFloat16 = 1 << 24 | 1 << 22;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kTilesOfBFloat16) == kTilesOfBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool amx_is_assumed = false;

}  // namespace

Isa BestIsa() {
  static const Isa best = std::min(SupportedIsa(), AllowedIsa());
  return best;
}

bool HasBFloat16Dot() {
#ifdef __x86_64__
  return BestIsa() == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool HasByteDot() {
#ifdef __x86_64__
  return BestIsa() == Isa::kAvx512 && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

bool HasAmx() {
  static const bool granted = HasBFloat16Dot() && IsaSetting() == "amx" && ObtainTiles();
  return granted || amx_is_assumed;
}

// For tests, which emulate its instructions.
PMO_EXPORT void pmo_assume_amx() { amx_is_assumed = true; }

}  // namespace pmo
