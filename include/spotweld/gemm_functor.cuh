// scaled_mm with your own elementwise function in its epilogue.
//
// This header compiles the library's kernels into your program. Compile it with nvcc, as C++20 with
// --expt-relaxed-constexpr. Hopper's kernel needs sm_90a, and any other target from sm_80 on gets
// the portable kernel.
//
// Link the library that this header was installed with, and recompile when you upgrade it. With any
// other release, scaled_mm_with() throws std::runtime_error. The headers under spotweld/detail/ are
// not part of the API.
#pragma once

#include "spotweld/detail/gemm/scaled_functor.cuh"
#include "spotweld/gemm.hpp"

namespace spotweld {

/// Computes out[row, column] = functor(row, column, value), where `value` is the FP32 result of
/// scaled_mm() after its epilogue and before its rounding.
///
/// The functor must be trivially copyable. It is called once for each element, in any order, as:
///
///   __device__ float operator()(std::int64_t row, std::int64_t column, float value) const;
///
/// `a` and `out` must be matrices, and all tensors must be on a GPU.
template <class Functor>
void scaled_mm_with(const Functor& functor, const QuantizedView& a, const QuantizedView& b,
                    const Epilogue& epilogue, const TensorView& out, Stream stream = nullptr) {
  gemm::scaled_mm_with(functor, a, b, epilogue, out, stream);
}

}  // namespace spotweld
