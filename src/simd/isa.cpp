// Detects the processor's instruction set, and applies the limit in SPOTWELD_CPU_ISA.
#include "simd/isa.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/environment.hpp"

namespace spotweld::simd {
namespace {

Isa best_supported() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

std::atomic<Isa>& isa_limit() {
  static std::atomic<Isa> limit = static_cast<Isa>(
      environment_choice("SPOTWELD_CPU_ISA", kIsaNames).value_or(kIsaNames.size() - 1));
  return limit;
}

}  // namespace

Isa active_isa() { return std::min(best_supported(), isa_limit().load()); }

bool has_amx() {
#ifdef __x86_64__
  // Linux refuses if the processor has no tiles. All that have them also multiply bfloat16.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool kIsGranted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return kIsGranted;
#else
  return false;
#endif
}

void limit_isa(Isa limit) { isa_limit() = limit; }

}  // namespace spotweld::simd
