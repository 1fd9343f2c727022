// The parameters and back ends of RoPE and of the fused QK-norm + RoPE, and the rotation itself.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "kv_cache/write_params.hpp"
#include "rope/angles.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// One of q, k and v. A row is one head, and is indexed by (head, token in sequence, batch item).
struct HeadTensor {
  Rows in, out;
  Row weight;  ///< The RMSNorm weight. If absent, there is no norm.
  std::uint32_t heads = 0;
  float inverse_norm_width = 0;  ///< 1 / the number of elements under one norm.
  float multiplier = 1;          ///< Applied before the conversion to E4M3.
};

struct RopeParams {
  /// The tensors are q, k and v. v is only copied or quantized, and has no heads in most calls.
  static constexpr int kTensors = 3;
  static constexpr int kV = 2;

  HeadTensor tensors[kTensors];
  std::uint32_t tokens = 0;  ///< Summed over the batch.
  FastDivmod sequence;       ///< Divides by the sequence length.
  std::int64_t head_dim = 0;
  std::int64_t pairs = 0;     ///< The first 2 * pairs columns of a head are rotated.
  bool interleaved = false;   ///< Pair i is columns (2i, 2i + 1) instead of (i, i + pairs).
  bool across_heads = false;  ///< One norm spans all of a token's heads, instead of each head.
  bool to_e4m3 = false;       ///< The outputs are E4M3, and saturate.
  float eps = 0;
  float weight_offset = 0;
  AngleTables tables;
  VideoAngles video = {};  ///< Used if the tables are absent.
  FaultSink faults;

  SPOTWELD_INLINE TokenCoord token(std::uint32_t index) const {
    const auto [batch, seq_index] = sequence(index);
    return {batch, seq_index};
  }
  SPOTWELD_INLINE TokenAngles angles_of(TokenCoord token) const { return {tables, video, token}; }
};

/// (a, b) = (a * cos - b * sin, b * cos + a * sin), for the Floats of the CPU or the GPU.
template <class Values>
SPOTWELD_INLINE void rotate(Values& a, Values& b, const Values& cos, const Values& sin) {
  const Values rotated_a = fma(a, cos, -(b * sin));
  b = fma(b, cos, a * sin);
  a = rotated_a;
}

template <simd::Isa>
void rope_cpu(const RopeParams& p);

void rope_cuda(const RopeParams& p, const gpu::Queue& queue);

/// Runs `p`, which has no v, and `write`, whose keys are the rotated ones.
void rope_and_cache_cuda(const RopeParams& p, const KvWriteParams& write, const gpu::Queue& queue);

}  // namespace spotweld
