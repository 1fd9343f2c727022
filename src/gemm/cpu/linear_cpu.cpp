// The CPU back end of `linear`. It multiplies bfloat16 on AMX or with `vdpbf16ps` if the processor
// has them, and everything else with FP32 multiply-adds.
#include <cstdint>
#include <type_traits>

#include "gemm/cpu/blocked_cpu.hpp"
#include "gemm/cpu/epilogue_cpu.hpp"
#include "gemm/cpu/plain_operand_cpu.hpp"
#include "gemm/cpu/skinny_amx_cpu.hpp"
#include "gemm/cpu/skinny_cpu.hpp"
#include "gemm/cpu/skinny_weights_cpu.hpp"
#include "gemm/gemm_params.hpp"

namespace spotweld {
namespace {

using namespace simd;

auto store_with(const EpilogueParamsFor<GridRows>& epilogue) {
  return [&](std::int64_t row, Columns columns, const Floats& product) {
    store_product(epilogue, row, columns, product);
  };
}

/// With a short K, a call of store_product() for each chunk would be a large share of the time.
template <class Tile>
void store_tile(const EpilogueParams& p, const Tile& tile) {
  const bool is_plain = !p.bias && p.activation == Activation::kNone && !p.residual;
  with_dtype(p.out.first.dtype, [&]<class T> {
    tile.for_each([&](std::int64_t row, Columns columns, const Floats& product) {
      store<T>(p.out[row], columns, is_plain ? product : apply_epilogue(p, row, columns, product));
    });
  });
}

template <class T, class Weight>
void multiply_few_rows(const SkinnyParams& p) {
  skinny_matmul(p.shape, PlainOperand<T, GridRows>{p.x}, Weight{p.weight}, store_with(p.epilogue));
}

template <class T, class Microkernel>
void multiply_many_rows(const LinearParams& p) {
  blocked_matmul<Microkernel>(p.shape, PlainOperand<T>{p.x}, PlainOperand<T>{p.weight}, kLanes,
                              [&](const auto& tile) { store_tile(p.epilogue, tile); });
}

}  // namespace

template <>
void linear_cpu<kThisIsa>(const SkinnyParams& p) {
  with_dtype(p.dtype(), [&]<class T> {
    if constexpr (kMayUseAmx && std::is_same_v<T, BFloat16>) {
      if (has_amx()) return amx_skinny_matmul(p.shape, p.x, p.weight, store_with(p.epilogue));
      if (has_fast_bfloat16_dot()) return multiply_few_rows<T, PackedWeight>(p);
    }
    multiply_few_rows<T, WidenedWeight<T>>(p);
  });
}

template <>
void linear_cpu<kThisIsa>(const LinearParams& p) {
  with_dtype(p.dtype(), [&]<class T> {
    if constexpr (kMayUseAmx && std::is_same_v<T, BFloat16>) {
      if (has_amx()) return multiply_many_rows<T, AmxMicrokernel>(p);
      if (has_fast_bfloat16_dot()) return multiply_many_rows<T, VectorMicrokernel<2>>(p);
    }
    multiply_many_rows<T, VectorMicrokernel<1>>(p);
  });
}

}  // namespace spotweld
