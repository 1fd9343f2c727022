#include "bindings/ffi/export.hpp"
#include "bindings/ffi/kv_cache.hpp"
#include "rope/video_rope.hpp"

namespace spotweld::ffi {

/// `kind` is the index in RopeScaling. `low` and `high` are the rotations at the ends of the ramp,
/// and a negative `attention_factor` asks for the default.
RopeScaling rope_scaling(Int<"kind"> kind, Double<"factor"> factor, Double<"context"> context,
                         Double<"low"> low, Double<"high"> high, Bool<"truncate"> truncate,
                         Double<"attention_factor"> attention_factor) {
  if (kind == 1) return Llama3Scaling{factor, context, low, high};
  if (kind != 2) return LinearScaling{factor};
  YarnScaling yarn{factor, context, low, high, truncate};
  if (!(attention_factor < 0)) yarn.attention_factor = attention_factor;
  return yarn;
}

void precompute_rope_embeddings(Out<"cos"> cos, Out<"sin"> sin, Double<"base"> base,
                                Composite<rope_scaling> scaling, CurrentStream stream) {
  spotweld::precompute_rope_embeddings(base, scaling, cos, sin, stream);
}
SPOTWELD_FFI_OPERATOR(precompute_rope_embeddings)

Rotation rotation(In<"cos"> cos, In<"sin"> sin, OptionalIn<"position_ids", kIndices> position_ids,
                  Bool<"interleaved"> interleaved) {
  return {cos, sin, position_ids, interleaved};
}

void apply_rotary_pos_emb(In<"q"> q, In<"k"> k, Composite<rotation> angles, Out<"q_out"> q_out,
                          Out<"k_out"> k_out, CurrentStream stream) {
  spotweld::apply_rotary_pos_emb({q, k}, angles, {q_out, k_out}, stream);
}
SPOTWELD_FFI_OPERATOR(apply_rotary_pos_emb)

void qk_norm_rope(In<"q"> q, In<"k"> k, In<"q_weight"> q_weight, In<"k_weight"> k_weight,
                  Composite<rotation> angles, Out<"q_out"> q_out, Out<"k_out"> k_out,
                  Float<"eps"> eps, Float<"weight_offset"> offset, CurrentStream stream) {
  spotweld::qk_norm_rope({q, k}, {q_weight, k_weight, eps, offset}, angles, {q_out, k_out}, stream);
}
SPOTWELD_FFI_OPERATOR(qk_norm_rope)

void qk_norm_rope_and_cache(In<"q"> q, In<"k"> k, In<"v"> v, OptionalIn<"q_weight"> q_weight,
                            OptionalIn<"k_weight"> k_weight, Composite<rotation> angles,
                            In<"slots", kIndices> slots, KvCacheOut cache, Out<"q_out"> q_out,
                            Out<"k_out"> k_out, Float<"eps"> eps, Float<"weight_offset"> offset,
                            CurrentStream stream) {
  if (q_weight.has_value() != k_weight.has_value()) {
    Check("qk_norm_rope_and_cache").fail("q_weight and k_weight", "given together", "only one");
  }
  std::optional<QkNorm> norm;
  if (q_weight) norm = {*q_weight, *k_weight, eps, offset};
  spotweld::qk_norm_rope_and_cache({q, k}, v, norm, angles, {q_out, k_out}, cache, slots, stream);
}
SPOTWELD_FFI_OPERATOR(qk_norm_rope_and_cache)

VideoRotation video_rotation(Int<"ppf"> frames, Int<"pph"> height, Int<"ppw"> width,
                             Int<"num_frame_channels"> frame_channels,
                             Int<"num_height_channels"> height_channels,
                             Int<"num_width_channels"> width_channels, Double<"base"> base,
                             Bool<"interleave"> interleaved, Double<"factor"> factor,
                             Double<"low"> low, Double<"high"> high,
                             Double<"attention_factor"> attention_factor) {
  return {{frames, height, width},
          {frame_channels, height_channels, width_channels},
          base,
          interleaved,
          factor,
          low,
          high,
          attention_factor};
}

void fused_qk_rmsnorm_rope(In<"qkv"> q, In<"qkv"> k, In<"qkv"> v, OptionalIn<"q_weight"> q_weight,
                           OptionalIn<"k_weight"> k_weight, Out<"q_out"> q_out, Out<"k_out"> k_out,
                           Out<"v_out"> v_out, Float<"eps"> eps, Composite<video_rotation> video,
                           Bool<"output_fp8"> to_e4m3, Float<"output_quant_scale"> qk_multiplier,
                           Float<"v_quant_scale"> v_multiplier, CurrentStream stream) {
  std::optional<QkNorm> norm;
  if (q_weight) norm = {*q_weight, k_weight.value(), eps, 0};
  std::optional<E4m3Multipliers> multipliers;
  if (to_e4m3) multipliers = {qk_multiplier, v_multiplier};
  video_qk_norm_rope({q, k}, v, norm, video, {q_out, k_out}, v_out, multipliers, stream);
}
SPOTWELD_FFI_OPERATOR(fused_qk_rmsnorm_rope)

}  // namespace spotweld::ffi
