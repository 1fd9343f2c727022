#include <algorithm>
#include <limits>

#include "bindings/ffi/ffi_dsa.hpp"

namespace spotweld::ffi {
namespace {

constexpr std::string_view kIndices = "int32 or int64";

dsa::Tokens tokens_of(const Call& call, Tensor block_table, Tensor positions,
                      OptionalTensor seq_ids) {
  return {call.view("block_table", block_table, kIndices),
          call.view("positions", positions, kIndices), call.view("seq_ids", seq_ids, kIndices)};
}

dsa::KeyWeights key_weights_of(const Call& call, Tensor norm_weight, Tensor norm_bias, Tensor ape,
                               double eps) {
  return {call.view("norm_weight", norm_weight), call.view("norm_bias", norm_bias),
          call.view("ape", ape), static_cast<float>(eps)};
}

/// Python learns the size of a call's scratch by making the call without one, which does nothing.
template <class Run>
std::int64_t with_scratch(const Call& call, OptionalTensor scratch, std::int64_t bytes, Run run) {
  if (const auto view = call.view("scratch", scratch, "uint8")) run(*view);
  return bytes;
}

void index_write(Tensor key, Tensor gate, Tensor norm_weight, Tensor norm_bias, Tensor ape,
                 Tensor keys, Tensor pools, Tensor block_table, Tensor positions,
                 OptionalTensor seq_ids, double eps) {
  const Call call("index_write");
  dsa::index_write(call.view("key", key), call.view("gate", gate),
                   key_weights_of(call, norm_weight, norm_bias, ape, eps),
                   {call.view("keys", keys), call.view("pools", pools)},
                   tokens_of(call, block_table, positions, seq_ids), stream_of(key));
}

void index_scores(Tensor q, Tensor weights, Tensor pools, Tensor block_table, Tensor positions,
                  OptionalTensor seq_ids, Tensor out, std::int64_t pool_size, double scale) {
  const Call call("index_scores");
  dsa::index_scores(call.view("q", q), call.view("weights", weights), call.view("pools", pools),
                    pool_size, tokens_of(call, block_table, positions, seq_ids),
                    static_cast<float>(scale), call.view("out", out, "float32"), stream_of(q));
}

void select_tokens(Tensor scores, Tensor positions, Tensor out, std::int64_t top_k,
                   std::int64_t pool_size, bool tail) {
  const Call call("select_tokens");
  dsa::select_tokens(call.view("scores", scores, "float32"),
                     call.view("positions", positions, kIndices), {top_k, pool_size, tail},
                     call.view("out", out, "int32"), stream_of(scores));
}

void head_linear(Tensor x, Tensor weight, Tensor out) {
  const Call call("head_linear");
  dsa::head_linear(call.view("x", x), call.view("weight", weight), call.view("out", out),
                   stream_of(x));
}

std::int64_t sparse_attention(Tensor q, Tensor cache, Tensor indices, Tensor block_table,
                              Tensor positions, OptionalTensor seq_ids, OptionalTensor scale_tensor,
                              Tensor out, double scale, double cache_scale,
                              OptionalTensor scratch) {
  const Call call("sparse_attention");
  const TensorView queries = call.view("q", q), lists = call.view("indices", indices, kIndices);
  const std::int64_t bytes = dsa::sparse_attention_scratch_bytes(queries, lists);
  return with_scratch(call, scratch, bytes, [&](const TensorView& memory) {
    dsa::sparse_attention(queries, cache_of(call, cache, scale_tensor, cache_scale), lists,
                          tokens_of(call, block_table, positions, seq_ids),
                          static_cast<float>(scale), call.view("out", out), memory, stream_of(q));
  });
}

std::int64_t dsa_layer(Tensor x, Tensor latents, Tensor keys, Tensor pools, Tensor block_table,
                       Tensor positions, Tensor in_proj, Tensor q_norm, Tensor kv_norm,
                       Tensor norm_weight, Tensor norm_bias, Tensor ape, Tensor q_proj,
                       Tensor key_up, Tensor value_up, Tensor out_proj, OptionalTensor seq_ids,
                       Tensor out, double eps, double key_eps, std::int64_t top_k, bool tail,
                       double cache_scale, OptionalTensor scratch) {
  const Call call("dsa.Layer");
  const dsa::Layer layer(
      {call.view("in_proj", in_proj), call.view("q_norm", q_norm), call.view("kv_norm", kv_norm),
       key_weights_of(call, norm_weight, norm_bias, ape, key_eps), call.view("q_proj", q_proj),
       call.view("key_up", key_up), call.view("value_up", value_up),
       call.view("out_proj", out_proj), static_cast<float>(eps), top_k, tail});
  const TensorView input = call.view("x", x);
  const dsa::LayerCache cache{cache_of(call, latents, {}, cache_scale),
                              {call.view("keys", keys), call.view("pools", pools)}};
  const dsa::Tokens tokens = tokens_of(call, block_table, positions, seq_ids);
  // The call itself refuses a tensor of another rank, and a table with too many positions.
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  const auto size = [&](const TensorView& of, int axis) {
    return axis < of.rank() ? std::min(of.shape[axis], kMost + 1) : 0;
  };
  const std::int64_t room = size(tokens.block_table, 1) * size(cache.latents.entries, 1);
  const std::int64_t bytes = layer.scratch_bytes(size(input, 0), room > kMost ? 0 : room);
  return with_scratch(call, scratch, bytes, [&](const TensorView& memory) {
    layer(input, cache, tokens, call.view("out", out), memory, stream_of(x));
  });
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(index_write)
SPOTWELD_FFI_EXPORT(index_scores)
SPOTWELD_FFI_EXPORT(select_tokens)
SPOTWELD_FFI_EXPORT(head_linear)
SPOTWELD_FFI_EXPORT(sparse_attention)
SPOTWELD_FFI_EXPORT(dsa_layer)
