#include "bindings/c/capi_call.hpp"
#include "spotweld/rope.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

/// Leaves C++'s default in place of a 0.
template <class Member>
void set(Member& member, double value) {
  if (value != 0) member = value;
}

RopeScaling scaling_of(Call call, const SpotweldRopeScaling* scaling) {
  const SpotweldRopeScaling s = or_defaults(scaling);
  const int kind = call.choice("scaling", "kind", s.kind, int{SPOTWELD_ROPE_YARN});
  if (kind == SPOTWELD_ROPE_LLAMA3) {
    Llama3Scaling llama;
    set(llama.factor, s.factor);
    set(llama.original_context, s.original_context);
    set(llama.low_freq_factor, s.low_freq_factor);
    set(llama.high_freq_factor, s.high_freq_factor);
    return llama;
  }
  if (kind == SPOTWELD_ROPE_YARN) {
    YarnScaling yarn{.truncate = s.no_truncate == 0};
    set(yarn.factor, s.factor);
    set(yarn.original_context, s.original_context);
    set(yarn.beta_slow, s.beta_slow);
    set(yarn.beta_fast, s.beta_fast);
    set(yarn.attention_factor, s.attention_factor);
    return yarn;
  }
  LinearScaling linear;
  set(linear.factor, s.factor);
  return linear;
}

Rotation rotation_of(Call call, const SpotweldRotation* rotation) {
  const SpotweldRotation& r = call.required("rotation", rotation);
  return {call.view("cos", r.cos), call.view("sin", r.sin),
          call.optional_view("position_ids", r.position_ids), r.interleaved != 0};
}

}  // namespace

SpotweldStatus spotweld_precompute_rope_embeddings(double base, const SpotweldRopeScaling* scaling,
                                                   const SpotweldTensor* cos,
                                                   const SpotweldTensor* sin,
                                                   SpotweldStream stream) {
  return calling("precompute_rope_embeddings", [&](Call call) {
    precompute_rope_embeddings(base, scaling_of(call, scaling), call.view("cos", cos),
                               call.view("sin", sin), stream);
  });
}

SpotweldStatus spotweld_apply_rotary_pos_emb(const SpotweldTensor* q, const SpotweldTensor* k,
                                             const SpotweldRotation* rotation,
                                             const SpotweldTensor* q_out,
                                             const SpotweldTensor* k_out, SpotweldStream stream) {
  return calling("apply_rotary_pos_emb", [&](Call call) {
    apply_rotary_pos_emb({call.view("q", q), call.view("k", k)}, rotation_of(call, rotation),
                         {call.view("q_out", q_out), call.view("k_out", k_out)}, stream);
  });
}

SpotweldStatus spotweld_qk_norm_rope(const SpotweldTensor* q, const SpotweldTensor* k,
                                     const SpotweldTensor* q_weight, const SpotweldTensor* k_weight,
                                     float eps, float weight_offset,
                                     const SpotweldRotation* rotation, const SpotweldTensor* q_out,
                                     const SpotweldTensor* k_out, SpotweldStream stream) {
  return calling("qk_norm_rope", [&](Call call) {
    const QkNorm norm{call.view("q_weight", q_weight), call.view("k_weight", k_weight), eps,
                      weight_offset};
    qk_norm_rope({call.view("q", q), call.view("k", k)}, norm, rotation_of(call, rotation),
                 {call.view("q_out", q_out), call.view("k_out", k_out)}, stream);
  });
}

SpotweldStatus spotweld_qk_norm_rope_and_cache(
    const SpotweldTensor* q, const SpotweldTensor* k, const SpotweldTensor* v,
    const SpotweldTensor* q_weight, const SpotweldTensor* k_weight, float eps, float weight_offset,
    const SpotweldRotation* rotation, const SpotweldTensor* q_out, const SpotweldTensor* k_out,
    const SpotweldKvCache* cache, const SpotweldTensor* slots, SpotweldStream stream) {
  return calling("qk_norm_rope_and_cache", [&](Call call) {
    std::optional<QkNorm> norm;
    if (q_weight || k_weight) {
      norm = {call.view("q_weight", q_weight), call.view("k_weight", k_weight), eps, weight_offset};
    }
    qk_norm_rope_and_cache({call.view("q", q), call.view("k", k)}, call.view("v", v), norm,
                           rotation_of(call, rotation),
                           {call.view("q_out", q_out), call.view("k_out", k_out)},
                           call.kv_cache(cache), call.view("slots", slots), stream);
  });
}
