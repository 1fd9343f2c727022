// qk_norm_rope for a video's tokens, with angles computed and not read. It serves FlashInfer's
// fused_qk_rmsnorm_rope in the Python package, and is not part of the C++ API.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "spotweld/rope.hpp"

namespace spotweld {

struct VideoRotation {
  std::array<std::int64_t, 3> grid;      ///< Frames, rows and columns of tokens.
  std::array<std::int64_t, 3> channels;  ///< Of a head, for each of those axes.
  double base;
  bool interleaved;
  /// YaRN, with its ramp from pair `low` to pair `high` of each axis.
  double factor, low, high, attention_factor;
};

/// The outputs are E4M3, and hold the FP32 results times these.
struct E4m3Multipliers {
  float qk, v;
};

/// Also copies `v` to `v_out`. A norm spans all of a token's heads.
void video_qk_norm_rope(const QueriesAndKeys& in, const TensorView& v,
                        const std::optional<QkNorm>& norm, const VideoRotation& rotation,
                        const QueriesAndKeys& out, const TensorView& v_out,
                        const std::optional<E4m3Multipliers>& multipliers, Stream stream);

}  // namespace spotweld
