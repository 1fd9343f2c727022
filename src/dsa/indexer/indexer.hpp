// The parts of the indexer's entry points that the DSA layer uses.
#pragma once

#include "dsa/indexer/indexer_params.hpp"

namespace spotweld::dsa {

/// Validates the weights, which may be `dtype` or float32, and registers them with `check` as
/// inputs. Returns the indexer's head dim.
std::int64_t check_key_weights(Check& check, const KeyWeights& weights, DType dtype);

/// Validates the cache's shapes against the weights, and registers it with `check` as an output.
void check_index_cache(Check& check, const IndexCache& cache, const KeyWeights& weights);

/// Runs the public index_scores, but writes only the scores that `extent` asks for.
void index_scores(const TensorView& q, const TensorView& weights, const TensorView& pools,
                  std::int64_t pool_size, const Tokens& tokens, float scale, const TensorView& out,
                  ScoreExtent extent, Stream stream);

}  // namespace spotweld::dsa
