// A layer's sizes, as its weights give them, and the scratch that follows from them.
#pragma once

#include <cstdint>

#include "core/scratch.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// What passes from step to step, for one chunk of tokens.
struct Workspace {
  TensorView projected;  ///< The output of in_proj, in FP32.
  TensorView slots, q_latent;
  TensorView queries;  ///< The output of q_proj.
  TensorView scores, indices;
  TensorView absorbed;  ///< [T, heads, C]: the attention's queries, and then its result.
  TensorView values;    ///< [T, heads, value width]
  TensorView partials;  ///< The attention's own scratch.
};

struct LayerSizes {
  DType dtype;
  std::int64_t hidden, rank, latent;
  std::int64_t heads, query_width, value_width;
  std::int64_t index_heads, index_width;
  Selection selection;

  /// Names the weights to `check`, as inputs that fit together.
  static LayerSizes of(Check& check, const LayerWeights& weights);

  /// For a table that has room for so many `positions`.
  std::int64_t chunk_tokens(std::int64_t positions) const;
  Workspace lay_out(Scratch& scratch, std::int64_t tokens, std::int64_t positions) const;
  std::int64_t scratch_bytes(Device device, std::int64_t tokens, std::int64_t positions) const;
};

}  // namespace spotweld::dsa
