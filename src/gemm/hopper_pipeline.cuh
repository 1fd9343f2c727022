// How operands reach the tensor cores on Hopper, whatever their dtype.
//
// A block stays on its multiprocessor and takes tile after tile. One thread, the producer, has the
// copy engine fill a ring of stages, each with one step along K of both operands. The consumer
// warpgroups multiply a stage when it is full and then release it. The producer runs ahead into the
// next tile while they finish this one.
#pragma once

#include <cstdint>

#include "gemm/tile_order.hpp"
#include "gemm/tiling.hpp"
#include "gpu/cluster.cuh"
#include "gpu/tma.cuh"
#include "gpu/wgmma.cuh"

namespace spotweld::gemm {

/// The matrix must be contiguous along its rows, with those aligned and in order.
inline bool suits_copy_engine(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
  using gpu::TensorMap;
  const std::int64_t row_bytes = columns * size_of(matrix.first.dtype);
  return matrix.aligned_to(gpu::kPackBytes) && columns > 0 &&
         std::max(rows, columns) <= TensorMap::kMaxExtent &&
         (rows == 1 ||
          (row_bytes <= matrix.stride_bytes && matrix.stride_bytes <= TensorMap::kMaxStrideBytes));
}

inline gpu::TensorMap tensor_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                                 gpu::Box box) {
  const int bytes = size_of(matrix.first.dtype);
  const std::int64_t stride =
      rows == 1 ? round_up(columns * bytes, gpu::kPackBytes) : matrix.stride_bytes;
  return {matrix.first.data, bytes, rows, columns, stride, box};
}

/// An operand, in boxes of one step along K by the rows that a block loads for its cluster.
///
/// The engine is slow to fill rows outside a matrix with zeros, so the last box is cut to size and
/// those past it are not loaded. What is left in their place makes sums that are dropped.
struct BoxedOperand {
  gpu::TensorMap whole, last;
  int rows, box_rows;

  static BoxedOperand of(const Matrix& matrix, std::int64_t rows, std::int64_t k, int box_rows) {
    const auto map = [&](int height) {
      return tensor_map(matrix, rows, k, {height, kStepBytes / size_of(matrix.first.dtype)});
    };
    const int rest = rows % box_rows;
    return {rows >= box_rows ? map(box_rows) : gpu::TensorMap(),
            rest ? map(rest) : gpu::TensorMap(), static_cast<int>(rows), box_rows};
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
  TileOrder order;  ///< Of the clusters' positions.
  ClusterShape cluster;
  int steps, step_columns, stages;
  bool prefetches;

  static PipelineParams of(const GemmShape& shape, const Matrix& x, const Matrix& weight,
                           const Tiling& tiling) {
    const Tile tile = kTiles[tiling.tile];
    const ClusterShape cluster = tiling.cluster;
    const int step_columns = kStepBytes / size_of(x.first.dtype);
    return {BoxedOperand::of(x, shape.m, shape.k, tile.rows / cluster.columns),
            BoxedOperand::of(weight, shape.n, shape.k, tile.columns / cluster.rows),
            TileOrder(tiling.positions_down, tiling.positions_across, tiling.band_rows),
            cluster,
            static_cast<int>(ceil_div(shape.k, step_columns)),
            step_columns,
            tiling.stages,
            tiling.prefetches};
  }
};

/// A block's place in its cluster, which is the grid's extent along y.
struct Seat {
  unsigned row, column, split;
  unsigned first_block;  ///< Of those with the same split, which share their loads.
  int first_step, steps;

  __device__ explicit Seat(const PipelineParams& p)
      : row(blockIdx.y % p.cluster.rows),
        column(blockIdx.y / p.cluster.rows % p.cluster.columns),
        split(blockIdx.y / p.cluster.tiles()),
        first_block(split * p.cluster.tiles()),
        first_step(p.steps * split / p.cluster.splits),
        steps(p.steps * (split + 1) / p.cluster.splits - first_step) {}
};

/// The first row and column of a tile.
struct Corner {
  int row, column;
};

struct RingBarriers {
  gpu::Barrier full[kMaxStages], empty[kMaxStages];
};

/// One thread's view of the ring: it is at a stage, and moves on from there.
template <Tile kTile>
class Pipeline {
 public:
  /// Every thread of the block. `memory` has the stages, and starts on a multiple of 1024.
  __device__ __forceinline__ Pipeline(const PipelineParams& p, RingBarriers& barriers,
                                      const std::byte* memory)
      : p_(p),
        seat_(p),
        barriers_(gpu::pinned_shared(barriers)),
        memory_(gpu::pinned(gpu::shared_address(memory))),
        releases_(gpu::this_lane() < p.cluster.tiles()),
        first_empty_(gpu::remote_address(barriers.empty,
                                         seat_.first_block + (releases_ ? gpu::this_lane() : 0))) {
    if (threadIdx.x < p.stages) {
      barriers.full[threadIdx.x].open(1);
      barriers.empty[threadIdx.x].open(kTile.tile_warps() * p.cluster.tiles());
      gpu::publish_barriers();
    }
    gpu::sync_cluster();
  }

  __device__ const Seat& seat() const { return seat_; }

  /// Of this block's tile, at one of its cluster's positions in the order.
  __device__ Corner corner(unsigned position) const {
    const TileIndex index = p_.order[position];
    return {static_cast<int>(index.row * p_.cluster.rows + seat_.row) * kTile.rows,
            static_cast<int>(index.column * p_.cluster.columns + seat_.column) * kTile.columns};
  }

  /// All the work of the producer.
  __device__ __forceinline__ void produce() {
    const ClusterShape cluster = p_.cluster;
    const int x_line = p_.x.box_rows * seat_.column;
    const int weight_line = p_.weight.box_rows * seat_.row;
    unsigned x_blocks = 0;
    for (int i = 0; i < cluster.columns; ++i) x_blocks |= 1 << i * cluster.rows;
    x_blocks <<= seat_.first_block + seat_.row;
    const unsigned weight_blocks = ((1 << cluster.rows) - 1) << (blockIdx.y - seat_.row);

    for (unsigned position = blockIdx.x; position < p_.order.size(); position += gridDim.x) {
      const Corner at = corner(position);
      const Share x{p_.x.box_at(at.row + x_line), at.row + x_line, x_line, x_blocks};
      const Share weight{p_.weight.box_at(at.column + weight_line), at.column + weight_line,
                         kTile.rows + weight_line, weight_blocks};
      const int lines =
          p_.x.rows_among(at.row, kTile.rows) + p_.weight.rows_among(at.column, kTile.columns);
      const int begin = seat_.first_step * p_.step_columns;
      const int end = begin + seat_.steps * p_.step_columns;
      if (position == blockIdx.x) {
        if (x.box != nullptr) x.box->warm();
        if (weight.box != nullptr) weight.box->warm();
        // The tiles below the first ones have the same weights.
        if (weight.box != nullptr && p_.prefetches && at.row == 0) {
          for (int k = begin; k < end; k += p_.step_columns) weight.box->prefetch_l2(weight.row, k);
        }
        gpu::wait_for_predecessor();
      }
#pragma unroll 1
      for (int k = begin; k < end; k += p_.step_columns) {
        barriers_.empty[stage_].wait(parity_ ^ 1);
        barriers_.full[stage_].arrive_expecting(lines * kStepBytes);
        load(x, k);
        load(weight, k);
        advance();
      }
    }
  }

  struct Stage {
    gpu::SharedOperand x, weight;
    unsigned index;
  };

  /// A consumer blocks until the next stage is full. Its `x` starts at the tile's row `first_row`.
  __device__ __forceinline__ Stage acquire(unsigned first_row) {
    barriers_.full[stage_].wait(parity_);
    const Stage stage{gpu::SharedOperand::at(stage_address() + first_row * kStepBytes),
                      gpu::SharedOperand::at(stage_address() + kTile.rows * kStepBytes), stage_};
    advance();
    return stage;
  }

  /// Each warp that has read the stage tells every producer that writes to it.
  __device__ __forceinline__ void release(unsigned stage) {
    if (releases_) gpu::Barrier::arrive_at(first_empty_ + stage * sizeof(gpu::Barrier));
  }

  /// Passes over the stages of a tile that is another consumer's.
  __device__ __forceinline__ void skip_tile() {
    const unsigned ahead = stage_ + seat_.steps;
    stage_ = ahead % p_.stages;
    parity_ ^= ahead / p_.stages % 2;
  }

 private:
  /// What this block loads of an operand's tile.
  struct Share {
    const gpu::TensorMap* box;
    int row;          ///< Where it starts in the operand.
    int line;         ///< Where it goes in a stage.
    unsigned blocks;  ///< A bit for each that gets it.
  };

  __device__ __forceinline__ void load(const Share& share, int column) {
    if (share.box == nullptr) return;
    const unsigned target = stage_address() + share.line * kStepBytes;
    gpu::Barrier& full = barriers_.full[stage_];
    if (share.blocks == 1U << blockIdx.y) return share.box->load(target, share.row, column, full);
    share.box->multicast(target, share.row, column, full, share.blocks);
  }

  __device__ unsigned stage_address() const { return memory_ + stage_ * kTile.stage_bytes(); }

  __device__ __forceinline__ void advance() {
    if (++stage_ == p_.stages) stage_ = 0, parity_ ^= 1;
  }

  const PipelineParams& p_;
  Seat seat_;
  RingBarriers& barriers_;
  unsigned memory_;
  bool releases_;
  unsigned first_empty_;  ///< In the block that this lane releases stages to.
  unsigned stage_ = 0;
  unsigned parity_ = 0;
};

}  // namespace spotweld::gemm
