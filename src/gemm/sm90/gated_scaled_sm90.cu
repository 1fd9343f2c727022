// The gated Hopper matmul for FP8 operands, with a 16-bit or a quantized output.
#include "gemm/gated_scaled_kernels.hpp"
#include "gemm/sm90/gated_mainloop.cuh"
#include "gemm/sm90/scaled_sm90.cuh"

namespace spotweld::gemm {
namespace {

GemmShape output_shape(const ScaledParams& p) { return {p.shape.m, p.shape.n / 2, p.shape.k}; }

}  // namespace

std::optional<Tiling> plan_gated_scaled(const ScaledParams& p, const gpu::Queue& queue) {
  // Each half of a tile must lie within one block of the weight.
  const GemmShape shape = output_shape(p);
  if (!queue.has_wgmma() || !suits_sm90(p) || shape.n % kGroupColumns != 0) return std::nullopt;
  // The tile has no room for the general epilogue of a quantized output.
  if (p.quantization && !suits_tma_store_fp8(shape, p.epilogue)) return std::nullopt;
  return plan_gated_tiles(/*scaled=*/true, problem_of(p), Hardware::of(queue));
}

void gated_scaled_sm90(const ScaledParams& p, Activation activation, DType dtype,
                       const Tiling& tiling, const gpu::Queue& queue) {
  const GemmShape shape = output_shape(p);
  const ExpertLayout halves{2, static_cast<int>(shape.n)};
  const auto pipeline = PipelineParams::of(shape, p.a.codes, p.b.codes, tiling, {}, halves);
  const GatedMainloop<Fp8Mainloop, EitherHalf> mainloop{{ScaleLoader::of(p)}, activation, dtype};
  const auto launch = [&](const auto& output) {
    launch_sm90<kGatedScaledCandidates>(shape, pipeline, mainloop, output, tiling, queue);
  };
  if (p.quantization) return launch(Fp8GroupOutput{p.epilogue, p.quantization});
  launch(DefaultOutput{p.epilogue});
}

}  // namespace spotweld::gemm
