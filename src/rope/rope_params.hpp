// What RoPE's entry point hands to its back ends.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "rope/angles.hpp"
#include "simd/isa.hpp"

namespace spotweld {

/// One of q, k and v. The grid's axes are the head, the token and the batch item.
struct HeadTensor {
  Rows in, out;
  Row weight;  ///< Without it, there is no norm.
  std::uint32_t heads = 0;
  float inverse_norm_width = 0;
  float multiplier = 1;  ///< Of the values that become E4M3.
};

struct RopeParams {
  /// The last is only copied, and has no heads in most calls.
  static constexpr int kTensors = 3;
  static constexpr int kCopied = 2;

  HeadTensor tensors[kTensors];
  std::uint32_t tokens = 0;  ///< Of all batch items.
  FastDivmod sequence;
  std::int64_t head_dim = 0;
  std::int64_t pairs = 0;
  bool interleaved = false;
  bool across_heads = false;  ///< A norm spans a token's heads.
  bool to_e4m3 = false;       ///< The outputs are saturating codes.
  float eps = 0;
  float weight_offset = 0;
  AngleTables tables;
  VideoAngles video = {};  ///< Used if the tables are absent.
  FaultSink faults;

  SPOTWELD_INLINE Token token(std::uint32_t number) const {
    const auto [batch, place] = sequence(number);
    return {batch, place};
  }
  SPOTWELD_INLINE TokenAngles angles_of(Token token) const { return {tables, video, token}; }
};

/// Turns the pairs (a, b), for the Floats of either back end.
template <class Values>
SPOTWELD_INLINE void rotate(Values& a, Values& b, const Values& cos, const Values& sin) {
  const Values turned_a = fma(a, cos, -(b * sin));
  b = fma(b, cos, a * sin);
  a = turned_a;
}

template <simd::Isa>
void rope_cpu(const RopeParams& p);

void rope_cuda(const RopeParams& p, const gpu::Queue& queue);

}  // namespace spotweld
