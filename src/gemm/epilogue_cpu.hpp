// What a CPU matmul ends with.
#pragma once

#include <cstdint>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/math.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Turns a stretch of one row of the product into the output, with one rounding. The bias, the
/// residual and the output each hold T or float32.
template <class T, class Layout>
__attribute__((noinline, flatten)) void finish_product(const EpilogueOn<Layout>& p,
                                                       std::int64_t row, Columns columns,
                                                       const Floats& product) {
  Floats y = product;
  if (p.bias) y = y + load<T>(p.bias, columns);
  if (p.activation != Activation::kNone) y = activate(p.activation, y);
  if (p.residual) y = y + load<T>(p.residual[row], columns);
  const Row out = p.out[row];
  if (out.dtype == DType::kFloat32) return store<Float32>(out, columns, y);
  store<T>(out, columns, y);
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
