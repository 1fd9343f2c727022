// How a Hopper consumer's sums become output. There are three ways:
//
// - BoxWriter rounds them where they are and leaves the writing to the copy engine, so the next
//   tile starts sooner.
// - finish_warp takes any output and any epilogue.
// - finish_split first adds up the sums of the blocks that divided K.
#pragma once

#include <array>
#include <cstdint>

#include "gemm/hopper_pipeline.cuh"
#include "gemm/sheet.cuh"

namespace spotweld::gemm {

/// Each warp of a consumer has 16 rows of every 64.
template <Tile kTile>
using TileOrigin = WarpOrigin<kTile.columns, gpu::kWgmmaRows>;

template <Tile kTile>
using TileSums = Floats<kTile.consumer_rows() * kTile.columns / gpu::kWarpgroupThreads>;

/// Lines of 128 bytes, unless they are written one by one and a thread has no registers to spare
/// for that many values.
constexpr gpu::Box output_box(const Tile& tile, bool at_once) {
  const bool spare = tile.consumer_rows() * tile.columns <= 128 * 128;
  return {gpu::kMmaRows, tile.columns % 64 == 0 && (at_once || spare) ? 64 : 32};
}

/// Asks L2 for a warp's part of the residual.
template <Tile kTile>
__device__ __forceinline__ void prefetch_residual(const Matrix& residual, const GemmShape& shape,
                                                  const TileOrigin<kTile>& origin) {
  constexpr int kStrips = kTile.consumer_rows() / gpu::kWgmmaRows;
  const unsigned strip = gpu::this_lane() / gpu::kMmaRows;
  const std::int64_t row = origin.row + strip * gpu::kWgmmaRows + gpu::this_lane() % gpu::kMmaRows;
  if (!residual || residual.first.step != 1 || strip >= kStrips || row >= shape.m) return;
  const int bytes = size_of(residual.first.dtype);
  const std::int64_t end = min(origin.column + kTile.columns, shape.n) * bytes;
#pragma unroll 1
  for (std::int64_t at = origin.column * bytes; at < end; at += 128) {
    gpu::prefetch_l2(residual[row].data + at);
  }
}

/// The output is aligned and 16-bit, and so is any residual.
inline bool suits_box_writer(const GemmShape& shape, const EpilogueParams& epilogue) {
  const DType dtype = epilogue.out.first.dtype;
  const Matrix& residual = epilogue.residual;
  return size_of(dtype) == 2 && shape.n % 8 == 0 &&
         suits_copy_engine(epilogue.out, shape.m, shape.n) &&
         (!residual || (residual.first.dtype == dtype && residual.aligned_to(4)));
}

/// Nothing is applied to the sums, and a warp can stage them all.
template <class Output>
SPOTWELD_INLINE bool writes_at_once(const Tile& tile, const Output& output) {
  const EpilogueParams& epilogue = output.epilogue;
  return !Output::kHasFunctor && tile.stages_whole_output() && !epilogue.bias &&
         epilogue.activation == Activation::kNone && !epilogue.residual;
}

/// A warp's writer of output, a box at a time or all at once.
template <class Output, Tile kTile>
class BoxWriter {
 public:
  /// `staging` is the warp's own kTile.staging_bytes.
  __device__ BoxWriter(const gpu::TensorMap& map, const Output& output, const GemmShape& shape,
                       unsigned staging)
      : map_(map), output_(output), epilogue_(output.epilogue), shape_(shape), staging_(staging) {}

  /// Comes before the tile's main loop.
  __device__ __forceinline__ void prepare(const TileOrigin<kTile>& origin) {
    if constexpr (kFetchesEarly) fetch(origin, 0);
  }

  __device__ __forceinline__ void write(const TileOrigin<kTile>& origin,
                                        const TileSums<kTile>& sums) {
    if constexpr (kTile.stages_whole_output()) {
      if (writes_at_once(kTile, output_)) return write_at_once(origin, sums);
    }
    if constexpr (!kFetchesEarly) {
      fetched_ = {};
      fetch(origin, 0);
    }
    constexpr int kBoxes = sizeof sums / sizeof(Values);
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      Values y = pick<kColumns / 2>(sums, box);
      if (epilogue_.bias) y = y + fetched_bias();
      if (epilogue_.activation != Activation::kNone) y = activate(epilogue_.activation, y);
      if (epilogue_.residual) y = y + fetched_residual();
      if (box + 1 < kBoxes) fetch(origin, box + 1);
      const auto at = origin.template of_part<kColumns>(box);
      const auto packs = narrow(mapped(at, y));

      const unsigned buffer = staging_ + written_++ % kBuffers * kBoxBytes;
      gpu::wait_for_box_stores<kBuffers - 1>();
      __syncwarp();
      stage(buffer, packs);
      gpu::publish_to_engine();
      __syncwarp();
      if (gpu::elected()) {
        map_.store(buffer, at.row, at.column);
        gpu::commit_box_stores();
      }
    }
  }

  /// Before the block exits, and its shared memory goes.
  __device__ __forceinline__ void drain() { gpu::wait_for_box_stores<0>(); }

 private:
  static constexpr int kColumns = output_box(kTile, false).columns;
  static constexpr int kBoxBytes = gpu::kMmaRows * kColumns * 2;
  static constexpr int kBuffers = kTile.staging_bytes / kBoxBytes;
  /// The widest main loops of FP8 have no registers to keep the first box's addends in.
  static constexpr bool kFetchesEarly = !kTile.scaled || kTile.columns < 192;
  using T = typename Output::Half;
  using Values = Floats<kColumns / 2>;

  /// Starts the loads of a box's bias and residual. They keep the bits as they are, so nothing
  /// waits for them yet.
  __device__ __forceinline__ void fetch(const TileOrigin<kTile>& origin, int box) {
    const auto at = origin.template of_part<kColumns>(box);
    if (epilogue_.bias) fetch_bias(at.column);
    if (epilogue_.residual) fetch_residual(at.row, at.column);
  }

  __device__ __forceinline__ void write_at_once(const TileOrigin<kTile>& origin,
                                                const TileSums<kTile>& sums) const {
    constexpr int kWidth = output_box(kTile, true).columns, kBoxes = kTile.columns / kWidth;
    constexpr int kBytes = gpu::kMmaRows * kWidth * 2;
    gpu::wait_for_box_stores<0>();
    __syncwarp();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      stage(staging_ + box * kBytes, narrow(sums.template part<kWidth / 2>(box)));
    }
    gpu::publish_to_engine();
    __syncwarp();
    if (!gpu::elected()) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      map_.store(staging_ + box * kBytes, origin.row, origin.column + box * kWidth);
    }
    gpu::commit_box_stores();
  }

  template <std::size_t kPacks>
  __device__ __forceinline__ static void stage(unsigned box,
                                               const std::array<uint4, kPacks>& packs) {
    constexpr int kLineBytes = 2 * kPacks * gpu::kPackBytes;
    const unsigned lane = gpu::this_lane();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const unsigned offset = lane % 16 * kLineBytes + (2 * i + lane / 16) * gpu::kPackBytes;
      gpu::store_matrices(box + gpu::swizzled<kLineBytes>(offset), packs[i]);
    }
  }

  __device__ __forceinline__ Values mapped(const TileOrigin<kTile>& at, const Values& y) const {
    if constexpr (Output::kPlain) {
      const unsigned lane = gpu::this_lane();
      return Values::from([&](int i) {
        return output_.map({0, shape_.m, shape_.n}, at.row + lane / 4 + i / 2 % 2 * 8,
                           at.column + i / 4 * 8 + lane % 4 * 2 + i % 2, y[i]);
      });
    } else {
      return y;
    }
  }

  template <int N>
  __device__ __forceinline__ auto narrow(const Floats<N>& y) const {
    return as_half<T>(epilogue_.out.first.dtype, [&]<class Half> {
      std::array<uint4, N / 8> packs;
#pragma unroll
      for (int i = 0; i < N / 8; ++i) packs[i] = Pack<Half>::narrow(y.template part<8>(i)).bits;
      return packs;
    });
  }

  /// A lane takes every 32nd column.
  __device__ __forceinline__ void fetch_bias(int first) {
    const Row& bias = epilogue_.bias;
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      const std::int64_t at =
          min(first + 32 * i + int(gpu::this_lane()), int(shape_.n) - 1) * bias.step;
      fetched_.bias[i] = bias.dtype == DType::kFloat32 ? bias.as<std::uint32_t>()[at]
                                                       : bias.as<std::uint16_t>()[at];
    }
  }

  /// In the accumulators' layout.
  __device__ __forceinline__ Values fetched_bias() const {
    const auto mine = Floats<kColumns / 32>::from([&](int i) {
      if (epilogue_.bias.dtype == DType::kFloat32) return from_bits(fetched_.bias[i]);
      return as_half<T>(epilogue_.bias.dtype,
                        [&]<class Half> { return Pack<Half>{{fetched_.bias[i]}}.widen()[0]; });
    });
    const auto pairs = Floats<kColumns / 4>::from([&](int i) {
      const unsigned column = i / 2 % 4 * 8 + gpu::this_lane() % 4 * 2 + i % 2;
      return __shfl_sync(gpu::kWholeWarp, mine[i / 8], column);
    });
    return Values::from([&](int i) { return pairs[i / 4 * 2 + i % 2]; });
  }

  __device__ __forceinline__ void fetch_residual(int first_row, int first_column) {
    const int column = first_column + gpu::this_lane() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + 8 * half + int(gpu::this_lane()) / 4, int(shape_.m) - 1);
      const auto* start = epilogue_.residual[row].template as<std::uint16_t>() + column;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        if (column + 8 * i >= int(shape_.n)) continue;
        fetched_.residual[2 * i + half] = *reinterpret_cast<const std::uint32_t*>(start + 8 * i);
      }
    }
  }

  __device__ __forceinline__ Values fetched_residual() const {
    return as_half<T>(epilogue_.out.first.dtype, [&]<class Half> {
      return Values::from(
          [&](int i) { return Pack<Half>{{fetched_.residual[i / 2]}}.widen()[i % 2]; });
    });
  }

  const gpu::TensorMap& map_;
  const Output& output_;
  const EpilogueParams& epilogue_;
  const GemmShape& shape_;
  unsigned staging_;
  unsigned written_ = 0;
  struct {
    std::uint32_t bias[kColumns / 32], residual[kColumns / 4];
  } fetched_ = {};
};

/// Every consumer thread of a cluster that divided K. Each block lays out its sums in `memory`, and
/// then finishes a share of the tile from those of all, which it adds in the order of K.
template <Tile kTile, class Output>
__device__ __forceinline__ void finish_split(const Output& output, const Region& region,
                                             const ClusterShape& cluster, const Seat& seat,
                                             const Job& job, const TileSums<kTile>& sums,
                                             std::byte* memory) {
  using TileSheet = Sheet<kTile.columns>;
  constexpr int kWidth = Output::kWidth;
#pragma unroll
  for (int part = 0; part < kTile.columns / TileSheet::kPartColumns; ++part) {
    TileSheet(memory).write(gpu::this_warp() * gpu::kMmaRows, part * TileSheet::kPartColumns,
                            sums.template part<16>(part));
  }
  gpu::sync_cluster();

  const int turns = TileSheet::template turns<kWidth>(min(job.end_row - job.row, kTile.rows));
#pragma unroll 1
  for (int turn = gpu::this_warp() * cluster.splits + seat.split; turn < turns;
       turn += kTile.tile_warps() * cluster.splits) {
    const auto spot = TileSheet::template spot<kWidth>(turn);
    Floats<8> total = {};
#pragma unroll 4
    for (int split = 0; split < cluster.splits; ++split) {
      const unsigned block = blockIdx.y + (split - seat.split) * cluster.tiles();
      total = total + TileSheet(&gpu::in_block(*memory, block)).read(spot);
    }
    output(region, job.row + spot.row, job.column + spot.column, total);
  }
}

}  // namespace spotweld::gemm
