// Dynamic FP8 quantization in one launch, for blocks that span rows, such as the 128 x 128 blocks
// of a weight or the whole of a small tensor. Such a block is called a tile here.
//
// One team, which may be a cluster, loads a tile into registers, reduces its amax, and writes its
// codes and its scale, so each byte is read once. On an H100 a tile can hold about 1 MB of input,
// or 256 KB if it is the whole tensor. Without clusters the limits are a sixteenth of that.
#include <algorithm>
#include <cstdint>

#include "quant/cuda/store.cuh"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

struct TileParams {
  QuantParams quant;
  std::uint32_t tiles;
  std::uint32_t rows;                  ///< The height of a tile.
  std::uint32_t rows_per_iter;         ///< The rows that a team loads in one iteration.
  FastDivmod packs_per_row;            ///< The width of a tile, in packs.
  FastDivmod column_tiles, row_tiles;  ///< Tiles along a matrix's width and height.
};

template <class T, int kPacks>
__global__ __maxnreg__(64) void quantize_tile_kernel(const __grid_constant__ TileParams params) {
  const QuantParams& p = params.quant;
  const Fp8Blocks& fp8 = p.encoded.fp8;
  pdl_launch_dependents();
  const auto tile = team_row<std::uint32_t>();
  if (tile >= params.tiles) return;
  TeamReducer team;
  const auto [global_tile_row, tile_column] = params.column_tiles(tile);
  const auto [matrix, tile_row] = params.row_tiles(global_tile_row);
  const auto matrix_rows = static_cast<std::uint32_t>(p.grid.extent[0]);
  const CompactRowIndex top = p.grid.locate(matrix * matrix_rows + tile_row * params.rows);
  const std::uint32_t rows = min(params.rows, matrix_rows - top.along[0]);

  // In each iteration the team covers whole rows of the tile, so a thread stays in one column. A
  // thread that falls outside the tile is clamped to its edge and repeats another thread's work,
  // which avoids all bounds checks.
  const auto [first_row, pack] = params.packs_per_row(team.cta_rank() * blockDim.x + threadIdx.x);
  const auto width = static_cast<std::uint32_t>(p.grid.width);
  const std::uint32_t column = (tile_column * params.packs_per_row.divisor() + pack) * kPackSize<T>;
  const AlignedPackCoord<T> where(min(column, width - kPackSize<T>), width);
  const auto row_in = [&](const Rows& operand, int iter) {
    Row row = operand[top];
    row.data += std::uint64_t{min(first_row + iter * params.rows_per_iter, rows - 1)} *
                static_cast<std::uint32_t>(operand.stride_bytes[0]);
    return row;
  };
  pdl_wait();

  Pack<T> packs[kPacks];
#pragma unroll
  for (int iter = 0; iter < kPacks; ++iter) {
    packs[iter] = load_pack<T>(row_in(p.plain, iter), where);
  }
  const auto pack_amax = Floats<kPacks>::from([&](int i) { return packs[i].amax(); });
  const std::uint32_t scale = fp8.rule.code_for(team.amax(pack_amax.largest()));
  const Divisor divisor = Divisor::of(fp8.rule.type.decode(scale));
  fp8.with_format([&](const Fp8Blocks& format) {
#pragma unroll
    for (int iter = 0; iter < kPacks; ++iter) {
      const Values<T> scaled = divide(packs[iter].widen(), divisor, format.reciprocal);
      PackCodes<T>::store(row_in(p.encoded.data, iter), where, fp8_codes<T>(scaled, format.dtype));
    }
  });
  if (team.cta_rank() == 0 && threadIdx.x == 0) {
    fp8.rule.type.store(fp8.scales_of(p.encoded.scale, top), tile_column, scale);
  }
}

}  // namespace

bool quantize_tiles_cuda(const QuantParams& p, const Queue& queue) {
  constexpr int kMaxPacks = 8;
  constexpr int kCtaThreads = 256;
  const Fp8Blocks& fp8 = p.encoded.fp8;
  const DType dtype = p.plain.first.dtype;
  const std::int64_t rows = fp8.per_tensor ? p.grid.rows : fp8.rows;
  if (!takes_aligned_packs(p.grid, dtype) || !takes_aligned_packs(p.plain) ||
      !takes_aligned_packs(p.encoded, dtype) || fp8.columns * size_of(dtype) % kPackBytes != 0 ||
      fp8.dtype == DType::kFloat8E4M3Fnuz || rows > p.grid.extent[0]) {
    return false;
  }
  const std::int64_t packs_per_row = packs_in(fp8.columns, dtype);
  const std::int64_t column_tiles = ceil_div(p.grid.width, fp8.columns);
  const std::int64_t row_tiles = ceil_div(p.grid.extent[0], rows);
  const std::int64_t tiles = p.grid.rows / p.grid.extent[0] * row_tiles * column_tiles;
  // A per-tensor tile gets only two packs per thread. For a tensor that would need more, the
  // three-launch path is faster.
  const int packs_per_thread = fp8.per_tensor ? 2 : kMaxPacks;
  const std::int64_t rows_per_iter = ceil_div(rows, packs_per_thread);
  const RowTeam team =
      RowTeam::covering(rows_per_iter * packs_per_row, 1, kCtaThreads, queue.max_cluster_size());
  if (team.packs != 1 || tiles >= (1 << 30)) return false;

  const TileParams params{p,
                          static_cast<std::uint32_t>(tiles),
                          static_cast<std::uint32_t>(rows),
                          static_cast<std::uint32_t>(rows_per_iter),
                          FastDivmod(packs_per_row),
                          FastDivmod(column_tiles),
                          FastDivmod(row_tiles)};
  with_dtype(dtype, [&]<class T> {
    launch(packs_per_thread == 2 ? quantize_tile_kernel<T, 2> : quantize_tile_kernel<T, kMaxPacks>,
           one_team_per_row(team, tiles), queue, params);
  });
  return true;
}

}  // namespace spotweld
