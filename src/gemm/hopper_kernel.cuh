// The Hopper matmul: a persistent block of consumer warpgroups and one producer.
//
// `Product` is all that depends on the operands' dtype. It has the 16-bit type `Output`, and
//
//   void operator()(Pipeline<kTile>&, unsigned first_row, TileSums<kTile>&, auto last_started)
//
// which takes a tile's stages from the pipeline and sums the consumer's rows of it. It calls
// last_started() when it will start no more work on the tensor cores.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "gemm/hopper_output.cuh"
#include "gemm/hopper_pipeline.cuh"
#include "gpu/launch.cuh"

namespace spotweld::gemm {

template <class Product>
struct HopperParams {
  PipelineParams pipeline;
  gpu::TensorMap out;  ///< If `stores_boxes`.
  bool stores_boxes;
  GemmShape shape;
  EpilogueParams epilogue;
  Product product;
};

/// Two consumers need the registers of a whole producer warpgroup. One has a lone producer warp, so
/// that two blocks fit on a multiprocessor.
constexpr int threads_of(const Tile& tile) {
  return tile.consumers == 2 ? 3 * gpu::kWarpgroupThreads : gpu::kWarpgroupThreads + gpu::kWarpSize;
}

template <Tile kTile, class Product>
__device__ __forceinline__ void consume(const HopperParams<Product>& p, Pipeline<kTile>& pipeline,
                                        unsigned warp, std::byte* memory) {
  using T = typename Product::Output;
  const unsigned consumer = warp / 4;
  const unsigned first_row = kTile.in_turns ? 0 : consumer * kTile.consumer_rows();
  const unsigned positions = p.pipeline.order.size();
  const bool single_pass = positions == gridDim.x;
  std::byte* staging = memory + (single_pass ? 0 : p.pipeline.stages * kTile.stage_bytes()) +
                       warp * kWarpStagingBytes;
  BoxWriter<T, kTile> boxes(p.out, p.epilogue, p.shape, gpu::shared_address(staging));
  const gpu::WarpsBarrier my_turn{1 + consumer, 2 * gpu::kWarpgroupThreads};
  const gpu::WarpsBarrier other_turn{2 - consumer, 2 * gpu::kWarpgroupThreads};
  const gpu::WarpsBarrier stages_spent{3, kTile.tile_warps() * gpu::kWarpSize};
  gpu::wait_for_predecessor();
  gpu::release_successor();

  for (unsigned position = blockIdx.x + (kTile.in_turns ? consumer * gridDim.x : 0);
       position < positions; position += (kTile.in_turns ? 2 : 1) * gridDim.x) {
    const Corner corner = pipeline.corner(position);
    const TileOrigin<kTile> origin{corner.row + first_row + warp % 4 * gpu::kMmaRows,
                                   corner.column};
    if (p.stores_boxes) boxes.fetch(origin, 0);
    if (kTile.in_turns && position != blockIdx.x) {
      pipeline.skip_tile();
      my_turn.arrive_and_wait();
    }
    prefetch_residual<kTile>(p.epilogue.residual, p.shape, origin);
    TileSums<kTile> sums;
    p.product(pipeline, first_row, sums, [&] {
      if (kTile.in_turns && position + gridDim.x < positions) other_turn.arrive();
    });
    if (single_pass) stages_spent.arrive_and_wait();

    if (p.stores_boxes) {
      boxes.write(origin, sums);
    } else if (kTile.in_turns || p.pipeline.cluster.splits == 1) {
      finish_warp<T>(p.epilogue, p.shape, origin, sums, reinterpret_cast<Patch*>(staging));
    } else {
      finish_split<T, kTile>(p.epilogue, p.shape, p.pipeline.cluster, pipeline.seat(), corner,
                             origin, sums, reinterpret_cast<Patch*>(memory));
    }
  }
  boxes.drain();
  // Other blocks may still release this one's stages, or read its sums.
  if (gridDim.y > 1) gpu::sync_cluster();
}

/// For the tile kTiles[kIndex].
template <int kIndex, class Product>
__global__ void __launch_bounds__(threads_of(kTiles[kIndex]), kTiles[kIndex].consumers == 1 ? 2 : 1)
    hopper_kernel(const __grid_constant__ HopperParams<Product> p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr Tile kTile = kTiles[kIndex];
  extern __shared__ __align__(1024) std::byte memory[];
  __shared__ RingBarriers barriers;
  Pipeline<kTile> pipeline(p.pipeline, barriers, memory);
  const unsigned warp = gpu::pinned(gpu::this_warp());
  if (warp / 4 == kTile.consumers) {
    if constexpr (kTile.consumers == 2) gpu::give_up_registers<40>();
    if (warp % 4 == 0 && gpu::elected()) pipeline.produce();
  } else {
    if constexpr (kTile.consumers == 2) gpu::claim_registers<232>();
    consume(p, pipeline, warp, memory);
  }
#endif
}

template <class Product, int... kIndex>
auto kernels_for(std::integer_sequence<int, kIndex...>) {
  return std::array{hopper_kernel<kIndex, Product>...};
}

template <class Product>
void launch_hopper(const HopperParams<Product>& p, const Tiling& tiling, const gpu::Queue& queue) {
  gpu::launch(kernels_for<Product>(std::make_integer_sequence<int, kTiles.size()>())[tiling.tile],
              {.grid = dim3(tiling.clusters, tiling.cluster.blocks()),
               .block = dim3(threads_of(kTiles[tiling.tile])),
               .shared_bytes = static_cast<std::size_t>(tiling.shared_bytes()),
               .max_shared_bytes = kHopperSharedBytes},
              queue, p);
}

}  // namespace spotweld::gemm
