// The epilogue of the CPU matmuls: out = activation(product + bias) + residual, in FP32.
#pragma once

#include <cstdint>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "simd/access.hpp"
#include "simd/math.hpp"

namespace spotweld::simd {
inline namespace SPOTWELD_ISA {

/// Adds to `values` some columns of a float32, float16 or bfloat16 row.
SPOTWELD_INLINE Floats plus_row(Floats values, const Row& row, Columns columns) {
  with_dtype(row.dtype, [&]<class T> { values = values + load_as<T>(row, columns); });
  return values;
}

/// Applies the epilogue to one chunk of a row of the product, without rounding.
template <class Layout>
__attribute__((noinline, flatten)) Floats apply_epilogue(const EpilogueParamsFor<Layout>& p,
                                                         std::int64_t row, Columns columns,
                                                         const Floats& product) {
  Floats y = product;
  if (p.bias) y = plus_row(y, p.bias, columns);
  if (p.activation != Activation::kNone) y = activate(p.activation, y);
  return p.residual ? plus_row(y, p.residual[row], columns) : y;
}

/// Applies the epilogue, rounds once, and stores to a plain output.
template <class Layout>
__attribute__((noinline, flatten)) void store_product(const EpilogueParamsFor<Layout>& p,
                                                      std::int64_t row, Columns columns,
                                                      const Floats& product) {
  const Floats y = apply_epilogue(p, row, columns, product);
  const Row out = p.out[row];
  with_dtype(out.dtype, [&]<class T> { store<T>(out, columns, y); });
}

}  // namespace SPOTWELD_ISA
}  // namespace spotweld::simd
