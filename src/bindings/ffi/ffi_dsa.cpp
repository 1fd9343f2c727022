#include <algorithm>
#include <limits>

#include "bindings/ffi/export.hpp"

namespace spotweld::ffi {

constexpr Text kCodes = "uint8 or float8_e4m3fn";

/// `Entries` is an In or an Out. The scale comes as a tensor or None, and as the number for None.
template <class Entries, Text kScaleName>
dsa::LatentCache latent_cache(Entries entries, OptionalIn<"scale", "float32"> tensor,
                              Float<kScaleName> scale) {
  if (tensor) return {entries, *tensor};
  return {entries, scale.value};
}

dsa::Tokens tokens(In<"block_table", kIndices> block_table, In<"positions", kIndices> positions,
                   OptionalIn<"seq_ids", kIndices> seq_ids) {
  return {block_table, positions, seq_ids};
}

void latent_write(In<"kv"> kv, Composite<latent_cache<Out<"cache", kCodes>, "scale">> cache,
                  In<"slots", kIndices> slots, OptionalIn<"weight"> weight, OptionalIn<"rope"> rope,
                  Float<"eps"> eps, CurrentStream stream) {
  dsa::latent_write({kv, rope}, weight, cache, slots, eps, stream);
}
SPOTWELD_FFI_OPERATOR(latent_write)

void latent_gather(In<"slots", kIndices> slots,
                   Composite<latent_cache<In<"cache", kCodes>, "scale">> cache, Out<"out"> out,
                   Int<"width"> width, CurrentStream stream) {
  dsa::latent_gather(cache, slots, width, out, stream);
}
SPOTWELD_FFI_OPERATOR(latent_gather)

void index_write(In<"key"> key, In<"gate"> gate, In<"norm_weight"> norm_weight,
                 In<"norm_bias"> norm_bias, In<"ape"> ape, Out<"keys"> keys, Out<"pools"> pools,
                 Composite<tokens> batch, Float<"eps"> eps, CurrentStream stream) {
  dsa::index_write(key, gate, {norm_weight, norm_bias, ape, eps}, {keys, pools}, batch, stream);
}
SPOTWELD_FFI_OPERATOR(index_write)

void index_scores(In<"q"> q, In<"weights"> weights, In<"pools"> pools, Composite<tokens> batch,
                  Out<"out", "float32"> out, Int<"pool_size"> pool_size, Float<"scale"> scale,
                  CurrentStream stream) {
  dsa::index_scores(q, weights, pools, pool_size, batch, scale, out, stream);
}
SPOTWELD_FFI_OPERATOR(index_scores)

void select_tokens(In<"scores", "float32"> scores, In<"positions", kIndices> positions,
                   Out<"out", "int32"> out, Int<"top_k"> top_k, Int<"pool_size"> pool_size,
                   Bool<"tail"> tail, CurrentStream stream) {
  dsa::select_tokens(scores, positions, {top_k, pool_size, tail}, out, stream);
}
SPOTWELD_FFI_OPERATOR(select_tokens)

void head_linear(In<"x"> x, In<"weight"> weight, Out<"out"> out, CurrentStream stream) {
  dsa::head_linear(x, weight, out, stream);
}
SPOTWELD_FFI_OPERATOR(head_linear)

std::int64_t sparse_attention(In<"q"> q,
                              Composite<latent_cache<In<"cache", kCodes>, "cache_scale">> cache,
                              In<"indices", kIndices> indices, Composite<tokens> batch,
                              Out<"out"> out, Float<"scale"> scale, CurrentStream stream,
                              ScratchOrQuery scratch) {
  const std::int64_t bytes = dsa::sparse_attention_scratch_bytes(q, indices);
  if (scratch) dsa::sparse_attention(q, cache, indices, batch, scale, out, *scratch, stream);
  return bytes;
}
SPOTWELD_FFI_OPERATOR(sparse_attention)

dsa::LayerCache layer_cache(Out<"latents", kCodes> latents, Out<"keys"> keys, Out<"pools"> pools,
                            Float<"cache_scale"> scale) {
  return {{latents, scale.value}, {keys, pools}};
}

dsa::LayerWeights layer_weights(In<"in_proj"> in_proj, In<"q_norm"> q_norm, In<"kv_norm"> kv_norm,
                                In<"norm_weight"> norm_weight, In<"norm_bias"> norm_bias,
                                In<"ape"> ape, In<"q_proj"> q_proj, In<"key_up"> key_up,
                                In<"value_up"> value_up, In<"out_proj"> out_proj, Float<"eps"> eps,
                                Float<"key_eps"> key_eps, Int<"top_k"> top_k, Bool<"tail"> tail) {
  return {in_proj, q_norm, kv_norm,  {norm_weight, norm_bias, ape, key_eps},
          q_proj,  key_up, value_up, out_proj,
          eps,     top_k,  tail};
}

std::int64_t dsa_layer(In<"x"> x, Composite<layer_cache> cache, Composite<tokens> batch,
                       Composite<layer_weights> weights, Out<"out"> out, CurrentStream stream,
                       ScratchOrQuery scratch) {
  const dsa::Layer layer(weights);
  // The size query must not throw for a wrong rank or too many positions. The call reports those.
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  const auto size = [&](const TensorView& of, int axis) {
    return axis < of.rank() ? std::min(of.shape[axis], kMost + 1) : 0;
  };
  const std::int64_t positions = size(batch.block_table, 1) * size(cache.latents.entries, 1);
  const std::int64_t bytes = layer.scratch_bytes(size(x, 0), positions > kMost ? 0 : positions);
  if (scratch) layer(x, cache, batch, out, *scratch, stream);
  return bytes;
}
SPOTWELD_FFI_OPERATOR_NAMED(dsa_layer, "dsa.Layer")

}  // namespace spotweld::ffi
