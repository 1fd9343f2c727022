// The CPU back end of `linear`. It multiplies in FP32 and does not use AMX, so on a processor with
// AMX, PyTorch's bfloat16 matmul can be faster.
#include <cstdint>

#include "gemm/cpu/blocked_cpu.hpp"
#include "gemm/cpu/epilogue_cpu.hpp"
#include "gemm/cpu/skinny_cpu.hpp"
#include "gemm/gemm_params.hpp"

namespace spotweld {
namespace {

using namespace simd;

template <class Layout>
auto store_with(const EpilogueParamsFor<Layout>& epilogue) {
  return [&epilogue](std::int64_t row, Columns columns, const Floats& product) {
    store_product(epilogue, row, columns, product);
  };
}

}  // namespace

template <>
void linear_cpu<kThisIsa>(const SkinnyParams& p) {
  with_dtype(p.dtype(),
             [&]<class T> { skinny_matmul<T>(p.shape, p.x, p.weight, store_with(p.epilogue)); });
}

template <>
void linear_cpu<kThisIsa>(const LinearParams& p) {
  with_dtype(p.dtype(), [&]<class T> {
    blocked_matmul(p.shape, PlainOperand<T>{p.x}, PlainOperand<T>{p.weight},
                   store_with(p.epilogue));
  });
}

}  // namespace spotweld
