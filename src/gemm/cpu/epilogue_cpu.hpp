// What a CPU matmul ends with.
#pragma once

#include <cstdint>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/math.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// `values` plus some columns of a row of any activation dtype.
SPOTWELD_INLINE Floats plus_row(Floats values, const Row& row, Columns columns) {
  with_dtype(row.dtype, [&]<class T> { values = values + load_as<T>(row, columns); });
  return values;
}

/// The output's values, still in FP32, for a stretch of one row of the product.
template <class Layout>
__attribute__((noinline, flatten)) Floats apply_epilogue(const EpilogueOn<Layout>& p,
                                                         std::int64_t row, Columns columns,
                                                         const Floats& product) {
  Floats y = product;
  if (p.bias) y = plus_row(y, p.bias, columns);
  if (p.activation != Activation::kNone) y = activate(p.activation, y);
  return p.residual ? plus_row(y, p.residual[row], columns) : y;
}

/// Writes them to a plain output, with one rounding.
template <class Layout>
__attribute__((noinline, flatten)) void finish_product(const EpilogueOn<Layout>& p,
                                                       std::int64_t row, Columns columns,
                                                       const Floats& product) {
  const Floats y = apply_epilogue(p, row, columns, product);
  const Row out = p.out[row];
  with_dtype(out.dtype, [&]<class T> { store<T>(out, columns, y); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
