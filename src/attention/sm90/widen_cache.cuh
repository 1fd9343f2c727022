// The layout of a WidenedCache, which widen_cache.cu writes and prefill.cu reads.
#pragma once

#include "attention/attention_kernels.hpp"
#include "attention/gather.cuh"

namespace spotweld::fmha {

/// A tile of 16-bit keys and then their values. Each has the layout that it needs in smem, so one
/// TMA instruction copies it.
template <int kQkDim, int kVDim>
struct TilePair {
  static constexpr int kKeys = sm90_tile_keys(kQkDim);
  using KTile = SwizzledTile<kKeys, 2 * kQkDim>;
  using VTile = SwizzledTile<kKeys, 2 * kVDim>;

  __device__ static std::byte* address(const WidenedCache& cache, int kv_head, int tile) {
    return cache.tiles +
           (std::int64_t{kv_head} * cache.capacity + tile) * (KTile::kBytes + VTile::kBytes);
  }
};

}  // namespace spotweld::fmha
