// Run-time choice among the builds of the CPU kernels.
//
// Each *_cpu.cpp is compiled once per instruction set, and defines its entry points as
// specializations for simd::kThisIsa. A entry point reaches the right one through dispatch().
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace spotweld::simd {

enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512 };

inline constexpr std::array<std::string_view, 3> kIsaNames = {"baseline", "avx2", "avx512"};

/// The best instruction set that the processor has and the limit allows.
Isa active_isa();

/// Replaces the limit that SPOTWELD_CPU_ISA gave, so that one test process can run every build.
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
