// The parameters and back ends of the norms. RMSNorm, LayerNorm, their residual and modulated
// variants, and gated_residual are all one operation with some operands absent.
#pragma once

#include <cstdint>

#include "core/rows.hpp"
#include "gpu/rows/team.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/encoded_rows.hpp"
#include "simd/isa.hpp"

namespace spotweld {

enum class Statistic : std::uint8_t { kMeanAndVariance, kRootMeanSquare };

/// spotweld/norm.hpp defines each operand. Every operand except x may be absent.
struct NormParams {
  /// The identity of addition is -0. Adding +0 would change a weight of -0, so the compiler could
  /// not remove that addition.
  static constexpr float kNoOffset = -0.0F;

  RowGrid grid = {};
  float width = 0;
  float inverse_width = 0;
  float eps = 0;
  float weight_offset = kNoOffset;
  Statistic statistic = Statistic::kMeanAndVariance;
  const float* input_scale = nullptr;
  Rows x, residual, gate, scale, shift;
  Row gate_bias, weight, bias, scale_bias, shift_bias;
  Rows residual_out;
  EncodedRows out;  ///< If absent, the kernel stops after the residual sum.

  /// Calls `run(rows)` for each input that may differ from row to row.
  template <class Run>
  SPOTWELD_INLINE void for_each_matrix(Run run) const {
    run(x), run(residual), run(gate), run(scale), run(shift);
  }

  /// Calls `run(row)` for each input that all rows share.
  template <class Run>
  SPOTWELD_INLINE void for_each_vector(Run run) const {
    run(gate_bias), run(weight), run(bias), run(scale_bias), run(shift_bias);
  }

  SPOTWELD_INLINE float load_input_scale() const { return input_scale ? *input_scale : 1.0F; }
};

template <simd::Isa>
void norm_cpu(const NormParams& p);

/// Chooses the team that all GPU kernels use, with up to `max_ctas` CTAs in its cluster. The team
/// fixes the order of the FP32 sums, so it must not depend on the batch size or the strides.
gpu::RowTeam norm_team(std::int64_t width, DType dtype, int max_ctas);

// The GPU kernels, in order of preference. Each try_ function launches its kernel and returns true
// if the kernel can take the call. Given the same team, they all give the same bits.

/// For the RMSNorms of language models: aligned 16-bit matrices with a CTA for each row.
bool try_matrix_rmsnorm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

/// For aligned rows that fit in a team's registers.
bool fits_register_norm(const NormParams& p, const gpu::RowTeam& team);
void register_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

/// For many contiguous rows at any alignment that share their weights and modulation.
/// It leaves plain norms with a plain output to the next kernel, which is as fast on them.
bool try_persistent_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

/// For contiguous rows at any alignment.
bool try_staged_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

/// For all other rows.
void looped_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

}  // namespace spotweld
