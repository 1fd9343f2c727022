// The thread layout that latent_write.cu and latent_gather.cu share: one warp for each token.
//
// The warp walks the latent in chunks. Its fragment of a chunk is two Packs (16-byte vectors) for
// each lane, with consecutive lanes on consecutive Packs, so a 16-bit latent of width 512 is
// exactly one chunk. Lane i also owns RoPE values 2 i and 2 i + 1.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "gpu/rows/team.cuh"
#include "kv_cache/latent_layout.hpp"

namespace spotweld::dsa {

inline constexpr int kFragmentPacks = 2;
inline constexpr int kMaxCtaTokens = 8;
inline constexpr int kMaxCtaThreads = kMaxCtaTokens * gpu::kWarpSize;

template <class T>
inline constexpr int kChunkWidth = gpu::kPackSize<T>*(kFragmentPacks* gpu::kWarpSize);

/// Each kernel is instantiated with AlignedPackCoord for the calls that are vectorizable(), and
/// with AnyPackCoord for all others. Both forms give the same bits.
template <class T, template <class> class Where>
inline constexpr bool kIsVectorized = std::is_same_v<Where<T>, gpu::AlignedPackCoord<T>>;

static_assert(kRopeWidth == 2 * gpu::kWarpSize);

/// Spreads a small batch over all SMs. A large batch gets more tokens in each CTA, because the GPU
/// cannot launch one-warp CTAs as fast as they finish.
inline gpu::LaunchShape one_warp_per_token(std::int64_t tokens, const gpu::Queue& queue) {
  const auto cta_tokens = std::min<std::int64_t>(ceil_div(tokens, queue.sm_count()), kMaxCtaTokens);
  return {.grid = dim3(ceil_div(tokens, cta_tokens)), .block = dim3(gpu::kWarpSize, cta_tokens)};
}

/// True if the tokens are evenly spaced and every access can be an aligned vector. `rows` holds the
/// tokens' unquantized values: the input of a write, or the output of a gather.
inline bool vectorizable(const RowGrid& grid, const Rows& rows, const Rows& slots,
                         const PagedCache& cache) {
  return grid.extent[0] == grid.rows && gpu::takes_aligned_packs(grid, rows.first.dtype) &&
         gpu::takes_aligned_packs(rows) && slots.compact() && cache.vectorizable();
}

/// Returns a token's index in the grid. A vectorized call has a single axis, and needs no division.
template <bool kVectorized, class Int>
__device__ __forceinline__ RowIndexOf<Int> locate_token(const RowGrid& grid, Int token) {
  __builtin_assume(blockDim.x == gpu::kWarpSize);
  __builtin_assume(threadIdx.x < gpu::kWarpSize);
  return kVectorized ? RowIndexOf<Int>{token, 0, 0} : grid.locate(token);
}

}  // namespace spotweld::dsa
