// The quantized matmul's kernels with a user's functor in their epilogue.
//
// The user's nvcc compiles them, so the build installs this header, and all that it includes, under
// spotweld/detail/. That is why the quantized kernels are headers, and templates on their Output.
#pragma once

#include <type_traits>

#include "gemm/scaled_mm.hpp"
#include "gemm/skinny/scaled_skinny.cuh"
#include "gemm/sm80/scaled_sm80.cuh"
#include "gemm/sm90/scaled_sm90.cuh"
#include "gpu/runtime/probe.cuh"
#include "info/version.hpp"

namespace spotweld::gemm {

template <class Functor>
void scaled_mm_with(const Functor& functor, const QuantizedView& a, const QuantizedView& b,
                    const Epilogue& epilogue, const TensorView& out, Stream stream) {
  static_assert(std::is_trivially_copyable_v<Functor>, "the functor is copied to the GPU");
  require_library_version("scaled_mm_with", SPOTWELD_VERSION);
  const std::optional<ScaledParams> p = describe_scaled_mm_with(a, b, epilogue, out);
  if (!p) return;
  gpu::Queue queue(out.device, stream);
  // The user may have compiled for another architecture than the library was.
  cudaFuncAttributes probe{};
  gpu::check(cudaFuncGetAttributes(&probe, gpu::probe_kernel<Functor>));
  queue.limit_to(gpu::target_of(probe));
  launch_scaled(*p, PlainOutput<EitherHalf, Matrix, Functor>{p->epilogue, functor}, queue);
}

}  // namespace spotweld::gemm
