// What the norms' front door hands to their back ends.
#pragma once

#include <initializer_list>

#include "core/rows.hpp"
#include "gpu/queue.hpp"
#include "gpu/team.hpp"
#include "quant/encoded.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// spotweld/norm.hpp gives the meaning of each operand. All but x may be absent.
struct NormParams {
  RowGrid grid = {};
  float width = 0;
  float inverse_width = 0;
  float eps = 0;
  const float* input_scale = nullptr;
  Rows x, residual, gate, scale, shift;
  Row gate_bias, weight, bias, scale_bias, shift_bias;
  Rows residual_out;
  EncodedRows out;  ///< Without it, a kernel stops after the residual sum.

  /// Calls `run(rows)` for each input that may differ from row to row.
  template <class Run>
  SPOTWELD_INLINE void for_each_matrix(Run run) const {
    for (const Rows* rows : {&x, &residual, &gate, &scale, &shift}) run(*rows);
  }

  /// Calls `run(row)` for each input that all rows share.
  template <class Run>
  SPOTWELD_INLINE void for_each_vector(Run run) const {
    for (const Row* row : {&gate_bias, &weight, &bias, &scale_bias, &shift_bias}) run(*row);
  }

  SPOTWELD_INLINE float load_input_scale() const { return input_scale ? *input_scale : 1.0F; }
};

template <simd::Isa>
void norm_cpu(const NormParams& p);

/// The fast GPU kernel, for aligned rows that fit in a team's registers.
bool fits_resident_norm(const NormParams& p, const gpu::RowTeam& team);
void resident_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

/// The GPU kernel for all other rows. Given the same team, it gives the same bits.
void looped_norm(const NormParams& p, const gpu::RowTeam& team, const gpu::Queue& queue);

}  // namespace spotweld
