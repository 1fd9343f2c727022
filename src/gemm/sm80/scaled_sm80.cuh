// out = epilogue(a @ b^T) for quantized operands of any scheme and layout, grouped or not, with
// mma.sync, on SM80 and later.
//
// A CTA computes one tile, with E4m3Product if the formats allow, and otherwise with
// SegmentedProduct. The FP32 result passes through a staging tile to the Output, which rounds once.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>

#include "gemm/epilogue/staging_tile.cuh"
#include "gemm/scaled_kernels.cuh"
#include "gemm/schedule/group_order.cuh"
#include "gemm/schedule/tile_order.hpp"
#include "gemm/schedule/ungrouped_rows.cuh"
#include "gemm/sm80/e4m3_product.cuh"
#include "gemm/sm80/launch.cuh"
#include "gemm/sm80/segmented_product.cuh"

namespace spotweld::gemm::sm80 {

template <class Product, class Output>
struct ScaledKernelParams {
  ScaledInputs operands;
  Product product;
  TileOrder order;
  GroupOrder group_order;  ///< Replaces `order` in a grouped matmul.
  Output output;
  GroupOptions group_options;
};

/// Computes and stores the CTA's tile. In a grouped matmul the last CTAs may have none.
template <class Product, class Output>
__device__ __forceinline__ void compute_tile(const ScaledKernelParams<Product, Output>& p) {
  constexpr TileConfig kTile = Product::kTile;
  using Warp = WarpTile<kTile>;
  using Staging = StagingTile<kTile.n>;
  static_assert(kTile.m * kTile.n * sizeof(float) <= Product::kSmemBytes);
  extern __shared__ __align__(128) std::byte scaled_smem[];
  const GemmShape& shape = p.operands.shape;
  GroupTile tile;
  if (!p.group_order.groups) {
    const TileIndex index = p.order[blockIdx.x];
    const int first_row = index.row * kTile.m;
    tile = {first_row, min(first_row + kTile.m, int(shape.m)), index.column, 0};
  } else if (!GroupSearch().find(p.group_order, blockIdx.x, tile)) {
    return;
  }
  const typename Warp::Acc acc = tile.expert < 0 ? Warp::Acc::all(fill_value(tile.expert))
                                                 : p.product(p.operands, tile, scaled_smem);

  const Staging staging(scaled_smem);
  constexpr int kFragmentsN = kTile.warp_n / Staging::kFragmentColumns;
#pragma unroll
  for (int i = 0; i < Warp::kAccSize / 16; ++i) {
    staging.write(Warp::row() + i / kFragmentsN * kMmaRows,
                  Warp::column() + i % kFragmentsN * Staging::kFragmentColumns,
                  acc.template part<16>(i));
  }
  __syncthreads();
  const int iterations =
      Staging::template iterations<Output::kWidth>(tile.end_row - tile.first_row);
#pragma unroll 1
  for (int iteration = warp_id(); iteration < iterations; iteration += kTile.warps_per_slice()) {
    const auto at = Staging::template lane_coord<Output::kWidth>(iteration);
    p.output({tile.first_row, tile.end_row, shape.n}, tile.first_row + at.row,
             tile.column * kTile.n + at.column, staging.read(at));
  }
}

template <class Product, class Output>
__global__ void __launch_bounds__(Product::kTile.threads(), Product::kTile.ctas)
    scaled_kernel(const __grid_constant__ ScaledKernelParams<Product, Output> p) {
  constexpr int kWarps = Product::kTile.warps_per_slice();
  pdl_wait();
  compute_tile(p);
  if (Output::kPlain && p.group_order.groups) {
    check_groups_and_zero_ungrouped(p.group_options, p.group_order.groups, p.operands.shape,
                                    p.output.epilogue.out, kWarps);
  }
}

template <class Product, class Output>
void launch_product(const Product& product, const ScaledParams& p, const Output& output,
                    const Queue& queue) {
  constexpr TileConfig kTile = Product::kTile;
  static_assert(Product::kSmemBytes <= kPortableSmemBytes);
  constexpr int kBandTiles = kBandRows / kTile.m;
  const std::int64_t tiles_n = ceil_div(p.shape.n, kTile.n);
  const TileOrder order(max_tiles_m(p.shape.m, kTile.m, p.groups ? p.groups.count : 1), tiles_n,
                        kBandTiles);
  const GroupOrder group_order{static_cast<int>(p.shape.m), p.groups, FastDivmod(kTile.m),
                               FastDivmod(tiles_n), kBandTiles};
  launch(scaled_kernel<Product, Output>,
         {.grid = order.size(),
          .block = kTile.threads(),
          .smem_bytes = Product::kSmemBytes,
          .max_smem_bytes = Product::kSmemBytes},
         queue, {{p.shape, p.a, p.b}, product, order, group_order, output, p.group_options});
}

template <class Output>
void launch_e4m3(const ScaledParams& p, const Output& output, const Queue& queue) {
  // A functor gets the wide tiles too. There are fewer of them for its user to compile.
  constexpr bool kWide = !std::is_same_v<Output, DefaultOutput>;
  constexpr auto kTiles = kWide ? std::span<const TileConfig>(kWideE4m3Tiles) : kE4m3Tiles;
  const int tile =
      choose_tile(kTiles, Operands::kE4m3, model_of(queue), p.shape, 1, p.groups.count);
  with_index<kTiles.size()>(
      tile, [&]<int kIndex> { launch_product(E4m3Product<kWide, kIndex>(p), p, output, queue); });
}

}  // namespace spotweld::gemm::sm80

namespace spotweld::gemm {

template <class Output>
void scaled_sm80(const ScaledParams& p, const Output& output, const gpu::Queue& queue) {
  if (has_fast_formats(p)) return sm80::launch_e4m3(p, output, queue);
  sm80::launch_product(sm80::SegmentedProduct(p), p, output, queue);
}

}  // namespace spotweld::gemm
