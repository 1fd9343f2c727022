#include "bindings/c/capi_call.hpp"
#include "spotweld/dsa_block.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

/// A member of 0 leaves C++'s default.
template <class Number>
void set_unless_zero(Number& member, Number value) {
  if (value != 0) member = value;
}

bool selects_tail(Call call, Name name, std::uint32_t flags) {
  if (flags & ~std::uint32_t{SPOTWELD_SELECTION_NO_TAIL}) {
    call.fail(name, "", "SPOTWELD_SELECTION_* bits", to_string(flags));
  }
  return !(flags & SPOTWELD_SELECTION_NO_TAIL);
}

dsa::Tokens tokens_of(Call call, const SpotweldTokens* tokens) {
  const SpotweldTokens& t = call.required("tokens", tokens);
  return {call.view("block_table", &t.block_table), call.view("positions", &t.positions),
          call.optional_view("seq_ids", t.seq_ids)};
}

dsa::IndexCache index_cache_of(Call call, const SpotweldIndexCache& cache) {
  return {call.view("keys", &cache.keys), call.view("pools", &cache.pools)};
}

dsa::KeyWeights key_weights_of(Call call, const SpotweldKeyWeights& w) {
  dsa::KeyWeights weights{call.view("norm_weight", &w.norm_weight),
                          call.view("norm_bias", &w.norm_bias), call.view("ape", &w.ape)};
  set_unless_zero(weights.eps, w.eps);
  return weights;
}

dsa::Selection selection_of(Call call, const SpotweldSelection* selection) {
  const SpotweldSelection s = or_defaults(selection);
  dsa::Selection result{.tail = selects_tail(call, "selection flags", s.flags)};
  set_unless_zero(result.top_k, s.top_k);
  set_unless_zero(result.pool_size, s.pool_size);
  return result;
}

dsa::Layer layer_of(Call call, const SpotweldDsaWeights* weights) {
  const SpotweldDsaWeights& w = call.required("weights", weights);
  dsa::LayerWeights result{
      .in_proj = call.view("in_proj", &w.in_proj),
      .q_norm = call.view("q_norm", &w.q_norm),
      .kv_norm = call.view("kv_norm", &w.kv_norm),
      .key = key_weights_of(call, w.key),
      .q_proj = call.view("q_proj", &w.q_proj),
      .key_up = call.view("key_up", &w.key_up),
      .value_up = call.view("value_up", &w.value_up),
      .out_proj = call.view("out_proj", &w.out_proj),
      .selects_tail = selects_tail(call, "selection_flags", w.selection_flags)};
  set_unless_zero(result.eps, w.eps);
  set_unless_zero(result.top_k, w.top_k);
  return dsa::Layer(result);
}

}  // namespace

SpotweldStatus spotweld_index_write(const SpotweldTensor* key, const SpotweldTensor* gate,
                                    const SpotweldKeyWeights* weights,
                                    const SpotweldIndexCache* cache, const SpotweldTokens* tokens,
                                    SpotweldStream stream) {
  return calling("index_write", [&](Call call) {
    dsa::index_write(call.view("key", key), call.view("gate", gate),
                     key_weights_of(call, call.required("weights", weights)),
                     index_cache_of(call, call.required("cache", cache)), tokens_of(call, tokens),
                     stream);
  });
}

SpotweldStatus spotweld_index_scores(const SpotweldTensor* q, const SpotweldTensor* weights,
                                     const SpotweldTensor* pools, int64_t pool_size,
                                     const SpotweldTokens* tokens, float scale,
                                     const SpotweldTensor* out, SpotweldStream stream) {
  return calling("index_scores", [&](Call call) {
    dsa::index_scores(call.view("q", q), call.view("weights", weights), call.view("pools", pools),
                      pool_size, tokens_of(call, tokens), scale, call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_select_tokens(const SpotweldTensor* scores, const SpotweldTensor* positions,
                                      const SpotweldSelection* selection, const SpotweldTensor* out,
                                      SpotweldStream stream) {
  return calling("select_tokens", [&](Call call) {
    dsa::select_tokens(call.view("scores", scores), call.view("positions", positions),
                       selection_of(call, selection), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_sparse_attention_scratch_bytes(const SpotweldTensor* q,
                                                       const SpotweldTensor* indices,
                                                       size_t* bytes) {
  return calling("sparse_attention", [&](Call call) {
    call.required("bytes", bytes) =
        dsa::sparse_attention_scratch_bytes(call.view("q", q), call.view("indices", indices));
  });
}

SpotweldStatus spotweld_sparse_attention(const SpotweldTensor* q, const SpotweldLatentCache* cache,
                                         const SpotweldTensor* indices,
                                         const SpotweldTokens* tokens, float scale,
                                         const SpotweldTensor* out, const SpotweldTensor* scratch,
                                         SpotweldStream stream) {
  return calling("sparse_attention", [&](Call call) {
    dsa::sparse_attention(call.view("q", q), call.latent_cache(cache),
                          call.view("indices", indices), tokens_of(call, tokens), scale,
                          call.view("out", out), call.view("scratch", scratch), stream);
  });
}

SpotweldStatus spotweld_head_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                                    const SpotweldTensor* out, SpotweldStream stream) {
  return calling("head_linear", [&](Call call) {
    dsa::head_linear(call.view("x", x), call.view("weight", weight), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_dsa_layer_scratch_bytes(const SpotweldDsaWeights* weights, int64_t tokens,
                                                int64_t positions, size_t* bytes) {
  return calling("dsa.Layer", [&](Call call) {
    call.required("bytes", bytes) = layer_of(call, weights).scratch_bytes(tokens, positions);
  });
}

SpotweldStatus spotweld_dsa_layer(const SpotweldDsaWeights* weights, const SpotweldTensor* x,
                                  const SpotweldDsaCache* cache, const SpotweldTokens* tokens,
                                  const SpotweldTensor* out, const SpotweldTensor* scratch,
                                  SpotweldStream stream) {
  return calling("dsa.Layer", [&](Call call) {
    const dsa::Layer layer = layer_of(call, weights);
    const SpotweldDsaCache& c = call.required("cache", cache);
    layer(call.view("x", x), {call.latent_cache(&c.latents), index_cache_of(call, c.index)},
          tokens_of(call, tokens), call.view("out", out), call.view("scratch", scratch), stream);
  });
}
