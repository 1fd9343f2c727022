// A DSA layer's dimensions, inferred from its weights, and the layout of its scratch.
#pragma once

#include <cstdint>

#include "core/scratch.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// The intermediate tensors of one chunk of tokens, all in the caller's scratch.
struct Workspace {
  TensorView projected;        ///< The output of in_proj, in FP32.
  TensorView slots, q_latent;  ///< The outputs of the prepare kernel.
  TensorView queries;          ///< The output of q_proj.
  TensorView scores, indices;  ///< The outputs of index_scores and select_tokens.
  TensorView absorbed;  ///< [T, heads, latent_dim]: the attention's Q, overwritten by its output.
  TensorView values;    ///< [T, heads, v_head_dim]
  TensorView partials;  ///< The attention's split-KV scratch.
};

struct LayerSizes {
  DType dtype;
  std::int64_t hidden, q_rank, latent_dim;
  std::int64_t heads, q_head_dim, v_head_dim;
  std::int64_t index_heads, index_head_dim;
  Selection selection;

  /// Checks that the weights fit together, and registers them with `check` as inputs.
  static LayerSizes of(Check& check, const LayerWeights& weights);

  /// Returns the most tokens in a chunk. Here and below, `positions` is the number that one row of
  /// the page table can address.
  std::int64_t chunk_tokens(std::int64_t positions) const;
  Workspace lay_out_workspace(Scratch& scratch, std::int64_t tokens, std::int64_t positions) const;
  std::int64_t scratch_bytes(Device device, std::int64_t tokens, std::int64_t positions) const;
};

}  // namespace spotweld::dsa
