#include <cstdint>

#include "gemm/blocked_cpu.hpp"
#include "gemm/epilogue_cpu.hpp"
#include "gemm/gemm_params.hpp"
#include "gemm/skinny_cpu.hpp"

namespace spotweld {

template <>
void linear_cpu<simd::kThisIsa>(const LinearParams& p) {
  using namespace simd;
  with_dtype(p.x.first.dtype, [&]<class T> {
    const auto finish = [&](std::int64_t row, Columns columns, const Floats& product) {
      finish_product<T>(p.epilogue, row, columns, product);
    };
    if (p.skinny) return skinny_matmul<T>(p.shape, p.x, p.weight, finish);
    blocked_matmul(p.shape, PlainOperand<T>{p.x}, PlainOperand<T>{p.weight}, finish);
  });
}

}  // namespace spotweld
