// The Hopper matmul, out = epilogue(x @ weight^T): a persistent, warp-specialized TMA and WGMMA
// kernel that serves 16-bit, FP8 and grouped FP8 operands.
//
// Warp roles
//
//   Consumer warpgroups  One to three, which come first in the CTA. They run the mainloop, which
//                        accumulates in FP32 registers, and then the epilogue.
//   Producer warp        The first warp after them. It loads both operands' k-tiles with TMA.
//   Scale-loader warps   The next three, for FP8 only. They add each k-tile's scales to its stage.
//
// Consumers are either cooperative, with an equal share of every tile, or ping-pong, with whole
// tiles in alternation. Ping-pong hides one consumer's epilogue behind the other's mainloop, which
// pays when K is short.
//
// A WGMMA has 64 rows, but its width can be any multiple of 8. A transposed tile puts the rows of x
// along that width, and has a mainloop for each. The host can then fit the tile's height to M.
//
// The CTAs along the grid's y axis form a cluster. Neighbouring tiles share their common operand by
// TMA multicast. A small output also uses split-K over the cluster, and adds the splits in order
// through distributed smem. No matmul needs scratch memory or atomics, so its bits are the same
// from run to run.
//
// Files, of which only the last five know the dtype of the operands
//
//   ../schedule/tiles.hpp   The tiles that are compiled.
//   ../schedule/tiling.hpp  The host's choice of tile, cluster and number of stages.
//   tile_scheduler.cuh      Which work tiles a CTA computes.
//   pipeline_params.cuh     The tensor maps, and what else the host works out for the pipeline.
//   operand_pipeline.cuh    The stages, and the producer warp that fills them.
//   kernel.cuh              The warp roles, the consumers' loop over work tiles, and the launch.
//   output.cuh              The paths from an accumulator to the output.
//   split_k.cuh             The split-K reduction.
//   tma_store.cuh           The fast epilogue for 16-bit outputs.
//   tma_store_fp8.cuh       The fast epilogue for FP8 outputs.
//   transposed_output.cuh   The epilogues of a transposed tile.
//   half_mainloop.cuh       The 16-bit mainloop.
//   gated_mainloop.cuh      The gate that can follow either mainloop.
//   scaled_sm90.cuh         The FP8 mainloop.
//   scale_loader.cuh        The scale-loader warps.
//   stage_scales.cuh        The scales in a stage.
//
// The kernel is a template on an Output (epilogue/epilogue.cuh) and on a Mainloop, which has:
//
//   void operator()(OperandPipeline<kTile>&, const WorkTile&, unsigned first_row,
//                   TileAcc<kTile.output()>&, auto all_issued)
//     Consumes one work tile's stages, and leaves the product of the consumer's rows of the A
//     operand in the accumulator. For ping-pong it must call all_issued() after it has issued its
//     last WGMMA.
//   void load_scales(OperandPipeline<kTile>&, unsigned loader)
//     The body of a scale-loader warp. Only FP8 needs it.
//   GroupOptions group_options
//     Only a grouped matmul has it.
//
// Everything here must be inlined: one function call anywhere in the kernel makes ptxas serialize
// all its WGMMAs. `-Xptxas -v` reports that, as well as spills.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "gemm/schedule/ungrouped_rows.cuh"
#include "gemm/sm90/operand_pipeline.cuh"
#include "gemm/sm90/output.cuh"
#include "gemm/sm90/split_k.cuh"
#include "gemm/sm90/tma_store.cuh"
#include "gemm/sm90/tma_store_fp8.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm {

template <class Mainloop, class Output>
struct Sm90Params {
  PipelineParams pipeline;
  gpu::TensorMap out;  ///< Valid only if `uses_tma_store`.
  bool uses_tma_store;
  bool is_packed;  ///< PackedEpilogue suits the output.
  int staging_offset;
  GemmShape shape;
  Mainloop mainloop;
  Output output;
};

template <class Output, Tile kTile>
using TmaStoreFor = std::conditional_t<
    kTile.transposed, TransposedTmaStore<Output, kTile>,
    std::conditional_t<Output::kPlain, TmaStore<Output, kTile>, TmaStoreFp8<kTile>>>;

/// False if the staging buffer is too small for store_through_smem(). The host must then choose the
/// tile only for outputs that TMA can store.
template <class Output>
constexpr bool can_stage(const Tile& tile) {
  return tile.staging_bytes >= gpu::kMmaRows * Output::kWidth * int{sizeof(float)};
}

/// Two consumers take turns at the tensor cores: a tile each in ping-pong, and a k-tile each if
/// Tile::takes_turns(). Each waits at its own barrier, at which the other one arrives once it has
/// issued its WGMMAs.
__device__ __forceinline__ gpu::NamedBarrier turn_of(unsigned consumer) {
  return {1 + consumer, 2 * gpu::kWarpgroupThreads};
}

/// The body of a consumer warp: the mainloop and the epilogue of one work tile after another.
template <Tile kTile, class Mainloop, class Output>
__device__ __forceinline__ void consume(const Sm90Params<Mainloop, Output>& p,
                                        OperandPipeline<kTile>& pipeline, unsigned warp,
                                        std::byte* smem) {
  constexpr Tile kOut = kTile.output();
  const unsigned consumer = warp / 4;
  const unsigned first_row = kTile.ping_pong ? 0 : consumer * kOut.consumer_rows();
  const SchedulerParams& schedule = p.pipeline.scheduler;
  std::byte* staging = smem + p.staging_offset + warp * kTile.staging_bytes;
  TmaStoreFor<Output, kOut> tma_store(p.out, p.output, p.shape, gpu::smem_address(staging));
  const gpu::NamedBarrier my_turn = turn_of(consumer), other_turn = turn_of(consumer ^ 1);
  const gpu::NamedBarrier mainloop_done{3, kTile.tile_warps() * gpu::kWarpSize};
  if (kTile.takes_turns() && consumer == 1) other_turn.arrive();
  pipeline.start();
  gpu::pdl_launch_dependents();

  TileScheduler<kTile> scheduler = pipeline.scheduler();
  WorkTile work;
  for (unsigned work_id = blockIdx.x + (kTile.ping_pong ? consumer * gridDim.x : 0);
       scheduler.follow(work_id, work); work_id += (kTile.ping_pong ? 2 : 1) * gridDim.x) {
    const auto origin = origin_of<kOut>(work, first_row, warp);
    if (p.uses_tma_store) tma_store.prepare(origin);
    if (kTile.ping_pong && work_id != blockIdx.x) {
      pipeline.skip_work_tile();
      my_turn.sync();
    }
    prefetch_residual<kOut>(p.output.epilogue.residual, p.shape, origin);
    TileAcc<kOut> acc;
    if (work.expert < 0) {
      acc = acc.all(fill_value(work.expert));
    } else {
      p.mainloop(pipeline, work, first_row, acc, [&] {
        if (kTile.ping_pong && work_id + gridDim.x < schedule.order.size()) other_turn.arrive();
      });
    }
    // In a single wave the epilogue reuses the stages, which other warps may still be reading.
    if (p.staging_offset == 0) mainloop_done.sync();

    const Region region{work.first_row, work.end_row, p.shape.n};
    // TMA clips a store at the end of the output, but not at the edge of a group.
    const bool leaves_group =
        kTile.grouped && (origin.row < work.first_row || origin.row + gpu::kMmaRows > work.end_row);
    if (p.uses_tma_store && !leaves_group) {
      tma_store.store(origin, acc);
    } else if (!kTile.can_split() || schedule.cluster.splits == 1) {
      if (leaves_group && origin.row >= work.end_row) continue;
      if (leaves_group) tma_store.drain();
      if constexpr (can_stage<Output>(kTile))
        store_through_smem(p.output, region, origin, acc, staging);
    } else if constexpr (kTile.can_split()) {
      SplitK<kTile, Output>(schedule.cluster, pipeline.coord(), warp, smem)
          .reduce(p.output, p.is_packed, region, work, acc);
      break;  // Split-K has a single wave.
    }
  }
  if (kTile.takes_turns() && consumer == 0) my_turn.sync();  // The last turn has no k-tile.
  tma_store.drain();
  if constexpr (kTile.grouped) {
    check_groups_and_zero_ungrouped(p.mainloop.group_options, schedule.group_order.groups, p.shape,
                                    p.output.epilogue.out, 4 * kTile.consumers());
  }
}

/// The kernel for the tile shape kTiles[kIndex].
template <int kIndex, class Mainloop, class Output>
__global__ void __launch_bounds__(kTiles[kIndex].threads(),
                                  kTiles[kIndex].fits_two_per_sm() ? 2 : 1)
    sm90_kernel(const __grid_constant__ Sm90Params<Mainloop, Output> p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr Tile kTile = kTiles[kIndex];
  extern __shared__ __align__(1024) std::byte smem[];
  const unsigned warp = gpu::warp_uniform(gpu::warp_id());
  if (warp == kTile.consumer_warps() && gpu::elect_one()) {
    p.pipeline.weight_maps.prefetch_descriptors();
    p.pipeline.x_maps.prefetch_descriptors();
  }
  OperandPipeline<kTile> pipeline(p.pipeline, smem, warp);
  if (warp / 4 == kTile.consumers()) {
    if constexpr (kTile.consumers() > 1) gpu::setmaxnreg_dec<kTile.consumers() == 2 ? 40 : 32>();
    if (warp % 4 == 0) {
      pipeline.produce();
    } else if constexpr (kTile.scaled) {
      p.mainloop.load_scales(pipeline, warp % 4 - 1);
    } else {
      pipeline.start();
    }
  } else {
    if constexpr (kTile.consumers() > 1) gpu::setmaxnreg_inc<kTile.consumers() == 2 ? 232 : 160>();
    consume(p, pipeline, warp, smem);
  }
#endif
}

template <int kIndex, class Mainloop, class Output>
void launch_tile(const GemmShape& shape, const PipelineParams& pipeline, const Mainloop& mainloop,
                 const Output& output, const Tiling& tiling, const gpu::Queue& queue) {
  using Store = TmaStoreFor<Output, kTiles[kIndex].output()>;
  const bool uses_tma_store = tiling.cluster.splits == 1 && Store::suits(shape, output.epilogue);
  if (!uses_tma_store && !can_stage<Output>(kTiles[kIndex])) {
    throw std::logic_error("spotweld: the matmul's tile cannot store this output");
  }
  const gpu::TensorMap out =
      uses_tma_store ? gpu::tensor_map(output.epilogue.out, shape.m, shape.n, Store::box(output))
                     : gpu::TensorMap();
  gpu::launch(
      sm90_kernel<kIndex, Mainloop, Output>,
      {.grid = dim3(tiling.clusters, tiling.cluster.ctas()),
       .block = dim3(kTiles[kIndex].threads()),
       .smem_bytes = static_cast<std::size_t>(tiling.smem_bytes()),
       .max_smem_bytes = kSm90SmemBytes},
      queue,
      {pipeline, out, uses_tma_store, PackedEpilogue<EitherHalf>::suits(shape, output.epilogue),
       tiling.staging_offset(), shape, mainloop, output});
}

/// Launches the kernel for `tiling.tile`, which must be the tile of one of kCandidates. Only those
/// tiles' kernels are compiled.
template <const auto& kCandidates, int kIndex = 0, class Mainloop, class Output>
void launch_sm90(const GemmShape& shape, const PipelineParams& pipeline, const Mainloop& mainloop,
                 const Output& output, const Tiling& tiling, const gpu::Queue& queue) {
  if constexpr (std::ranges::count(kCandidates, kIndex, &Candidate::tile) > 0) {
    if (tiling.tile == kIndex) {
      return launch_tile<kIndex>(shape, pipeline, mainloop, output, tiling, queue);
    }
  }
  if constexpr (kIndex + 1 < kTiles.size()) {
    launch_sm90<kCandidates, kIndex + 1>(shape, pipeline, mainloop, output, tiling, queue);
  } else {
    throw std::logic_error("spotweld: this matmul is not compiled for the tile");
  }
}

}  // namespace spotweld::gemm
