// The quantized matmul on mma.sync, for any GPU since SM80 and operands of any scheme and layout.
//
// A block has a 128 x 128 tile of the output, and each of its eight warps 64 x 32 of that. The
// codes pass through two stages of shared memory as bytes, and become float16 in registers.
//
// K is cut into segments that each lie under one scale of every row. A line of a stage holds 1 to 8
// of them, padded with zeros, and their sums are scaled one by one. The order of all sums depends
// on K and the blocks alone, so a row has the same bits in any batch.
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

namespace spotweld::gemm::portable {

using namespace gpu;

inline constexpr int kSide = 128;
inline constexpr int kThreads = 2 * kSide;  // One for each line of a stage.
inline constexpr int kWarpRows = 64, kWarpColumns = 32;
inline constexpr int kPacksInLine = kStepBytes / kPackBytes;

using WarpTotals = Floats<kWarpRows * kWarpColumns / kWarpSize>;

/// The lines of `a` come first, and then those of `b`.
struct Stage {
  uint4 packs[kThreads * kPacksInLine];
  float scales[kPacksInLine][kThreads];
};

class Segmentation {
 public:
  struct Segment {
    std::uint32_t begin, end;
  };

  explicit Segmentation(const ScaledParams& p)
      : k_(p.shape.k),
        block_(
            std::max(std::min({p.a.block_columns.divisor(), p.b.block_columns.divisor(), k_}), 1U)),
        pieces_(ceil_div(block_, kStepBytes)),
        in_line_(has_usual_formats(p) ? 1
                                      : kStepBytes / std::bit_ceil(std::clamp<unsigned>(
                                                         block_, kPackBytes, kStepBytes))),
        count_(k_ / block_ * pieces_.divisor() + ceil_div(k_ % block_, kStepBytes)) {}

  __device__ int in_line() const { return in_line_; }
  __device__ std::uint32_t count() const { return count_; }

  /// Those past the last one are empty.
  __device__ Segment operator[](std::uint32_t index) const {
    if (index >= count_) return {0, 0};
    const auto [block, piece] = pieces_(index);
    const std::uint32_t begin = block * block_ + piece * kStepBytes;
    return {begin, min(min(begin + kStepBytes, (block + 1) * block_), k_)};
  }

  /// The same for has_usual_formats(), whose segments are all a step long.
  __device__ Segment step(std::uint32_t index) const {
    return {index * kStepBytes, min((index + 1) * kStepBytes, k_)};
  }

 private:
  std::uint32_t k_, block_;
  FastDivmod pieces_;  ///< Of a block.
  int in_line_;
  std::uint32_t count_;
};

template <class Output>
struct Params {
  GemmShape shape;
  ScaledMatrix a, b;
  Segmentation segments;
  TileOrder order;
  GroupOrder group_order;  ///< It takes the place of `order`, if it has groups.
  Output output;
  GroupRest rest;
};

/// A pack of E4M3 codes from the NVFP4 codes of a row.
__device__ __forceinline__ uint4 load_nvfp4(const Row& row, std::uint32_t column,
                                            std::uint32_t end) {
  using Codes = PackCodes<__half, 4>;
  const std::uint32_t low = Codes::load(row, AnyPack<__half>(column, end));
  const std::uint32_t high = Codes::load(row, AnyPack<__half>(column + 8, end));
  return {e2m1_as_e4m3(low), e2m1_as_e4m3(low >> 16), e2m1_as_e4m3(high), e2m1_as_e4m3(high >> 16)};
}

/// Fills one operand's lines of a stage. A thread has one pack of every 32nd line. The lines past
/// the last row repeat it, and make sums that are dropped.
template <bool kUsual>
class CodeLoader {
 public:
  __device__ CodeLoader(const ScaledMatrix& matrix, int first_row, int end_row, int expert)
      : matrix_(matrix),
        first_row_(first_row + threadIdx.x / kPacksInLine),
        last_row_(end_row - 1),
        expert_(expert) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      starts_[turn] = static_cast<const std::byte*>(computed_now(row_of(turn).data));
    }
  }

  __device__ bool has_packs() const {
    return matrix_.codes.aligned_to(kPackBytes) && matrix_.expert_code_bytes % kPackBytes == 0 &&
           !is_nvfp4();
  }

  /// If it has packs, and there is a whole one at the column.
  __device__ __forceinline__ void copy(uint4* lines, std::uint32_t column) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      cp_async_16(place(lines, turn), starts_[turn] + column);
    }
  }

  /// With zeros from `end` on.
  __device__ __forceinline__ void gather(uint4* lines, std::uint32_t column,
                                         std::uint32_t end) const {
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      *place(lines, turn) =
          is_nvfp4()
              ? load_nvfp4(row_of(turn), column, end)
              : load_pack<std::uint8_t>(row_of(turn), AnyPack<std::uint8_t>(column, end)).bits;
    }
  }

 private:
  static constexpr int kLinesInTurn = kThreads / kPacksInLine;
  static constexpr int kTurns = kSide / kLinesInTurn;

  __device__ static uint4* place(uint4* lines, int turn) {
    return lines + swizzled<kStepBytes>(threadIdx.x * kPackBytes) / kPackBytes + turn * kThreads;
  }
  __device__ bool is_nvfp4() const { return !kUsual && matrix_.dtype() == DType::kFloat4E2M1x2; }
  __device__ Row row_of(int turn) const {
    return matrix_.codes_of(min(first_row_ + turn * kLinesInTurn, last_row_), expert_);
  }

  const ScaledMatrix& matrix_;
  int first_row_, last_row_, expert_;
  const std::byte* starts_[kTurns];
};

/// A warp's part of the tile.
template <bool kUsual>
class WarpTile {
 public:
  WarpTotals totals = {};

  __device__ static unsigned row() { return warp_id() / 4 * kWarpRows; }
  __device__ static unsigned column() { return warp_id() % 4 * kWarpColumns; }

  /// Adds one of the `in_line` segments of a stage. `meanwhile(pack)` comes between its packs.
  template <class Meanwhile>
  __device__ __forceinline__ void add(const Stage& stage, int segment, int in_line, DType a_dtype,
                                      DType b_dtype, Meanwhile meanwhile) {
    WarpTotals sums = {};
    const int packs = kPacksInLine / in_line;
    const unsigned a_line = line_of(stage, row()), b_line = line_of(stage, kSide + column());
#pragma unroll(kUsual ? kPacksInLine : 1)
    for (int pack = segment * packs; pack < (segment + 1) * packs; ++pack) {
      uint2 b[4];
      load_lines(b_line ^ pack * kPackBytes, b_dtype, b);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 a[4];
        load_lines((a_line ^ pack * kPackBytes) + 32 * half * kStepBytes, a_dtype, a);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mma_halves(sums.data + 32 * half + 4 * i, a[i / 4 * 2], a[i / 4 * 2 + 1], b[i % 4]);
        }
      }
      meanwhile(pack);
    }
    const float* rows = stage.scales[segment] + row() + lane_id() / 4;
    const float* columns = stage.scales[segment] + kSide + column() + lane_id() % 4 * 2;
    const auto factors = WarpTotals::from([&](int i) {
      return rows[i / 16 * kMmaRows + i / 2 % 2 * 8] * columns[i / 4 % 4 * kMmaColumns + i % 2];
    });
    totals = fma(sums, factors, totals);
  }

 private:
  /// The address of the first pack of this lane's line among the 32 from `first`. Under the
  /// swizzle, that of another pack is an exclusive or away.
  __device__ __forceinline__ static unsigned line_of(const Stage& stage, unsigned first) {
    return smem_address(stage.packs) + swizzled<kStepBytes>((first + lane_id()) * kStepBytes);
  }

  /// A pack of 32 lines. A lane gets four values of every eighth.
  __device__ __forceinline__ static void load_lines(unsigned address, DType dtype,
                                                    uint2 (&halves)[4]) {
    const uint4 codes = ldmatrix_x4(address);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves[i] = kUsual ? e4m3_as_halves((&codes.x)[i]) : as_halves(dtype, (&codes.x)[i]);
    }
  }
};

template <bool kUsual, class Output>
__device__ __forceinline__ WarpTotals multiply(const Params<Output>& p, const GroupTile& tile,
                                               Stage* stages) {
  const int first_column = tile.column * kSide;
  const CodeLoader<kUsual> a(p.a, tile.first_row, tile.end_row, 0);
  const CodeLoader<kUsual> b(p.b, first_column, p.shape.n, tile.expert);
  const bool have_packs = pinned(a.has_packs() && b.has_packs());
  const bool of_a = threadIdx.x < kSide;
  const ScaledMatrix& operand = of_a ? p.a : p.b;
  const Row scales =
      of_a ? p.a.scales_of(min(tile.first_row + int(threadIdx.x), tile.end_row - 1))
           : p.b.scales_of(min(first_column + int(threadIdx.x) - kSide, int(p.shape.n) - 1),
                           tile.expert);
  const int in_line = kUsual ? 1 : p.segments.in_line();
  const unsigned packs = kPacksInLine / in_line, pack = threadIdx.x % kPacksInLine;

  // A round fills one stage with the segments from `next` on, and multiplies the other.
  Stage *filled = stages, *full = stages + 1;
  std::uint32_t scale_code = 0;
  const auto b_lines = [&] { return filled->packs + kSide * kPacksInLine; };
  const auto fill = [&](std::uint32_t next) {
    if (next >= p.segments.count()) return;
    const auto [begin, end] = kUsual ? p.segments.step(next) : p.segments[next + pack / packs];
    const std::uint32_t column = begin + pack % packs * kPackBytes;
    if (have_packs && column % kPackBytes == 0 && column + kPackBytes <= end) {
      a.copy(filled->packs, column);
      b.copy(b_lines(), column);
    } else {
      a.gather(filled->packs, column, end);
      b.gather(b_lines(), column, end);
    }
    if (kUsual) scale_code = operand.scale_code(scales, begin);
    for (int i = 0; !kUsual && i < in_line; ++i) {
      filled->scales[i][threadIdx.x] = operand.scale(scales, p.segments[next + i].begin);
    }
  };
  const auto end_round = [&] {
    if (kUsual) filled->scales[0][threadIdx.x] = operand.scale_of(scale_code);
    cp_async_wait_all();
    __syncthreads();
    std::swap(filled, full);
  };
  fill(0);
  end_round();

  WarpTile<kUsual> mine;
  std::uint32_t next = in_line;
  if (kUsual && have_packs && tile.end_row - tile.first_row > kWarpRows) {
    // The copies of whole steps need no branch, so they can go among the multiplying.
#pragma unroll 1
    for (; next < p.shape.k / kStepBytes; ++next) {
      scale_code = operand.scale_code(scales, next * kStepBytes);
      const std::uint32_t column = next * kStepBytes + pack * kPackBytes;
      mine.add(*full, 0, 1, p.a.dtype(), p.b.dtype(), [&](int done) {
        if (done == 0) a.copy(filled->packs, column);
        if (done == 1) b.copy(b_lines(), column);
      });
      end_round();
    }
  }
  const bool has_rows = tile.first_row + int(mine.row()) < tile.end_row;
#pragma unroll 1
  for (; next < p.segments.count() + in_line; next += in_line) {
    fill(next);
#pragma unroll 1
    for (int i = 0; has_rows && i < in_line && next - in_line + i < p.segments.count(); ++i) {
      mine.add(*full, i, in_line, p.a.dtype(), p.b.dtype(), [](int) {});
    }
    end_round();
  }
  return mine.totals;
}

/// The block's tile, if it has one.
template <bool kUsual, class Output>
__device__ __forceinline__ void compute_tile(const Params<Output>& p) {
  extern __shared__ __align__(1024) Stage stages[];
  GroupTile tile;
  if (!p.group_order.groups) {
    const TileIndex index = p.order[blockIdx.x];
    const int first_row = index.row * kSide;
    tile = {first_row, min(first_row + kSide, int(p.shape.m)), index.column, 0};
  } else if (!GroupSearch().find(p.group_order, blockIdx.x, tile)) {
    return;
  }
  const WarpTotals totals = tile.expert < 0 ? WarpTotals::all(product_without(tile.expert))
                                            : multiply<kUsual>(p, tile, &pinned_shared(*stages));

  const StagingTile<kSide> sheet(stages);
#pragma unroll
  for (int strip = 0; strip < kWarpRows / kMmaRows; ++strip) {
    sheet.write(WarpTile<kUsual>::row() + strip * kMmaRows, WarpTile<kUsual>::column(),
                totals.part<16>(strip));
  }
  __syncthreads();
  const int turns = sheet.turns<Output::kWidth>(tile.end_row - tile.first_row);
#pragma unroll 1
  for (int turn = warp_id(); turn < turns; turn += kThreads / kWarpSize) {
    const auto spot = sheet.spot<Output::kWidth>(turn);
    p.output({tile.first_row, tile.end_row, p.shape.n}, tile.first_row + spot.row,
             tile.column * kSide + spot.column, sheet.read(spot));
  }
}

/// `kUsual` promises has_usual_formats().
template <bool kUsual, class Output>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Params<Output> p) {
  pdl_wait();
  compute_tile<kUsual>(p);
  if (Output::kPlain && p.group_order.groups) {
    check_groups_and_zero_the_rest(p.rest, p.group_order.groups, p.shape, p.output.epilogue.out,
                                   kThreads / kWarpSize);
  }
}

}  // namespace spotweld::gemm::portable

namespace spotweld::gemm {

template <class Output>
void scaled_sm80(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  using namespace portable;
  constexpr int kBandTiles = 16;
  const std::int64_t across = ceil_div(p.shape.n, kSide);
  const TileOrder order(most_tiles_down(p.shape.m, kSide, p.groups ? p.groups.count : 1), across,
                        kBandTiles);
  const GroupOrder group_order{p.groups, static_cast<int>(p.shape.m), FastDivmod(kSide),
                               FastDivmod(across), kBandTiles};
  gpu::launch(has_usual_formats(p) ? kernel<true, Output> : kernel<false, Output>,
              {.grid = order.size(), .block = kThreads, .shared_bytes = 2 * sizeof(Stage)}, queue,
              {p.shape, p.a, p.b, Segmentation(p), order, group_order, output, p.rest});
}

}  // namespace spotweld::gemm
