// How the latent cache's kernels share out their work: a warp to a token.
//
// The lanes take the latent's packs in turn (gpu/rows/team.hpp), two turns to a run. A 16-bit
// latent of width 512 is one run. Lane i has RoPE values 2 i and 2 i + 1.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "gpu/rows/team.cuh"
#include "kv_cache/latent_layout.hpp"

namespace spotweld::dsa {

inline constexpr int kRunPacks = 2;
inline constexpr int kMaxBlockTokens = 8;
inline constexpr int kMaxBlockThreads = kMaxBlockTokens * gpu::kWarpSize;

template <class T>
inline constexpr int kRunWidth = gpu::kPackSize<T>*(kRunPacks* gpu::kWarpSize);

/// Each kernel is built twice. With WholePack it takes calls that are regular(), and with AnyPack
/// all others. Both give the same bits.
template <class T, template <class> class Where>
inline constexpr bool kIsRegular = std::is_same_v<Where<T>, gpu::WholePack<T>>;

static_assert(kRopeWidth == 2 * gpu::kWarpSize);

/// A small batch is spread over the SMs. A large one needs large blocks, which the GPU
/// could not otherwise start as fast as they finish.
inline gpu::LaunchShape one_warp_per_token(std::int64_t tokens, const gpu::Queue& queue) {
  const auto in_block = std::min<std::int64_t>(ceil_div(tokens, queue.sm_count()), kMaxBlockTokens);
  return {.grid = dim3(ceil_div(tokens, in_block)), .block = dim3(gpu::kWarpSize, in_block)};
}

/// `rows` are those of the tokens' values.
inline bool regular(const RowGrid& grid, const Rows& rows, const Rows& slots,
                    const PagedCache& cache) {
  return grid.extent[0] == grid.rows && gpu::takes_whole_packs(grid, rows.first.dtype) &&
         gpu::takes_whole_packs(rows) && slots.compact() && cache.regular();
}

/// The tokens of a regular call lie along one axis.
template <bool kRegular, class Int>
__device__ __forceinline__ RowIndexOf<Int> locate_token(const RowGrid& grid, Int token) {
  __builtin_assume(blockDim.x == gpu::kWarpSize);
  __builtin_assume(threadIdx.x < gpu::kWarpSize);
  return kRegular ? RowIndexOf<Int>{token, 0, 0} : grid.locate(token);
}

}  // namespace spotweld::dsa
