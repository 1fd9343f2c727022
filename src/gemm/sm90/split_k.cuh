// The split-K reduction of the Hopper matmul, through distributed smem.
//
// Each CTA writes its accumulators to its own smem. It then takes a share of the tile, adds that up
// over all the splits in the order of K, and applies the epilogue.
//
// This code runs once in a launch, so nearly every jump in it misses the instruction cache. The
// usual outputs therefore get an epilogue of their own, with no branches.
#pragma once

#include <cstdint>

#include "gemm/sm90/output.cuh"

namespace spotweld::gemm {

/// Adds the bias and the residual to 8 columns, and stores them. All three are aligned packs.
template <class T>
class PackedEpilogue {
 public:
  static bool suits(const GemmShape& shape, const EpilogueParams& epilogue) {
    const auto& [bias, activation, residual, out] = epilogue;
    const auto is_packed = [dtype = out.first.dtype](const Matrix& matrix) {
      return !matrix || (matrix.first.dtype == dtype && matrix.aligned_to(gpu::kPackBytes));
    };
    return size_of(out.first.dtype) == 2 && shape.n % 8 == 0 && activation == Activation::kNone &&
           is_packed(out) && is_packed(residual) && is_packed({bias, 0});
  }

  __device__ PackedEpilogue(const EpilogueParams& epilogue, const Region& region)
      : epilogue_(epilogue), region_(region) {}

  __device__ __forceinline__ void fetch(int row, int column) {
    const bool inside = region_.contains(row, column);
    if (inside && epilogue_.bias) bias_ = pack_at(epilogue_.bias, column);
    if (inside && epilogue_.residual) residual_ = pack_at(epilogue_.residual[row], column);
  }

  /// An absent term is +0. That changes no bits, because a sum that starts at +0 is never -0.
  __device__ __forceinline__ void store(int row, int column, const Floats<8>& y) const {
    const uint4 bits = with_half_type<T>(epilogue_.out.first.dtype, [&]<class Half> {
      return Pack<Half>::narrow(y + Pack<Half>{bias_}.widen() + Pack<Half>{residual_}.widen()).bits;
    });
    if (region_.contains(row, column)) pack_at(epilogue_.out[row], column) = bits;
  }

 private:
  __device__ static uint4& pack_at(const Row& row, int column) {
    return *reinterpret_cast<uint4*>(row.as<std::uint16_t>() + column);
  }

  const EpilogueParams& epilogue_;
  const Region& region_;
  uint4 bias_ = {}, residual_ = {};
};

/// Every consumer thread of the cluster must construct it, and call reduce() once.
template <Tile kTile, class Output>
class SplitK {
 public:
  __device__ SplitK(const ClusterShape& cluster, const ClusterCoord& coord, unsigned warp,
                    std::byte* smem)
      : cluster_(cluster), coord_(coord), warp_(warp), smem_(smem) {}

  /// `is_packed` says that PackedEpilogue suits the output.
  __device__ __forceinline__ void reduce(const Output& output, bool is_packed, const Region& region,
                                         const WorkTile& work, const TileAcc<kTile>& acc) const {
    stage(work, acc);
    gpu::cluster_arrive_after_smem();
    const int rows = min(work.end_row - work.row, kTile.rows);
    const Share share{int(warp_ * cluster_.splits + coord_.split),
                      Staging::template iterations<Output::kWidth>(rows),
                      kTile.tile_warps() * cluster_.splits};
    PackedEpilogue<typename Output::Half> packed(output.epilogue, region);
    const auto fetch = [&](int iteration) {
      const auto at = coord_of(iteration);
      if (iteration < share.end) packed.fetch(work.row + at.row, work.column + at.column);
    };
    is_packed &= Output::kPlain && !Output::kHasFunctor;
    if (is_packed) fetch(share.first);
    gpu::cluster_wait();
    add_splits(share);
    // The sums are in smem, so the loads behind them are done, and the peers may exit.
    gpu::cluster_arrive_after_smem();
#pragma unroll 1
    for (int iteration = share.first; iteration < share.end; iteration += share.stride) {
      const auto at = coord_of(iteration);
      const Floats<8> y = Staging(smem_).read(at);
      if (is_packed) [[likely]] {
        packed.store(work.row + at.row, work.column + at.column, y);
        fetch(iteration + share.stride);
      } else {
        output(region, work.row + at.row, work.column + at.column, y);
      }
    }
    gpu::cluster_wait();
  }

 private:
  using Staging = StagingTile<kTile.columns>;

  /// A warp's iterations over the staging tile.
  struct Share {
    int first, end, stride;
  };

  __device__ static auto coord_of(int iteration) {
    return Staging::template lane_coord<Output::kWidth>(iteration);
  }

  __device__ __forceinline__ void stage(const WorkTile& work, const TileAcc<kTile>& acc) const {
    constexpr int kFragments = kTile.wgmma_registers() / 16;
    const unsigned first_row = warp_ / 4 * kTile.consumer_rows() + warp_ % 4 * gpu::kMmaRows;
#pragma unroll
    for (int i = 0; i < kTile.wgmmas * kFragments; ++i) {
      // These are the fragment's coordinates in the accumulator, whether that is transposed or not.
      const unsigned row = first_row + i / kFragments * gpu::kWgmmaRows;
      const int column = i % kFragments * Staging::kFragmentColumns;
      if constexpr (!kTile.transposed) {
        Staging(smem_).write(row, column, acc.template part<16>(i));
      } else if (work.row + column < work.end_row) {
        Staging(smem_).write_transposed(column, row, acc.template part<16>(i));
      }
    }
  }

  /// Replaces this CTA's values with the sums. Two iterations of four splits are loaded at once.
  __device__ __forceinline__ void add_splits(const Share& share) const {
    const Staging tile(smem_);
#pragma unroll 1
    for (int iteration = share.first; iteration < share.end; iteration += 2 * share.stride) {
      const bool has_second = iteration + share.stride < share.end;
      const typename Staging::Coord at[] = {coord_of(iteration),
                                            coord_of(iteration + share.stride)};
      Floats<8> sums[2] = {};
#pragma unroll 1
      for (int first = 0; first < cluster_.splits; first += 4) {
        Floats<8> parts[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int split = first + i % 4;
          const unsigned rank = blockIdx.y - coord_.first_peer + split * cluster_.tiles();
          parts[i] = tile.read(at[i / 4], [&](const float4& local) {
            return gpu::load_from_rank(local, rank,
                                       split < cluster_.splits && (i < 4 || has_second));
          });
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i / 4] = sums[i / 4] + parts[i];
      }
      tile.replace(at[0], sums[0]);
      if (has_second) tile.replace(at[1], sums[1]);
    }
  }

  const ClusterShape& cluster_;
  const ClusterCoord& coord_;
  unsigned warp_;
  std::byte* smem_;
};

}  // namespace spotweld::gemm
