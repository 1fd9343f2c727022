// A tile of a @ b^T for E4M3 operands whose scales are constant within each 128 columns.
//
// Each k-tile gets a fresh partial accumulator, which is scaled and added to the total in FP32.
// That also bounds the error of FP8 tensor cores, whose own sums are narrower. The order of the
// additions depends only on K, so every tile gives the same bits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gemm/sm80/scales.cuh"
#include "gpu/mma_e4m3.cuh"

namespace spotweld::gemm::sm80 {

/// What a ScaleCopier needs to know of both operands.
struct ScaleFormats {
  explicit ScaleFormats(const ScaledParams& p)
      : block_k_tiles(std::min(p.a.block_columns.divisor(), p.b.block_columns.divisor()) /
                      kGroupColumns),
        last_block(p.shape.k == 0 ? 0 : block_k_tiles((p.shape.k - 1) / kGroupColumns).quotient),
        are_float32(p.a.scales.first.dtype == DType::kFloat32 &&
                    p.b.scales.first.dtype == DType::kFloat32) {}

  FastDivmod block_k_tiles;
  std::uint32_t last_block;
  bool are_float32;
};

/// Copies a thread's scale for each k-tile in turn. FP32 scales come by cp.async. Others need
/// converting, so their codes are read a k-tile earlier. K must not be zero.
template <TileConfig kTile>
class ScaleCopier {
 public:
  static constexpr int kStageScales = kTile.m + kTile.n;

  __device__ ScaleCopier(const ScaleFormats& formats, const ScaledInputs& p, const GroupTile& tile)
      : formats_(formats), p_(p) {
    const ScaleRow<kTile> source(p, tile);
    const bool spans_k = source.operand.block_columns.divisor() >= p.shape.k;
    start_ = source.row.data;
    stride_bytes_ = spans_k ? 0 : source.row.step * size_of(source.row.dtype);
    code_ = formats.are_float32 ? 0 : code_of(0);
  }

  __device__ __forceinline__ void load(float* scales, std::uint32_t k_tile) {
    const bool has_row = kStageScales == kTile.threads() || threadIdx.x < kStageScales;
    if (formats_.are_float32) return cp_async_4_if(has_row, scales + threadIdx.x, address(k_tile));
    if (has_row) scales[threadIdx.x] = type().decode(code_);
    code_ = code_of(k_tile + 1);
  }

 private:
  __device__ ScaleType type() const {
    return {threadIdx.x < kTile.m ? p_.a.scales.first.dtype : p_.b.scales.first.dtype};
  }
  __device__ std::byte* address(std::uint32_t k_tile) const {
    return start_ +
           min(formats_.block_k_tiles(k_tile).quotient, formats_.last_block) * stride_bytes_;
  }
  __device__ std::uint32_t code_of(std::uint32_t k_tile) const {
    return type().load({.data = address(k_tile)}, 0);
  }

  const ScaleFormats& formats_;
  const ScaledInputs& p_;
  std::byte* start_;
  std::int64_t stride_bytes_;
  std::uint32_t code_;
};

/// The `product` of mainloop(). Each stage has a slot for its k-tile's scales.
template <TileConfig kTile>
struct ScaledSum {
  using Slot = float[ScaleCopier<kTile>::kStageScales];

  ScaleCopier<kTile> loader;
  Slot* slots;
  bool shares_column_scale;  ///< All of a warp's columns lie in one block.
  typename WarpTile<kTile>::Acc acc = {}, partial = {};

  __device__ __forceinline__ void add(const Fragments<kTile>& fragments) {
    fragments.multiply(partial, [](float* sum, uint4 a, uint2 b) { mma_e4m3(sum, a, b); });
  }
  __device__ __forceinline__ void load(int stage, std::uint32_t k_tile) {
    loader.load(slots[stage], k_tile);
  }
  __device__ __forceinline__ void end_k_tile(int stage) {
    auto scales = WarpScales<kTile>::read(slots[stage]);
    if (shares_column_scale) {
      // The bits are the same, but there is only one product to compute for each row.
      scales.columns = decltype(scales.columns)::all(scales.columns[0]);
      acc = fma(partial, scales.products(), acc);
    } else {
      // These fences keep the compiler from merging the two branches.
      materialize(scales.columns.data[1]);
      acc = fma(partial, scales.products(), acc);
      materialize(acc.data[0]);
    }
    partial = {};
  }
};

/// Computes a tile of operands that has_fast_formats(). It is given by its index, because nvcc
/// cannot launch a kernel that has a struct among its template arguments.
template <bool kWide, int kIndex>
struct E4m3Product {
  static constexpr TileConfig kTile = (kWide ? kWideE4m3Tiles : kE4m3Tiles)[kIndex];
  static_assert(kTile.k_bytes == kGroupColumns && kTile.slices == 1);
  using Slot = typename ScaledSum<kTile>::Slot;
  static constexpr int kCodeBytes = kTile.pipeline_bytes();
  static constexpr int kSmemBytes = kCodeBytes + kTile.stages * sizeof(Slot);

  explicit E4m3Product(const ScaledParams& p) : formats(p) {}

  /// The whole CTA calls this. It returns the warp's accumulator.
  __device__ __forceinline__ typename WarpTile<kTile>::Acc operator()(const ScaledInputs& p,
                                                                      const GroupTile& tile,
                                                                      std::byte* smem) const {
    if (p.shape.k == 0) return {};
    const Matrix expert{p.b.codes_of(0, tile.expert), p.b.codes.stride_bytes};
    const TileLoader<kTile, kTile.m, std::uint8_t> a(p.a.codes, tile.first_row, tile.end_row);
    const TileLoader<kTile, kTile.n, std::uint8_t> b(expert, tile.column * kTile.n, p.shape.n);
    ScaledSum<kTile> sum{{formats, p, tile},
                         reinterpret_cast<Slot*>(smem + kCodeBytes),
                         p.b.block_rows.divisor() % kTile.warp_n == 0};
    mainloop<kTile, std::uint8_t>(a, b, p.shape.k, smem, sum);
    __syncthreads();  // The caller reuses the smem.
    return sum.acc;
  }

  ScaleFormats formats;
};

}  // namespace spotweld::gemm::sm80
