#include "kernels/common/cpu/isa.h"

#include <algorithm>
#include <cstdlib>
#include <string>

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

Isa AllowedIsa() {
  const char* setting = std::getenv("PADDLE_MOE_OPS_ISA");
  const std::string name = setting && *setting ? setting : "avx512";
  if (name == "portable") return Isa::kPortable;
  if (name == "avx2") return Isa::kAvx2;
  Require(name == "avx512", "PADDLE_MOE_OPS_ISA is '", name, "' but must be portable, avx2 or avx512");
  return Isa::kAvx512;
}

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

}  // namespace pmo
