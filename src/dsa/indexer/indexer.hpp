// The indexer's entry points, for callers inside the library.
#pragma once

#include "dsa/indexer/indexer_params.hpp"

namespace spotweld::dsa {

/// Names the weights to `check`, as inputs in `dtype` or float32. Returns the width of a key.
std::int64_t check_key_weights(Check& check, const KeyWeights& weights, DType dtype);

/// Names the cache to `check`, as outputs that suit the weights.
void check_index_cache(Check& check, const IndexCache& cache, const KeyWeights& weights);

/// As `index_scores`, writing only an `extent` of them.
void index_scores(const TensorView& q, const TensorView& weights, const TensorView& pools,
                  std::int64_t pool_size, const Tokens& tokens, float scale, const TensorView& out,
                  ScoreExtent extent, Stream stream);

}  // namespace spotweld::dsa
