// out = epilogue(a @ b^T) for quantized operands of any scheme and layout, grouped or not, with
// mma.sync, on SM80 and later.
//
// A CTA computes a 128 x 128 tile, and each of its eight warps 64 x 32 of it. The codes are
// double-buffered in swizzled smem, one byte each, and are converted to float16 in registers, which
// is exact. NVFP4 codes become E4M3 on their way into smem.
//
// K is cut into segments, within which every row of both operands has one scale. A 128-byte row of
// a stage holds 1 to 8 segments, padded with zeros. Each segment gets a fresh FP32 partial
// accumulator, which is scaled and added to the total. The order of the additions depends only on K
// and the block sizes, so a row has the same bits in any batch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/schedule/ungrouped_rows.cuh"
#include "gpu/fp8_halves.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::gemm::sm80 {

using namespace gpu;

inline constexpr int kTileSize = 128;
// Each thread loads the scales of one row of a stage.
inline constexpr int kThreads = 2 * kTileSize;
inline constexpr int kWarpRows = 64, kWarpColumns = 32;
inline constexpr int kPacksPerRow = kTileKBytes / kPackBytes;

using WarpAcc = Floats<kWarpRows * kWarpColumns / kWarpSize>;

/// A stage holds the tile's rows of `a` and then those of `b`, with a scale for each segment of
/// each row.
struct Stage {
  uint4 packs[kThreads * kPacksPerRow];
  float scales[kPacksPerRow][kThreads];
};

/// Cuts K into segments: at the edge of every block, and every 128 columns within a block.
class Segmentation {
 public:
  struct Segment {
    std::uint32_t begin, end;
  };

  explicit Segmentation(const ScaledParams& p)
      : k_(p.shape.k),
        block_(
            std::max(std::min({p.a.block_columns.divisor(), p.b.block_columns.divisor(), k_}), 1U)),
        segments_per_block_(ceil_div(block_, kTileKBytes)),
        per_stage_(has_fast_formats(p) ? 1
                                       : kTileKBytes / std::bit_ceil(std::clamp<unsigned>(
                                                           block_, kPackBytes, kTileKBytes))),
        count_(k_ / block_ * segments_per_block_.divisor() + ceil_div(k_ % block_, kTileKBytes)) {}

  __device__ int per_stage() const { return per_stage_; }
  __device__ std::uint32_t count() const { return count_; }

  /// Segments past the last one are empty.
  __device__ Segment operator[](std::uint32_t index) const {
    if (index >= count_) return {0, 0};
    const auto [block, in_block] = segments_per_block_(index);
    const std::uint32_t begin = block * block_ + in_block * kTileKBytes;
    return {begin, min(min(begin + kTileKBytes, (block + 1) * block_), k_)};
  }

  /// A cheaper operator[] for has_fast_formats(), where each segment is a k-tile.
  __device__ Segment k_tile(std::uint32_t index) const {
    return {index * kTileKBytes, min((index + 1) * kTileKBytes, k_)};
  }

 private:
  std::uint32_t k_, block_;
  FastDivmod segments_per_block_;
  int per_stage_;
  std::uint32_t count_;
};

template <class Output>
struct Params {
  GemmShape shape;
  ScaledMatrix a, b;
  Segmentation segments;
  TileOrder order;
  GroupOrder group_order;  ///< Replaces `order` in a grouped matmul.
  Output output;
  GroupOptions group_options;
};

/// Loads 16 NVFP4 codes of a row, and returns the E4M3 codes of the same values.
__device__ __forceinline__ uint4 load_nvfp4(const Row& row, std::uint32_t column,
                                            std::uint32_t end) {
  using Codes = PackCodes<__half, 4>;
  const std::uint32_t low = Codes::load(row, AnyPackCoord<__half>(column, end));
  const std::uint32_t high = Codes::load(row, AnyPackCoord<__half>(column + 8, end));
  return {e2m1_as_e4m3(low), e2m1_as_e4m3(low >> 16), e2m1_as_e4m3(high), e2m1_as_e4m3(high >> 16)};
}

/// Loads one operand's rows of a stage. A thread copies one pack of every 32nd row. Rows past the
/// end repeat the last one, and their results are never stored.
template <bool kFast>
class CodeLoader {
 public:
  __device__ CodeLoader(const ScaledMatrix& matrix, int first_row, int end_row, int expert)
      : matrix_(matrix),
        first_row_(first_row + threadIdx.x / kPacksPerRow),
        last_row_(end_row - 1),
        expert_(expert) {
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      starts_[iteration] = static_cast<const std::byte*>(materialize(row_of(iteration).data));
    }
  }

  __device__ bool is_aligned() const {
    return matrix_.codes.aligned_to(kPackBytes) && matrix_.expert_code_bytes % kPackBytes == 0 &&
           !is_nvfp4();
  }

  /// Copies with cp.async. The operand must be aligned, and have a whole pack at `column`.
  __device__ __forceinline__ void copy(uint4* smem, std::uint32_t column) const {
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      cp_async_16(destination(smem, iteration), starts_[iteration] + column);
    }
  }

  /// Loads codes of any format and layout, with zeros from column `end` on.
  __device__ __forceinline__ void gather(uint4* smem, std::uint32_t column,
                                         std::uint32_t end) const {
#pragma unroll 1
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      *destination(smem, iteration) =
          is_nvfp4()
              ? load_nvfp4(row_of(iteration), column, end)
              : load_pack<std::uint8_t>(row_of(iteration), AnyPackCoord<std::uint8_t>(column, end))
                    .bits;
    }
  }

 private:
  static constexpr int kRowsPerIteration = kThreads / kPacksPerRow;
  static constexpr int kIterations = kTileSize / kRowsPerIteration;

  __device__ static uint4* destination(uint4* smem, int iteration) {
    return smem + swizzled<kTileKBytes>(threadIdx.x * kPackBytes) / kPackBytes +
           iteration * kThreads;
  }
  __device__ bool is_nvfp4() const { return !kFast && matrix_.dtype() == DType::kFloat4E2M1x2; }
  __device__ Row row_of(int iteration) const {
    return matrix_.codes_of(min(first_row_ + iteration * kRowsPerIteration, last_row_), expert_);
  }

  const ScaledMatrix& matrix_;
  int first_row_, last_row_, expert_;
  const std::byte* starts_[kIterations];
};

/// One warp's accumulator, and the MMAs that add to it.
template <bool kFast>
class WarpTile {
 public:
  WarpAcc acc = {};

  __device__ static unsigned row() { return warp_id() / 4 * kWarpRows; }
  __device__ static unsigned column() { return warp_id() % 4 * kWarpColumns; }

  /// Multiplies one of a stage's `per_stage` segments, scales it, and adds it to `acc`. It calls
  /// `interleave(pack)` after each pack's MMAs, so that the caller can issue copies among them.
  template <class Interleave>
  __device__ __forceinline__ void add(const Stage& stage, int segment, int per_stage, DType a_dtype,
                                      DType b_dtype, Interleave interleave) {
    WarpAcc partial = {};
    const int packs = kPacksPerRow / per_stage;
    const unsigned a_address = row_address(stage, row()),
                   b_address = row_address(stage, kTileSize + column());
#pragma unroll(kFast ? kPacksPerRow : 1)
    for (int pack = segment * packs; pack < (segment + 1) * packs; ++pack) {
      uint2 b[4];
      load_fragments(b_address ^ pack * kPackBytes, b_dtype, b);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 a[4];
        load_fragments((a_address ^ pack * kPackBytes) + 32 * half * kTileKBytes, a_dtype, a);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mma_halves(partial.data + 32 * half + 4 * i, a[i / 4 * 2], a[i / 4 * 2 + 1], b[i % 4]);
        }
      }
      interleave(pack);
    }
    const float* rows = stage.scales[segment] + row() + lane_id() / 4;
    const float* columns = stage.scales[segment] + kTileSize + column() + lane_id() % 4 * 2;
    const auto factors = WarpAcc::from([&](int i) {
      return rows[i / 16 * kMmaRows + i / 2 % 2 * 8] * columns[i / 4 % 4 * kMmaColumns + i % 2];
    });
    acc = fma(partial, factors, acc);
  }

 private:
  /// The address of the first pack of stage row `first + lane`. Under the swizzle, an XOR gives the
  /// address of any other pack of that row.
  __device__ __forceinline__ static unsigned row_address(const Stage& stage, unsigned first) {
    return smem_address(stage.packs) + swizzled<kTileKBytes>((first + lane_id()) * kTileKBytes);
  }

  /// Loads one pack of each of 32 rows, as float16. A lane gets four values of every eighth row.
  __device__ __forceinline__ static void load_fragments(unsigned address, DType dtype,
                                                        uint2 (&halves)[4]) {
    const uint4 codes = ldmatrix_x4(address);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves[i] = kFast ? e4m3_as_halves((&codes.x)[i]) : as_halves(dtype, (&codes.x)[i]);
    }
  }
};

template <bool kFast, class Output>
__device__ __forceinline__ WarpAcc mainloop(const Params<Output>& p, const GroupTile& tile,
                                            Stage* stages) {
  const int first_column = tile.column * kTileSize;
  const CodeLoader<kFast> a(p.a, tile.first_row, tile.end_row, 0);
  const CodeLoader<kFast> b(p.b, first_column, p.shape.n, tile.expert);
  const bool aligned = warp_uniform(a.is_aligned() && b.is_aligned());
  const bool loads_a_scale = threadIdx.x < kTileSize;
  const ScaledMatrix& operand = loads_a_scale ? p.a : p.b;
  const Row scales =
      loads_a_scale
          ? p.a.scales_of(min(tile.first_row + int(threadIdx.x), tile.end_row - 1))
          : p.b.scales_of(min(first_column + int(threadIdx.x) - kTileSize, int(p.shape.n) - 1),
                          tile.expert);
  const int per_stage = kFast ? 1 : p.segments.per_stage();
  const unsigned packs = kPacksPerRow / per_stage, pack = threadIdx.x % kPacksPerRow;

  // Each iteration loads the segments from `next` on into one stage, and multiplies the other.
  Stage *write_stage = stages, *read_stage = stages + 1;
  std::uint32_t scale_code = 0;
  const auto b_packs = [&] { return write_stage->packs + kTileSize * kPacksPerRow; };
  const auto fill = [&](std::uint32_t next) {
    if (next >= p.segments.count()) return;
    const auto [begin, end] = kFast ? p.segments.k_tile(next) : p.segments[next + pack / packs];
    const std::uint32_t column = begin + pack % packs * kPackBytes;
    if (aligned && column % kPackBytes == 0 && column + kPackBytes <= end) {
      a.copy(write_stage->packs, column);
      b.copy(b_packs(), column);
    } else {
      a.gather(write_stage->packs, column, end);
      b.gather(b_packs(), column, end);
    }
    if (kFast) scale_code = operand.scale_code(scales, begin);
    for (int i = 0; !kFast && i < per_stage; ++i) {
      write_stage->scales[i][threadIdx.x] = operand.scale(scales, p.segments[next + i].begin);
    }
  };
  const auto swap_stages = [&] {
    if (kFast) write_stage->scales[0][threadIdx.x] = operand.scale_of(scale_code);
    cp_async_wait_all();
    __syncthreads();
    std::swap(write_stage, read_stage);
  };
  fill(0);
  swap_stages();

  WarpTile<kFast> warp_tile;
  std::uint32_t next = per_stage;
  if (kFast && aligned && tile.end_row - tile.first_row > kWarpRows) {
    // The copies of whole k-tiles need no branch, so this loop issues them among the MMAs.
#pragma unroll 1
    for (; next < p.shape.k / kTileKBytes; ++next) {
      scale_code = operand.scale_code(scales, next * kTileKBytes);
      const std::uint32_t column = next * kTileKBytes + pack * kPackBytes;
      warp_tile.add(*read_stage, 0, 1, p.a.dtype(), p.b.dtype(), [&](int done) {
        if (done == 0) a.copy(write_stage->packs, column);
        if (done == 1) b.copy(b_packs(), column);
      });
      swap_stages();
    }
  }
  const bool has_rows = tile.first_row + int(warp_tile.row()) < tile.end_row;
#pragma unroll 1
  for (; next < p.segments.count() + per_stage; next += per_stage) {
    fill(next);
#pragma unroll 1
    for (int i = 0; has_rows && i < per_stage && next - per_stage + i < p.segments.count(); ++i) {
      warp_tile.add(*read_stage, i, per_stage, p.a.dtype(), p.b.dtype(), [](int) {});
    }
    swap_stages();
  }
  return warp_tile.acc;
}

/// Computes and stores the CTA's tile. In a grouped matmul the last CTAs may have none.
template <bool kFast, class Output>
__device__ __forceinline__ void compute_tile(const Params<Output>& p) {
  extern __shared__ __align__(1024) Stage stages[];
  GroupTile tile;
  if (!p.group_order.groups) {
    const TileIndex index = p.order[blockIdx.x];
    const int first_row = index.row * kTileSize;
    tile = {first_row, min(first_row + kTileSize, int(p.shape.m)), index.column, 0};
  } else if (!GroupSearch().find(p.group_order, blockIdx.x, tile)) {
    return;
  }
  const WarpAcc acc = tile.expert < 0 ? WarpAcc::all(fill_value(tile.expert))
                                      : mainloop<kFast>(p, tile, &warp_uniform_smem(*stages));

  const StagingTile<kTileSize> staging_tile(stages);
#pragma unroll
  for (int i = 0; i < kWarpRows / kMmaRows; ++i) {
    staging_tile.write(WarpTile<kFast>::row() + i * kMmaRows, WarpTile<kFast>::column(),
                       acc.part<16>(i));
  }
  __syncthreads();
  const int iterations = staging_tile.iterations<Output::kWidth>(tile.end_row - tile.first_row);
#pragma unroll 1
  for (int iteration = warp_id(); iteration < iterations; iteration += kThreads / kWarpSize) {
    const auto at = staging_tile.lane_coord<Output::kWidth>(iteration);
    p.output({tile.first_row, tile.end_row, p.shape.n}, tile.first_row + at.row,
             tile.column * kTileSize + at.column, staging_tile.read(at));
  }
}

/// `kFast` may be set only if has_fast_formats().
template <bool kFast, class Output>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Params<Output> p) {
  pdl_wait();
  compute_tile<kFast>(p);
  if (Output::kPlain && p.group_order.groups) {
    check_groups_and_zero_ungrouped(p.group_options, p.group_order.groups, p.shape,
                                    p.output.epilogue.out, kThreads / kWarpSize);
  }
}

}  // namespace spotweld::gemm::sm80

namespace spotweld::gemm {

template <class Output>
void scaled_sm80(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  using namespace sm80;
  constexpr int kBandTiles = 16;
  const std::int64_t tiles_n = ceil_div(p.shape.n, kTileSize);
  const TileOrder order(max_tiles_m(p.shape.m, kTileSize, p.groups ? p.groups.count : 1), tiles_n,
                        kBandTiles);
  const GroupOrder group_order{p.groups, static_cast<int>(p.shape.m), FastDivmod(kTileSize),
                               FastDivmod(tiles_n), kBandTiles};
  gpu::launch(has_fast_formats(p) ? kernel<true, Output> : kernel<false, Output>,
              {.grid = order.size(), .block = kThreads, .smem_bytes = 2 * sizeof(Stage)}, queue,
              {p.shape, p.a, p.b, Segmentation(p), order, group_order, output, p.group_options});
}

}  // namespace spotweld::gemm
