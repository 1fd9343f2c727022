// Copies rows from anywhere in global memory into a swizzled tile in smem, with cp.async. This is
// how queries, pages of any size, and the ragged ends of a sequence reach the tensor cores.
//
// A row that is absent becomes zeros. Masking its score would not be enough, because a weight of 0
// times a NaN left in unused memory is NaN.
#pragma once

#include "attention/attention_params.hpp"
#include "gpu/fp8_halves.cuh"
#include "gpu/warp.cuh"

namespace spotweld::fmha {

/// The layout of kRows rows of kRowBytes in smem, which TMA, WGMMA and ldmatrix all take. It is a
/// row of boxes, each of which holds 128 or 64 bytes of every row. It must be aligned to 1024
/// bytes.
template <int kRows, int kRowBytes>
struct SwizzledTile {
  static constexpr int kBoxRowBytes = kRowBytes % 128 == 0 ? 128 : 64;
  static constexpr int kBoxPacks = kBoxRowBytes / gpu::kPackBytes;
  static constexpr int kBoxBytes = kRows * kBoxRowBytes, kBytes = kRows * kRowBytes;
  static constexpr int kPacks = kRowBytes / gpu::kPackBytes;

  __device__ __forceinline__ static unsigned offset(unsigned row, unsigned pack) {
    return pack / kBoxPacks * kBoxBytes +
           gpu::swizzled<kBoxRowBytes>(row * kBoxRowBytes + pack % kBoxPacks * gpu::kPackBytes);
  }

  /// Moves an address on by constant numbers of rows and packs, in at most one instruction. Within
  /// a box and a group of 8 rows, they must have no bit in common with those of the address.
  __device__ __forceinline__ static unsigned moved(unsigned address, int rows, int packs) {
    const unsigned step = offset(rows, packs);
    return (address ^ step % kBoxRowBytes) + step / kBoxRowBytes * kBoxRowBytes;
  }
};

/// Starts to copy kCount rows, at most 32, to the rows of a Tile from address `rows` on. Lane i
/// gives the address of row i % kCount, or null. A row has `bytes` bytes, and the rest of the
/// tile's is zeroed. With a kSpacing of 2 the packs go to every other place, for widen_codes(). The
/// whole warp must call this.
template <class Tile, int kCount, int kSpacing = 1, bool kStreamed = false>
__device__ __forceinline__ void gather_rows(unsigned rows, const std::byte* lane_row, int bytes) {
  constexpr int kLanes = Tile::kBoxPacks / kSpacing;
  const unsigned my_row = gpu::lane_id() / kLanes, my_pack = gpu::lane_id() % kLanes;
  // With a cache hint, ptxas 13.0 makes an illegal instruction of a cp.async whose target has a
  // uniform term. So this sum is an XOR, and the loop that is not unrolled has no hint.
  const unsigned offset = Tile::offset(my_row, my_pack * kSpacing);
  const unsigned target = kStreamed ? rows ^ offset : rows + offset;
  const int bytes_left = bytes - my_pack * gpu::kPackBytes;
  const auto copy = [&]<bool kMayBeAbsent>(int row, std::bool_constant<kMayBeAbsent>) {
    const auto source =
        __shfl_sync(gpu::kFullMask, reinterpret_cast<std::uintptr_t>(lane_row), row + my_row);
#pragma unroll
    for (int pack = 0; pack < Tile::kPacks / kSpacing; pack += kLanes) {
      gpu::cp_async_16_or_zeros<kStreamed && !kMayBeAbsent>(
          Tile::moved(target, row, pack * kSpacing),
          reinterpret_cast<const uint4*>(source) + my_pack + pack,
          !(kMayBeAbsent && source == 0) && pack * gpu::kPackBytes < bytes_left);
    }
  };
  if (__all_sync(gpu::kFullMask, lane_row != nullptr)) [[likely]] {
#pragma unroll
    for (int row = 0; row < kCount; row += gpu::kWarpSize / kLanes) copy(row, std::false_type{});
  } else {
#pragma unroll 1
    for (int row = 0; row < kCount; row += gpu::kWarpSize / kLanes) copy(row, std::true_type{});
  }
}

/// Converts eight E4M3 codes to a pack of T, which is exact.
template <class T>
__device__ __forceinline__ uint4 widen_pack(uint2 codes) {
  const uint2 first = gpu::e4m3_as_halves(codes.x), second = gpu::e4m3_as_halves(codes.y);
  const gpu::Pack<__half> halves{{first.x, first.y, second.x, second.y}};
  return std::is_same_v<T, __half> ? halves.bits : gpu::Pack<T>::narrow(halves.widen()).bits;
}

/// Converts the E4M3 codes that gather_rows() left in every other pack of a tile to T, in place.
/// Each lane converts the packs that it copied, so it need only have waited for its own copies.
template <class T, class Tile>
__device__ __forceinline__ void widen_codes(unsigned tile) {
  constexpr int kStepBytes = 8 * Tile::kBoxRowBytes;
  unsigned address = tile + Tile::offset(gpu::lane_id() / 4, gpu::lane_id() % 4 * 2);
#pragma unroll 1
  for (int done = 0; done < Tile::kBytes; done += 2 * kStepBytes, address += 2 * kStepBytes) {
    const uint4 codes[] = {gpu::load_shared_pack(address),
                           gpu::load_shared_pack(address + kStepBytes)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gpu::store_shared_pack(address + i * kStepBytes, widen_pack<T>({codes[i].x, codes[i].y}));
      gpu::store_shared_pack((address ^ gpu::kPackBytes) + i * kStepBytes,
                             widen_pack<T>({codes[i].z, codes[i].w}));
    }
  }
}

/// Where one key and its value are. The constructor starts to load the page id, and only address()
/// waits for it, so a kernel can look a tile up while it works on the one before.
class KeyLocation {
 public:
  KeyLocation() = default;

  /// The key is absent unless it is among the `visible` ones.
  __device__ __forceinline__ KeyLocation(const Params& p, const Sequence& sequence,
                                         KeyRange visible, int key) {
    if (!visible.contains(key)) return;
    if (!p.block_table) {
      token_ = sequence.first_key + key, outer_ = sequence.index;
      return;
    }
    const auto [column, place] = p.kv.page_size(key);
    const Row ids = p.block_table[sequence.index];
    // Widening an int32 id here would wait for its load, so the two words are kept apart.
    const bool is_int64 = ids.dtype == DType::kInt64;
    const unsigned* id = ids.as<unsigned>() + column * ids.step * (is_int64 ? 2 : 1);
    token_ = place, outer_ = id[0];
    if (is_int64) outer_high_ = id[1];
  }

  /// The key's index in the tensor or in its page, and its sequence or page. Unless is_present(),
  /// they may be anything.
  __device__ int token() const { return token_; }
  __device__ unsigned outer() const { return outer_; }

  /// False if the key is absent, or its page is outside the cache.
  __device__ __forceinline__ bool is_present(const Params& p) const {
    return token_ >= 0 && !has_bad_page(p);
  }

  /// The address of a head in the keys or the values, or null unless is_present().
  __device__ __forceinline__ const std::byte* address(const Params& p, const Rows& rows,
                                                      int kv_head) const {
    const RowIndex index{static_cast<unsigned>(kv_head), static_cast<unsigned>(token_), outer_};
    return is_present(p) ? rows[index].data : nullptr;
  }

  __device__ __forceinline__ void report_bad_page(const Params& p) const {
    if (token_ < 0 || !has_bad_page(p)) [[likely]]
      return;
    const std::int64_t page =
        p.block_table.first.dtype == DType::kInt64
            ? static_cast<std::int64_t>(std::uint64_t{outer_high_} << 32 | outer_)
            : static_cast<int>(outer_);
    p.faults.report({Fault::kPage, 0, p.kv.num_pages, page});
  }

 private:
  __device__ bool has_bad_page(const Params& p) const {
    return outer_ >= p.kv.num_pages || outer_high_ != 0;
  }

  int token_ = -1;
  unsigned outer_ = 0, outer_high_ = 0;
};

}  // namespace spotweld::fmha
