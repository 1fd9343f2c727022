// The choice among the CUDA kernels of the quantized matmuls. Each is defined in the header of its
// name, and compiled for the library's outputs in the source file of its name.
#pragma once

#include <optional>
#include <type_traits>

#include "gemm/epilogue/quantized_output.cuh"
#include "gemm/scaled_params.hpp"
#include "gemm/schedule/tiling.hpp"
#include "gemm/sm90/pipeline.cuh"

namespace spotweld::gemm {

using UsualOutput = PlainOutput<EitherHalf>;

template <class Output>
void scaled_skinny(const ScaledParams& p, const Output& output, const gpu::Queue& queue);

template <class Output>
void scaled_sm90(const ScaledParams& p, const Output& output, const Tiling& tiling,
                 const gpu::Queue& queue);

template <class Output>
void scaled_sm80(const ScaledParams& p, const Output& output, const gpu::Queue& queue);

/// E4M3, in blocks that are whole steps wide.
inline bool has_usual_format(const ScaledMatrix& matrix) {
  return matrix.dtype() == DType::kFloat8E4M3 && matrix.block_columns.divisor() % kStepBytes == 0;
}

inline bool has_usual_formats(const ScaledParams& p) {
  return has_usual_format(p.a) && has_usual_format(p.b);
}

/// Its scales span K and differ within a tile, so they are applied to the finished sums.
SPOTWELD_INLINE bool scales_columns(const ScaledMatrix& weight) {
  return weight.block_rows.divisor() % kGroupColumns != 0;
}

/// The experts' weights as rows of one matrix, if TMA can read them so.
inline std::optional<Stack> experts_of(const ScaledParams& p) {
  if (p.groups.experts <= 1)
    return p.groups && p.groups.experts == 0 ? std::nullopt : std::optional(Stack());
  const std::int64_t row_bytes = p.b.codes.stride_bytes, expert_bytes = p.b.expert_code_bytes;
  if (row_bytes <= 0 || expert_bytes < 0 || expert_bytes % row_bytes != 0) return std::nullopt;
  if (expert_bytes / row_bytes > gpu::TensorMap::kMaxExtent) return std::nullopt;
  return Stack{p.groups.experts, static_cast<int>(expert_bytes / row_bytes)};
}

inline bool suits_hopper(const ScaledParams& p) {
  const std::optional<Stack> experts = experts_of(p);
  return has_usual_formats(p) && experts &&
         (!scales_columns(p.b) || p.b.block_columns.divisor() >= p.shape.k) &&
         gpu::suits_tma(p.a.codes, p.shape.m, p.shape.k) &&
         gpu::suits_tma(p.b.codes, experts->rows_spanned(p.shape.n), p.shape.k);
}

/// Each Output gets the same sums.
template <class Output>
void launch_scaled(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  if (!p.groups && p.shape.m <= kMaxSkinnyRows && has_usual_formats(p)) {
    return scaled_skinny(p, output, queue);
  }
  if (!queue.has_wgmma() || !suits_hopper(p)) return scaled_sm80(p, output, queue);
  const gpu::ClusterCapacity& capacity = queue.cluster_capacity();
  if constexpr (std::is_same_v<Output, UsualOutput>) {
    scaled_sm90(p, output,
                p.groups ? plan_grouped_tiles(p.shape, p.groups.count, capacity)
                         : plan_tiles(kScaledCandidates, p.shape, capacity),
                queue);
  } else {
    scaled_sm90(p, output, plan_wide_tiles(p.shape, capacity), queue);
  }
}

}  // namespace spotweld::gemm
