// Chooses among the builds of the CPU kernels at run time.
//
// Each *_cpu.cpp is compiled three times, for baseline x86-64, AVX2 and AVX-512. Each build defines
// its kernels as template specializations for simd::kThisIsa, and an operator's entry point calls
// the right one through dispatch(). A helper that the builds share must be SPOTWELD_INLINE, or else
// lie in the SPOTWELD_ISA namespace.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace spotweld::simd {

enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512 };

inline constexpr std::array<std::string_view, 3> kIsaNames = {"baseline", "avx2", "avx512"};

/// The best instruction set that the processor has and the limit allows.
Isa active_isa();

/// True if the processor has AMX, and Linux lets this process use it. The first call asks for that.
bool has_amx();

/// Overrides the limit from SPOTWELD_CPU_ISA, so that one test process can run every build.
void limit_isa(Isa limit);

/// Calls `run.operator()<active_isa()>()`.
template <class Run>
void dispatch(Run run) {
  switch (active_isa()) {
#ifdef __x86_64__
    case Isa::kAvx512: return run.template operator()<Isa::kAvx512>();
    case Isa::kAvx2: return run.template operator()<Isa::kAvx2>();
#endif
    default: return run.template operator()<Isa::kBaseline>();
  }
}

}  // namespace spotweld::simd
