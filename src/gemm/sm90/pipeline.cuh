// How operands reach the tensor cores on Hopper, whatever their dtype.
//
// A block stays on its SM and takes tile after tile. One warp, the producer, has the
// copy engine fill a ring of stages, each with one step along K of both operands. If those have
// scales, three more warps, the feeders, take turns at adding them. The consumer warpgroups
// multiply a stage when it is full and then release it. The others run ahead into the next tile
// while they finish this one.
#pragma once

#include <cstdint>

#include "gemm/sm90/tile_scheduler.cuh"
#include "gpu/sm90/cluster.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::gemm {

/// Matrices of the same shape, each `pitch` rows after the one before it.
struct Stack {
  int count = 1, pitch = 0;

  std::int64_t rows_spanned(std::int64_t rows_of_each) const {
    return std::int64_t{count - 1} * pitch + rows_of_each;
  }
};

/// An operand, in boxes of one step along K by the rows that a block loads for its cluster.
///
/// The engine is slow to fill rows outside a matrix with zeros, so the last box is cut to size and
/// those past it are not loaded. What is left in their place makes sums that are dropped.
struct BoxedOperand {
  gpu::TensorMap whole, last;
  int rows, box_rows;
  int pitch;  ///< From one expert's rows to the next one's.

  static BoxedOperand of(const Matrix& matrix, std::int64_t rows, std::int64_t k, int box_rows,
                         Stack stack = {}) {
    const auto map = [&](int height) {
      return gpu::tensor_map(matrix, stack.rows_spanned(rows), k,
                             {height, kStepBytes / size_of(matrix.first.dtype)});
    };
    const int rest = rows % box_rows;
    return {rows >= box_rows ? map(box_rows) : gpu::TensorMap(),
            rest ? map(rest) : gpu::TensorMap(), static_cast<int>(rows), box_rows, stack.pitch};
  }

  /// How many of the `count` rows from `first` exist.
  __device__ int rows_among(int first, int count) const { return max(min(rows - first, count), 0); }

  /// Null past the last box.
  __device__ const gpu::TensorMap* box_at(int row) const {
    return row + box_rows <= rows ? &whole : row < rows ? &last : nullptr;
  }
};

struct PipelineParams {
  BoxedOperand x, weight;
  ScheduleParams schedule;
  int steps, stages, scales_offset;
  bool prefetches_weight;

  static PipelineParams of(const GemmShape& shape, const Matrix& x, const Matrix& weight,
                           const Tiling& tiling, const Groups& groups = {}, Stack experts = {}) {
    const Tile tile = kTiles[tiling.tile];
    const ClusterShape cluster = tiling.cluster;
    return {BoxedOperand::of(x, shape.m, shape.k, tile.rows / cluster.columns),
            BoxedOperand::of(weight, shape.n, shape.k, tile.columns / cluster.rows, experts),
            ScheduleParams::of(shape, tiling, groups),
            static_cast<int>(ceil_div(shape.k * tile.value_bytes(), kStepBytes)),
            tiling.stages,
            tiling.scales_offset(),
            tiling.prefetches_weight};
  }
};

/// No more than there are stages, or one could mistake an earlier round's release for its own.
inline constexpr int kScaleLoaderWarps = 3;

using RingBarriers = gpu::PipelineBarriers<kMaxStages>;

/// One thread's view of the ring: it is at a stage, and moves on from there.
template <Tile kTile>
class Pipeline {
 public:
  static constexpr int kStepColumns = kStepBytes / kTile.value_bytes();

  /// Every thread of the block. `memory` has the stages, and starts on a multiple of 1024.
  __device__ __forceinline__ Pipeline(const PipelineParams& p, RingBarriers& barriers,
                                      std::byte* memory)
      : p_(p),
        seat_(p.schedule.cluster, p.steps),
        ring_(barriers, memory, seat_.first_block, p.schedule.cluster.tiles()) {
    if (threadIdx.x < p.stages) {
      barriers.full[threadIdx.x].init(1 + kScaleArrivals);
      barriers.empty[threadIdx.x].init(kTile.tile_warps() *
                                       (p.schedule.cluster.tiles() + kScaleArrivals));
      gpu::fence_mbarrier_init();
    }
    gpu::cluster_sync();
  }

  __device__ const ClusterCoord& seat() const { return seat_; }
  __device__ Schedule<kTile> schedule() const { return {p_.schedule, seat_}; }

  /// All the work of the producer.
  __device__ __forceinline__ void produce() {
    const ClusterShape cluster = p_.schedule.cluster;
    const int x_line = p_.x.box_rows * seat_.column;
    const int weight_line = p_.weight.box_rows * seat_.row;
    unsigned x_blocks = 0;
    for (int i = 0; i < cluster.columns; ++i) x_blocks |= 1 << i * cluster.rows;
    x_blocks <<= seat_.first_block + seat_.row;
    const unsigned weight_blocks = ((1 << cluster.rows) - 1) << (blockIdx.y - seat_.row);
    const int begin = seat_.first_step * kStepColumns;
    const int end = begin + seat_.steps * kStepColumns;

    Schedule<kTile> jobs = schedule();
    if (jobs.is_grouped()) gpu::pdl_wait();
    WorkTile job;
    for (unsigned position = blockIdx.x; jobs.find(position, job); position += gridDim.x) {
      if (job.expert < 0) continue;
      const Share x{p_.x.box_at(job.row + x_line), job.row + x_line, x_line, x_blocks};
      const Share weight{p_.weight.box_at(job.column + weight_line),
                         job.expert * p_.weight.pitch + job.column + weight_line,
                         kTile.rows + weight_line, weight_blocks};
      const int lines =
          p_.x.rows_among(job.row, kTile.rows) + p_.weight.rows_among(job.column, kTile.columns);
      if (position == blockIdx.x) {
        if (gpu::elect_one()) {
          if (x.box != nullptr) x.box->prefetch_descriptor();
          if (weight.box != nullptr) weight.box->prefetch_descriptor();
          // The tiles below the first ones have the same weights.
          if (p_.prefetches_weight && weight.box != nullptr && job.row == 0) {
            for (int k = begin; k < end; k += kStepColumns) weight.box->prefetch_l2(weight.row, k);
          }
        }
        gpu::pdl_wait();
      }
#pragma unroll 1
      for (int k = begin; k < end; k += kStepColumns) {
        ring_.producer_acquire(state_);
        if (gpu::elect_one()) {
          ring_.producer_expect_tx(state_, lines * kStepBytes);
          load(x, k);
          load(weight, k);
        }
        advance();
      }
    }
  }

  /// A feeder blocks until the stage is empty, has `write(scales)` fill in its scales, and moves on
  /// to its next one.
  template <class Scales, class Write>
  __device__ __forceinline__ void feed(Write write) {
    ring_.producer_acquire(state_);
    write(scales<Scales>(state_.index()));
    ring_.producer_commit(state_);
    advance(kScaleLoaderWarps);
  }

  /// The kTile.scale_bytes() that go with a stage.
  template <class Scales>
  __device__ Scales& scales(unsigned stage) const {
    static_assert(sizeof(Scales) == kTile.scale_bytes());
    return static_cast<Scales*>(
        __cvta_shared_to_generic(ring_.stage_address(0) + p_.scales_offset))[stage];
  }

  struct Stage {
    gpu::SmemDescriptor x, weight;
    unsigned index;
  };

  /// The stage that a consumer is at, full or not. Its `x` starts at the tile's row `first_row`.
  __device__ __forceinline__ Stage peek(unsigned first_row) const {
    const auto first = gpu::SmemDescriptor::at(ring_.stage_address(0));
    const unsigned offset = state_.index() * kTile.stage_bytes();
    return {first + (offset + first_row * kStepBytes), first + (offset + kTile.rows * kStepBytes),
            state_.index()};
  }
  __device__ __forceinline__ bool is_full() { return ring_.consumer_test_wait(state_); }
  __device__ __forceinline__ void wait_until_full() { ring_.consumer_wait(state_); }

  /// Blocks until that stage is full, and moves on from it.
  __device__ __forceinline__ Stage acquire(unsigned first_row) {
    wait_until_full();
    const Stage stage = peek(first_row);
    advance();
    return stage;
  }

  /// Each warp that has read the stage tells every producer that writes to it.
  __device__ __forceinline__ void release(unsigned stage, bool is_done = true) {
    if (kTile.scaled && is_done) ring_.consumer_release(stage);
    ring_.consumer_release_peers(stage, is_done);
  }

  /// Passes over the stages of a tile that is another consumer's.
  __device__ __forceinline__ void skip_tile() { state_.skip(seat_.steps, p_.stages); }

  /// By at most a round.
  __device__ __forceinline__ void advance(unsigned stages = 1) {
    state_.advance(stages, p_.stages);
  }

 private:
  /// Each lane that writes or reads a stage's scales arrives for itself. That costs no more than a
  /// __syncwarp() before one lane's arrival, and racecheck can follow it.
  static constexpr int kScaleArrivals = kTile.scaled ? gpu::kWarpSize : 0;

  /// What this block loads of an operand's tile.
  struct Share {
    const gpu::TensorMap* box;
    int row;          ///< Where it starts in the operand.
    int line;         ///< Where it goes in a stage.
    unsigned blocks;  ///< A bit for each that gets it.
  };

  __device__ __forceinline__ void load(const Share& share, int column) {
    if (share.box == nullptr) return;
    const unsigned target = ring_.stage_address(state_.index()) + share.line * kStepBytes;
    gpu::Mbarrier& full = ring_.full_barrier(state_);
    if (share.blocks == 1U << blockIdx.y) return share.box->load(target, share.row, column, full);
    share.box->multicast(target, share.row, column, full, share.blocks);
  }

  const PipelineParams& p_;
  ClusterCoord seat_;
  gpu::MulticastPipeline<kMaxStages, kTile.stage_bytes()> ring_;
  gpu::PipelineState state_;
};

}  // namespace spotweld::gemm
