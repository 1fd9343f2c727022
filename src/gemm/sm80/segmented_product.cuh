// A tile of a @ b^T for quantized operands of any scheme and layout.
//
// The codes are double-buffered in swizzled smem, one byte each, and are converted to float16 in
// registers, which is exact. NVFP4 codes become E4M3 on their way into smem.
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

#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tiling.hpp"
#include "gemm/sm80/scales.cuh"
#include "gpu/fp8_halves.cuh"

namespace spotweld::gemm::sm80 {

/// A stage holds the tile's rows of `a` and then those of `b`, with a scale for each segment of
/// each row. Each thread loads the scales of one row.
struct SegmentedStage {
  static constexpr int kRows = kSegmentedTile.m + kSegmentedTile.n;
  static constexpr int kPacksPerRow = kTileKBytes / kPackBytes;
  static_assert(kRows == kSegmentedTile.threads());

  uint4 packs[kRows * kPacksPerRow];
  float scales[kPacksPerRow][kRows];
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
        per_stage_(kTileKBytes /
                   std::bit_ceil(std::clamp<unsigned>(block_, kPackBytes, kTileKBytes))),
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

 private:
  std::uint32_t k_, block_;
  FastDivmod segments_per_block_;
  int per_stage_;
  std::uint32_t count_;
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
class CodeLoader {
 public:
  __device__ CodeLoader(const ScaledMatrix& matrix, int first_row, int end_row, int expert)
      : matrix_(matrix),
        first_row_(first_row + threadIdx.x / SegmentedStage::kPacksPerRow),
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
  static constexpr int kRowsPerIteration = kSegmentedTile.threads() / SegmentedStage::kPacksPerRow;
  static constexpr int kIterations = kSegmentedTile.m / kRowsPerIteration;

  __device__ static uint4* destination(uint4* smem, int iteration) {
    return smem + swizzled<kTileKBytes>(threadIdx.x * kPackBytes) / kPackBytes +
           iteration * kSegmentedTile.threads();
  }
  __device__ bool is_nvfp4() const { return matrix_.dtype() == DType::kFloat4E2M1x2; }
  __device__ Row row_of(int iteration) const {
    return matrix_.codes_of(min(first_row_ + iteration * kRowsPerIteration, last_row_), expert_);
  }

  const ScaledMatrix& matrix_;
  int first_row_, last_row_, expert_;
  const std::byte* starts_[kIterations];
};

/// Computes a tile of any formats, in kSegmentedTile.
class SegmentedProduct {
 public:
  static constexpr TileConfig kTile = kSegmentedTile;
  static constexpr int kSmemBytes = kTile.stages * sizeof(SegmentedStage);
  using Warp = WarpTile<kTile>;

  explicit SegmentedProduct(const ScaledParams& p) : segments_(p) {}

  /// The whole CTA calls this. It returns the warp's accumulator.
  __device__ __forceinline__ Warp::Acc operator()(const ScaledInputs& p, const GroupTile& tile,
                                                  std::byte* smem) const {
    const int first_column = tile.column * kTile.n;
    const CodeLoader a(p.a, tile.first_row, tile.end_row, 0);
    const CodeLoader b(p.b, first_column, p.shape.n, tile.expert);
    const bool aligned = warp_uniform(a.is_aligned() && b.is_aligned());
    const ScaleRow<kTile> scales(p, tile);
    const int per_stage = segments_.per_stage();
    const unsigned packs = kPacksPerRow / per_stage, pack = threadIdx.x % kPacksPerRow;

    // Each iteration loads the segments from `next` on into one stage, and multiplies the other.
    SegmentedStage* write_stage = &warp_uniform_smem(*reinterpret_cast<SegmentedStage*>(smem));
    SegmentedStage* read_stage = write_stage + 1;
    const auto fill = [&](std::uint32_t next) {
      if (next >= segments_.count()) return;
      const auto [begin, end] = segments_[next + pack / packs];
      const std::uint32_t column = begin + pack % packs * kPackBytes;
      uint4* b_packs = write_stage->packs + kTile.m * kPacksPerRow;
      if (aligned && column % kPackBytes == 0 && column + kPackBytes <= end) {
        a.copy(write_stage->packs, column);
        b.copy(b_packs, column);
      } else {
        a.gather(write_stage->packs, column, end);
        b.gather(b_packs, column, end);
      }
      for (int i = 0; i < per_stage; ++i) {
        write_stage->scales[i][threadIdx.x] =
            scales.operand.scale(scales.row, segments_[next + i].begin);
      }
    };
    const auto swap_stages = [&] {
      cp_async_wait_all();
      __syncthreads();
      std::swap(write_stage, read_stage);
    };
    fill(0);
    swap_stages();

    Warp::Acc acc = {};
    const bool has_rows = tile.first_row + int(Warp::row()) < tile.end_row;
#pragma unroll 1
    for (std::uint32_t first = 0; first < segments_.count(); first += per_stage) {
      fill(first + per_stage);
#pragma unroll 1
      for (int i = 0; has_rows && i < per_stage && first + i < segments_.count(); ++i) {
        const auto partial = multiply(*read_stage, i * packs, packs, p.a.dtype(), p.b.dtype());
        acc = fma(partial, WarpScales<kTile>::read(read_stage->scales[i]).products(), acc);
      }
      swap_stages();
    }
    return acc;
  }

 private:
  static constexpr int kPacksPerRow = SegmentedStage::kPacksPerRow;

  /// The warp's product of the codes in `count` packs of each row.
  __device__ __forceinline__ static Warp::Acc multiply(const SegmentedStage& stage, int first,
                                                       int count, DType a_dtype, DType b_dtype) {
    static_assert(kTile.warp_m == 64 && kTile.warp_n == 32);
    Warp::Acc partial = {};
#pragma unroll 1
    for (int pack = first; pack < first + count; ++pack) {
      uint2 b[4];
      load_fragments(stage, kTile.m + Warp::column(), pack, b_dtype, b);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 a[4];
        load_fragments(stage, Warp::row() + 32 * half, pack, a_dtype, a);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mma_halves(partial.data + 32 * half + 4 * i, a[i / 4 * 2], a[i / 4 * 2 + 1], b[i % 4]);
        }
      }
    }
    return partial;
  }

  /// Loads one pack of each of 32 rows, as float16. A lane gets four values of every eighth row.
  __device__ __forceinline__ static void load_fragments(const SegmentedStage& stage,
                                                        unsigned first_row, unsigned pack,
                                                        DType dtype, uint2 (&halves)[4]) {
    const uint4 codes = ldmatrix_x4(smem_address(stage.packs) + first_row * kTileKBytes +
                                    (pack_offset<kTileKBytes>(lane_id(), 0) ^ pack * kPackBytes));
#pragma unroll
    for (int i = 0; i < 4; ++i) halves[i] = as_halves(dtype, (&codes.x)[i]);
  }

  Segmentation segments_;
};

}  // namespace spotweld::gemm::sm80
