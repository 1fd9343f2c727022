// scaled_mm with an elementwise function of your own in its kernel.
//
// Compile it with nvcc, as C++20 with --expt-relaxed-constexpr, and link the library that it was
// installed with. Hopper's kernel needs sm_90a; any other target from sm_80 on gets the portable
// one.
#pragma once

#include "spotweld/detail/gemm/scaled_functor.cuh"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// out[row, column] = functor(row, column, value), where `value` is what scaled_mm would round.
///
/// The functor is trivially copyable, with `__device__ float operator()(std::int64_t row,
/// std::int64_t column, float value) const`. It is called once for each element, in no set order.
/// `a` and `out` are matrices, and all tensors are on a GPU.
template <class Functor>
void scaled_mm_with(const Functor& functor, const QuantizedView& a, const QuantizedView& b,
                    const Epilogue& epilogue, const TensorView& out, Stream stream = nullptr) {
  gemm::scaled_mm_with(functor, a, b, epilogue, out, stream);
}

}  // namespace spotweld
