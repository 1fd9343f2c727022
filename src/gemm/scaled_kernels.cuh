// The choice among the CUDA kernels of the quantized matmuls:
//
// - scaled_skinny() takes up to 16 rows of E4M3, on any GPU.
// - scaled_sm90() takes more rows of E4M3, grouped or not, on Hopper's FP8 tensor cores.
// - scaled_sm80() takes everything else, MXFP8 and NVFP4 included.
//
// Each is defined in the .cuh file of its name, and instantiated for the library's own Outputs in
// the .cu files beside that.
#pragma once

#include <optional>
#include <type_traits>

#include "gemm/epilogue/quantized_output.cuh"
#include "gemm/epilogue/register_epilogue.cuh"
#include "gemm/scaled_params.hpp"
#include "gemm/schedule/tiling.hpp"
#include "gemm/sm90/operand_pipeline.cuh"

namespace spotweld::gemm {

/// A float32, float16 or bfloat16 output, with no functor.
using DefaultOutput = PlainOutput<EitherHalf>;

template <class Output>
void scaled_skinny(const ScaledParams& p, const Output& output, const gpu::Queue& queue);

template <class Output>
void scaled_sm90(const ScaledParams& p, const Output& output, const Tiling& tiling,
                 const gpu::Queue& queue);

template <class Output>
void scaled_sm80(const ScaledParams& p, const Output& output, const gpu::Queue& queue);

/// True for E4M3 with one scale for each row of a k-tile, which is what the fast kernels take.
inline bool has_fast_format(const ScaledMatrix& matrix) {
  return matrix.dtype() == DType::kFloat8E4M3 && matrix.block_columns.divisor() % kTileKBytes == 0;
}

inline bool has_fast_formats(const ScaledParams& p) {
  return has_fast_format(p.a) && has_fast_format(p.b);
}

/// True if the weight's scales change within a run of 128 output columns, as per-channel ones do.
/// The Hopper kernel applies those once, after the mainloop, so it needs them to span K.
SPOTWELD_INLINE bool has_column_scales(const ScaledMatrix& weight) {
  return weight.block_rows.divisor() % kGroupColumns != 0;
}

/// True if a quantized output has whole groups and TMA can write it, and RegisterEpilogue can read
/// the residual.
inline bool suits_tma_store_fp8(const GemmShape& shape, const EpilogueParams& epilogue) {
  return shape.n % kGroupColumns == 0 && gpu::suits_tma(epilogue.out, shape.m, shape.n) &&
         suits_register_epilogue(epilogue);
}

inline Problem problem_of(const ScaledParams& p) {
  return Problem::of(p.shape, p.epilogue, has_column_scales(p.b));
}

/// Describes the experts' weights as rows of one matrix, or returns nothing if TMA cannot read them
/// in that way.
inline std::optional<ExpertLayout> expert_layout(const ScaledParams& p) {
  if (p.groups.experts <= 1)
    return p.groups && p.groups.experts == 0 ? std::nullopt : std::optional(ExpertLayout());
  const std::int64_t row_bytes = p.b.codes.stride_bytes, expert_bytes = p.b.expert_code_bytes;
  if (row_bytes <= 0 || expert_bytes < 0 || expert_bytes % row_bytes != 0) return std::nullopt;
  if (expert_bytes / row_bytes > gpu::TensorMap::kMaxExtent) return std::nullopt;
  return ExpertLayout{p.groups.experts, static_cast<int>(expert_bytes / row_bytes)};
}

inline bool suits_sm90(const ScaledParams& p) {
  const std::optional<ExpertLayout> experts = expert_layout(p);
  return has_fast_formats(p) && experts &&
         (!has_column_scales(p.b) || p.b.block_columns.divisor() >= p.shape.k) &&
         gpu::suits_tma(p.a.codes, p.shape.m, p.shape.k) &&
         gpu::suits_tma(p.b.codes, experts->rows_spanned(p.shape.n), p.shape.k);
}

/// Picks a kernel and launches it. The accumulator's bits do not depend on the Output.
template <class Output>
void launch_scaled(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  if (!p.groups && p.shape.m <= kMaxSkinnyRows && has_fast_formats(p)) {
    return scaled_skinny(p, output, queue);
  }
  if (!queue.has_wgmma() || !suits_sm90(p)) return scaled_sm80(p, output, queue);
  const Problem problem = problem_of(p);
  const Hardware hardware = Hardware::of(queue);
  if constexpr (std::is_same_v<Output, DefaultOutput>) {
    scaled_sm90(p, output,
                p.groups ? plan_grouped_tiles(problem, p.groups.count, hardware)
                         : plan_tiles(kScaledCandidates, problem, hardware),
                queue);
  } else {
    const bool stages_groups = !Output::kPlain && !suits_tma_store_fp8(p.shape, p.epilogue);
    scaled_sm90(p, output, plan_wide_tiles(problem, stages_groups, hardware), queue);
  }
}

}  // namespace spotweld::gemm
