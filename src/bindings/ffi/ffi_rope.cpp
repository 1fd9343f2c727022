#include "bindings/ffi/ffi.hpp"
#include "rope/video_rope.hpp"

namespace spotweld::ffi {
namespace {

/// `kind` is the index in RopeScaling. `low` and `high` are the turns at the ramp's ends, and a
/// negative `attention_factor` asks for the default.
void precompute_rope_embeddings(Tensor cos, Tensor sin, double base, std::int64_t kind,
                                double factor, double context, double low, double high,
                                bool truncate, double attention_factor) {
  const Call call("precompute_rope_embeddings");
  RopeScaling scaling = LinearScaling{factor};
  if (kind == 1) scaling = Llama3Scaling{factor, context, low, high};
  if (kind == 2) {
    const auto given = attention_factor < 0 ? std::nullopt : std::optional(attention_factor);
    scaling = YarnScaling{factor, context, low, high, truncate, given};
  }
  spotweld::precompute_rope_embeddings(base, scaling, call.view("cos", cos), call.view("sin", sin),
                                       stream_of(cos));
}

Rotation rotation(const Call& call, Tensor cos, Tensor sin, OptionalTensor position_ids,
                  bool interleaved) {
  return {call.view("cos", cos), call.view("sin", sin),
          call.view("position_ids", position_ids, "int32 or int64"), interleaved};
}

QkNorm qk_norm(const Call& call, Tensor q_weight, Tensor k_weight, double eps, double offset) {
  return {call.view("q_weight", q_weight), call.view("k_weight", k_weight), static_cast<float>(eps),
          static_cast<float>(offset)};
}

void apply_rotary_pos_emb(Tensor q, Tensor k, Tensor cos, Tensor sin, OptionalTensor position_ids,
                          Tensor q_out, Tensor k_out, bool interleaved) {
  const Call call("apply_rotary_pos_emb");
  const QueriesAndKeys in{call.view("q", q), call.view("k", k)};
  spotweld::apply_rotary_pos_emb(in, rotation(call, cos, sin, position_ids, interleaved),
                                 {call.view("q_out", q_out), call.view("k_out", k_out)},
                                 stream_of(q));
}

void qk_norm_rope(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin,
                  OptionalTensor position_ids, Tensor q_out, Tensor k_out, bool interleaved,
                  double eps, double weight_offset) {
  const Call call("qk_norm_rope");
  const QueriesAndKeys in{call.view("q", q), call.view("k", k)};
  spotweld::qk_norm_rope(in, qk_norm(call, q_weight, k_weight, eps, weight_offset),
                         rotation(call, cos, sin, position_ids, interleaved),
                         {call.view("q_out", q_out), call.view("k_out", k_out)}, stream_of(q));
}

void fused_qk_rmsnorm_rope(Tensor q, Tensor k, Tensor v, OptionalTensor q_weight,
                           OptionalTensor k_weight, Tensor q_out, Tensor k_out, Tensor v_out,
                           std::int64_t frames, std::int64_t height, std::int64_t width,
                           std::int64_t frame_channels, std::int64_t height_channels,
                           std::int64_t width_channels, double eps, double base, bool interleaved,
                           double factor, double low, double high, double attention_factor,
                           bool to_e4m3, double qk_multiplier, double v_multiplier) {
  const Call call("fused_qk_rmsnorm_rope");
  const QueriesAndKeys in{call.view("qkv", q), call.view("qkv", k)};
  std::optional<QkNorm> norm;
  if (q_weight.has_value()) norm = qk_norm(call, q_weight.value(), k_weight.value(), eps, 0);
  const VideoRotation video{{frames, height, width},
                            {frame_channels, height_channels, width_channels},
                            base,
                            interleaved,
                            factor,
                            low,
                            high,
                            attention_factor};
  std::optional<E4m3Multipliers> multipliers;
  if (to_e4m3) multipliers = {static_cast<float>(qk_multiplier), static_cast<float>(v_multiplier)};
  video_qk_norm_rope(in, call.view("qkv", v), norm, video,
                     {call.view("q_out", q_out), call.view("k_out", k_out)},
                     call.view("v_out", v_out), multipliers, stream_of(q));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(precompute_rope_embeddings)
SPOTWELD_FFI_EXPORT(apply_rotary_pos_emb)
SPOTWELD_FFI_EXPORT(qk_norm_rope)
SPOTWELD_FFI_EXPORT(fused_qk_rmsnorm_rope)
