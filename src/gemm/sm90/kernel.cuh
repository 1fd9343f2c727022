// The Hopper matmul: a persistent block of consumer warpgroups, and the warps that supply them.
//
// `Mainloop` is all that depends on the operands' dtype. It has
//
//   void operator()(Pipeline<kTile>&, unsigned first_row, TileSums<kTile>&, auto last_started)
//
// which takes a tile's stages from the pipeline and sums the consumer's rows of it. It calls
// last_started() when it will start no more work on the tensor cores. For scaled tiles it also has
//
//   void feed(Pipeline<kTile>&, unsigned feeder)
//
// which is all the work of a feeder. For a grouped matmul it has a GroupRest, `rest`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gemm/schedule/ungrouped_rows.cuh"
#include "gemm/sm90/output.cuh"
#include "gemm/sm90/pipeline.cuh"
#include "gemm/sm90/tma_store.cuh"
#include "gemm/sm90/tma_store_fp8.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {

template <class Mainloop, class Output>
struct HopperParams {
  PipelineParams pipeline;
  gpu::TensorMap out;  ///< If `stores_boxes`.
  bool stores_boxes;
  int staging_offset;
  GemmShape shape;
  Mainloop product;
  Output output;
};

template <class Output, Tile kTile>
using Writer = std::conditional_t<Output::kPlain, BoxWriter<Output, kTile>, GroupWriter<kTile>>;

/// Two consumers need the registers of a whole warpgroup of suppliers.
constexpr int threads_of(const Tile& tile) {
  const bool lone_producer = tile.consumers() == 1 && !tile.scaled;
  return tile.consumers() * gpu::kWarpgroupThreads +
         (lone_producer ? gpu::kWarpSize : gpu::kWarpgroupThreads);
}

template <Tile kTile, class Mainloop, class Output>
__device__ __forceinline__ void consume(const HopperParams<Mainloop, Output>& p,
                                        Pipeline<kTile>& pipeline, unsigned warp,
                                        std::byte* memory) {
  const unsigned consumer = warp / 4;
  const unsigned first_row = kTile.ping_pong ? 0 : consumer * kTile.consumer_rows();
  const ScheduleParams& schedule = p.pipeline.schedule;
  std::byte* staging = memory + p.staging_offset + warp * kTile.staging_bytes;
  Writer<Output, kTile> boxes(p.out, p.output, p.shape, gpu::smem_address(staging));
  const gpu::NamedBarrier my_turn{1 + consumer, 2 * gpu::kWarpgroupThreads};
  const gpu::NamedBarrier other_turn{2 - consumer, 2 * gpu::kWarpgroupThreads};
  const gpu::NamedBarrier stages_spent{3, kTile.tile_warps() * gpu::kWarpSize};
  gpu::pdl_wait();
  gpu::pdl_launch_dependents();

  Schedule<kTile> jobs = pipeline.schedule();
  WorkTile job;
  for (unsigned position = blockIdx.x + (kTile.ping_pong ? consumer * gridDim.x : 0);
       jobs.find(position, job); position += (kTile.ping_pong ? 2 : 1) * gridDim.x) {
    const TileOrigin<kTile> origin{job.row + first_row + warp % 4 * gpu::kMmaRows, job.column};
    if (p.stores_boxes) boxes.prepare(origin);
    if (kTile.ping_pong && position != blockIdx.x) {
      pipeline.skip_tile();
      my_turn.sync();
    }
    prefetch_residual<kTile>(p.output.epilogue.residual, p.shape, origin);
    TileSums<kTile> sums;
    if (job.expert < 0) {
      sums = sums.all(product_without(job.expert));
    } else {
      p.product(pipeline, first_row, sums, [&] {
        if (kTile.ping_pong && position + gridDim.x < schedule.order.size()) other_turn.arrive();
      });
    }
    if (p.staging_offset == 0) stages_spent.sync();

    const Region region{job.first_row, job.end_row, p.shape.n};
    // TMA stops at the end of the output, but not at that of a group.
    const bool cut = jobs.is_grouped() &&
                     (origin.row < job.first_row || origin.row + gpu::kMmaRows > job.end_row);
    if (p.stores_boxes && !cut) {
      boxes.write(origin, sums);
    } else if (kTile.ping_pong || schedule.cluster.splits == 1) {
      if (cut && origin.row >= job.end_row) continue;
      if (cut) boxes.drain();
      finish_warp(p.output, region, origin, sums, staging);
    } else if constexpr (kTile.can_split()) {
      finish_split<kTile>(p.output, region, schedule.cluster, pipeline.seat(), job, sums, memory);
    }
  }
  boxes.drain();
  // Other blocks may still release this one's stages, or read its sums.
  if (gridDim.y > 1) gpu::cluster_sync();
  if constexpr (requires { p.product.rest; }) {
    check_groups_and_zero_the_rest(p.product.rest, schedule.group_order.groups, p.shape,
                                   p.output.epilogue.out, 4 * kTile.consumers());
  }
}

/// For the tile kTiles[kIndex].
template <int kIndex, class Mainloop, class Output>
__global__ void __launch_bounds__(threads_of(kTiles[kIndex]), kTiles[kIndex].is_light() ? 2 : 1)
    hopper_kernel(const __grid_constant__ HopperParams<Mainloop, Output> p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr Tile kTile = kTiles[kIndex];
  extern __shared__ __align__(1024) std::byte memory[];
  __shared__ RingBarriers barriers;
  Pipeline<kTile> pipeline(p.pipeline, barriers, memory);
  const unsigned warp = gpu::pinned(gpu::warp_id());
  if (warp / 4 == kTile.consumers()) {
    if constexpr (kTile.consumers() == 2) gpu::setmaxnreg_dec<40>();
    if (warp % 4 == 0) {
      pipeline.produce();
    } else if constexpr (kTile.scaled) {
      p.product.feed(pipeline, warp % 4 - 1);
    }
  } else {
    if constexpr (kTile.consumers() == 2) gpu::setmaxnreg_inc<232>();
    consume(p, pipeline, warp, memory);
  }
#endif
}

template <int kIndex, class Mainloop, class Output>
void launch_tile(const GemmShape& shape, const PipelineParams& pipeline, const Mainloop& product,
                 const Output& output, const Tiling& tiling, const gpu::Queue& queue) {
  using Boxes = Writer<Output, kTiles[kIndex]>;
  const bool boxes = tiling.cluster.splits == 1 && Boxes::suits(shape, output.epilogue);
  const gpu::TensorMap out =
      boxes ? gpu::tensor_map(output.epilogue.out, shape.m, shape.n, Boxes::box(output))
            : gpu::TensorMap();
  gpu::launch(hopper_kernel<kIndex, Mainloop, Output>,
              {.grid = dim3(tiling.clusters, tiling.cluster.blocks()),
               .block = dim3(threads_of(kTiles[kIndex])),
               .shared_bytes = static_cast<std::size_t>(tiling.shared_bytes()),
               .max_shared_bytes = kHopperSharedBytes},
              queue, {pipeline, out, boxes, tiling.staging_offset(), shape, product, output});
}

/// `tiling` has the tile of one of the candidates. No other tile's kernel is compiled.
template <const auto& kCandidates, int kIndex = 0, class Mainloop, class Output>
void launch_hopper(const GemmShape& shape, const PipelineParams& pipeline, const Mainloop& product,
                   const Output& output, const Tiling& tiling, const gpu::Queue& queue) {
  if constexpr (std::ranges::count(kCandidates, kIndex, &Candidate::tile) > 0) {
    if (tiling.tile == kIndex) {
      return launch_tile<kIndex>(shape, pipeline, product, output, tiling, queue);
    }
  }
  if constexpr (kIndex + 1 < kTiles.size()) {
    launch_hopper<kCandidates, kIndex + 1>(shape, pipeline, product, output, tiling, queue);
  }
}

}  // namespace spotweld::gemm
