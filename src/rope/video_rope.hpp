// qk_norm_rope for the tokens of a video, with 3D angles that are computed instead of read from
// tables. It implements FlashInfer's fused_qk_rmsnorm_rope for the Python package, and is not part
// of the C++ API.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "spotweld/rope.hpp"

namespace spotweld {

struct VideoRotation {
  std::array<std::int64_t, 3> grid;      ///< Frames, rows and columns of tokens.
  std::array<std::int64_t, 3> channels;  ///< The columns of a head given to each of those axes.
  double base;
  bool interleaved;
  /// YaRN's parameters. On each axis, its ramp runs from pair `low` to pair `high`.
  double factor, low, high, attention_factor;
};

/// Requests E4M3 outputs. The FP32 results are multiplied by these factors before the conversion.
struct E4m3Multipliers {
  float qk, v;
};

/// Normalizes and rotates q and k, and copies `v` to `v_out`. The norm, if given, spans all of a
/// token's heads.
void video_qk_norm_rope(const QueriesAndKeys& in, const TensorView& v,
                        const std::optional<QkNorm>& norm, const VideoRotation& rotation,
                        const QueriesAndKeys& out, const TensorView& v_out,
                        const std::optional<E4m3Multipliers>& multipliers, Stream stream);

}  // namespace spotweld
