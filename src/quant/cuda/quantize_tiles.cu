// Dynamic FP8 for blocks of several rows that fit in a team's registers, such as a weight's
// 128 x 128 or a small tensor. Each byte is read once.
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
  std::uint32_t rows;  ///< Of a tile.
  std::uint32_t rows_in_turn;
  FastDivmod packs_in_row;  ///< Of a tile.
  FastDivmod across, down;  ///< Tiles, in a matrix.
};

template <class T, int kPacks>
__global__ __maxnreg__(64) void tile_kernel(const __grid_constant__ TileParams params) {
  const QuantParams& p = params.quant;
  const Fp8Blocks& fp8 = p.encoded.fp8;
  pdl_launch_dependents();
  const auto tile = team_row<std::uint32_t>();
  if (tile >= params.tiles) return;
  TeamReducer team;
  const auto [strip, tile_across] = params.across(tile);
  const auto [matrix, tile_down] = params.down(strip);
  const auto matrix_rows = static_cast<std::uint32_t>(p.grid.extent[0]);
  const CompactRowIndex top = p.grid.locate(matrix * matrix_rows + tile_down * params.rows);
  const std::uint32_t rows = min(params.rows, matrix_rows - top.along[0]);

  // The team covers some whole rows of the tile in each turn, so a thread keeps to one column. One
  // that is outside the tile repeats another's work, so that nothing needs a test.
  const auto [down, pack] = params.packs_in_row(team.block() * blockDim.x + threadIdx.x);
  const auto width = static_cast<std::uint32_t>(p.grid.width);
  const std::uint32_t column = (tile_across * params.packs_in_row.divisor() + pack) * kPackSize<T>;
  const WholePack<T> where(min(column, width - kPackSize<T>), width);
  const auto row_in = [&](const Rows& operand, int turn) {
    Row row = operand[top];
    row.data += std::uint64_t{min(down + turn * params.rows_in_turn, rows - 1)} *
                static_cast<std::uint32_t>(operand.stride_bytes[0]);
    return row;
  };
  pdl_wait();

  Pack<T> packs[kPacks];
#pragma unroll
  for (int turn = 0; turn < kPacks; ++turn)
    packs[turn] = load_pack<T>(row_in(p.plain, turn), where);
  const auto maxima = Floats<kPacks>::from([&](int i) { return packs[i].largest_magnitude(); });
  const std::uint32_t scale = fp8.rule.code_for(team.largest_magnitude(maxima.largest()));
  const Divisor divisor = Divisor::of(fp8.rule.type.decode(scale));
  fp8.with_format([&](const Fp8Blocks& format) {
#pragma unroll
    for (int turn = 0; turn < kPacks; ++turn) {
      const Values<T> scaled = divide(packs[turn].widen(), divisor, format.reciprocal);
      PackCodes<T>::store(row_in(p.encoded.data, turn), where, fp8_codes<T>(scaled, format.dtype));
    }
  });
  if (team.block() == 0 && threadIdx.x == 0) {
    fp8.rule.type.store(fp8.scales_of(p.encoded.scale, top), tile_across, scale);
  }
}

}  // namespace

bool quantize_tiles_cuda(const QuantParams& p, const Queue& queue) {
  constexpr int kMaxPacks = 8;
  constexpr int kBlockThreads = 256;
  const Fp8Blocks& fp8 = p.encoded.fp8;
  const DType dtype = p.plain.first.dtype;
  const std::int64_t rows = fp8.whole_tensor ? p.grid.rows : fp8.rows;
  if (!takes_whole_packs(p.grid, dtype) || !takes_whole_packs(p.plain) ||
      !takes_whole_packs(p.encoded, dtype) || fp8.columns * size_of(dtype) % kPackBytes != 0 ||
      fp8.dtype == DType::kFloat8E4M3Fnuz || rows > p.grid.extent[0]) {
    return false;
  }
  const std::int64_t packs_in_row = packs_in(fp8.columns, dtype);
  const std::int64_t across = ceil_div(p.grid.width, fp8.columns);
  const std::int64_t down = ceil_div(p.grid.extent[0], rows);
  const std::int64_t tiles = p.grid.rows / p.grid.extent[0] * down * across;
  // A whole tensor spreads over a cluster. If that takes more turns, three launches are faster.
  const int each = fp8.whole_tensor ? 2 : kMaxPacks;
  const std::int64_t rows_in_turn = ceil_div(rows, each);
  const RowTeam team =
      RowTeam::covering(rows_in_turn * packs_in_row, 1, kBlockThreads, queue.cluster_blocks());
  if (team.packs != 1 || tiles >= (1 << 30)) return false;

  const TileParams params{p,
                          static_cast<std::uint32_t>(tiles),
                          static_cast<std::uint32_t>(rows),
                          static_cast<std::uint32_t>(rows_in_turn),
                          FastDivmod(packs_in_row),
                          FastDivmod(across),
                          FastDivmod(down)};
  with_dtype(dtype, [&]<class T> {
    launch(each == 2 ? tile_kernel<T, 2> : tile_kernel<T, kMaxPacks>, one_team_per_row(team, tiles),
           queue, params);
  });
  return true;
}

}  // namespace spotweld
