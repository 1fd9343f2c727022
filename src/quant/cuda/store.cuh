// The stores that a GPU row kernel ends with. A kernel makes one for its row. After
// pdl_wait(), the whole team calls begin(), put() for each turn, and finish(). Before
// it, a kernel with registers to spare calls look_ahead(), and says whether the caches are cold.
#pragma once

#include <cstdint>
#include <tuple>

#include "gpu/rows/access.cuh"
#include "gpu/rows/team.cuh"
#include "quant/cuda/codes.cuh"
#include "quant/cuda/fp8_store.cuh"
#include "quant/encoded.hpp"
#include "quant/formats/microscaled.hpp"

namespace spotweld::gpu {

template <class T, template <class> class Where>
class PlainStore {
 public:
  using Team = LoneSegment;

  __device__ PlainStore(const EncodedRows& out, const RowIndexOf<typename Where<T>::Int>& index)
      : row_(out.data[index]) {}

  __device__ void look_ahead(const auto&, bool) const {}
  __device__ void begin(const auto&) const {}

  __device__ __forceinline__ void put(const Where<T>& where, const Pack<T>& pack) const {
    store(row_, where, pack);
  }

  __device__ void finish(const auto&, auto&) const {}

  /// The skew that aligns this store's packs.
  __device__ int skew() const { return Where<T>::skew_of(row_); }

 private:
  Row row_;
};

/// Quantizes to MXFP8 or NVFP4. Neighbouring lanes share a block, and find its
/// maximum by shuffles. In a pack that the row ends in, the values past the end must be zero.
template <class T, template <class> class Where>
class BlockScaledStore {
  using Index = RowIndexOf<typename Where<T>::Int>;

 public:
  using Team = LoneSegment;

  __device__ BlockScaledStore(const EncodedRows& out, const Index& index)
      : out_(out),
        index_(index),
        data_(out.data[index]),
        scales_(out.scales_of(out.scale, index)) {}

  __device__ void look_ahead(const auto&, bool) const {}
  __device__ void begin(const auto&) { global_scale_ = out_.load_global_scale(); }

  __device__ __forceinline__ void put(const Where<T>& where, const Pack<T>& pack) const {
    const Values<T> values = pack.widen();
    if (out_.encoding == Encoding::kNvfp4) {
      put_as<Nvfp4>(where, values);
    } else {
      put_as<Mxfp8>(where, values);
    }
  }

  __device__ void finish(const auto& mine, auto&) const {
    if (mine.starts_row()) out_.clear_padding(index_, threadIdx.x, blockDim.x);
  }

  /// A block must start with a pack.
  __device__ int skew() const { return 0; }

 private:
  template <class Format>
  __device__ __forceinline__ void put_as(const Where<T>& where, const Values<T>& values) const {
    constexpr int kLanesPerBlock = Format::kBlock / kPackSize<T>;
    static_assert(kLanesPerBlock <= RowTeam::kMinThreads);
    const auto scale_at = ScaleTiles::block_offset(where.column / Format::kBlock);

    float amax = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) amax = Format::grow(amax, values[i]);
    if (!where.inside) amax = 0;
#pragma unroll
    for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
      amax = Format::grow(amax, __shfl_xor_sync(kFullMask, amax, distance));
    }
    if (!where.inside) return;

    const std::uint32_t scale =
        out_.static_scale
            ? Format::static_scale_code(out_.scales_of(out_.static_scale, index_)[scale_at], amax)
            : Format::scale_code(amax, global_scale_);
    using Codes = PackCodes<T, Format::kCodeBits>;
    constexpr auto kEncode = Format::kCodeBits == 8 ? encode_e4m3_pair : encode_e2m1_pair;
    const auto multiplier = Values<T>::all(Format::multiplier(scale, global_scale_));
    Codes::store(data_, where, Codes::encode(values * multiplier, kEncode));
    if (threadIdx.x % kLanesPerBlock == 0) scales_[scale_at] = scale;
  }

  const EncodedRows& out_;
  Index index_;
  Row data_;
  std::uint8_t* scales_;
  float global_scale_ = 1;
};

enum class StoreFamily : std::uint8_t { kPlain, kBlockScaled, kFp8 };

/// The family's store for a fragment of whole packs.
template <StoreFamily kFamily, class T, int kPacks>
using StoreOf = std::tuple_element_t<
    static_cast<int>(kFamily),
    std::tuple<PlainStore<T, WholePack>, BlockScaledStore<T, WholePack>, Fp8Store<T, kPacks>>>;

/// Whether `out` can be written at WholePack positions.
inline bool takes_whole_packs(const EncodedRows& out, DType dtype) {
  if (!out.data.compact() || !out.scale.compact() || !out.static_scale.compact()) return false;
  const int pack_size = kPackBytes / size_of(dtype);
  switch (out.encoding) {
    case Encoding::kFp8:
    case Encoding::kMxfp8: return out.data.aligned_to(pack_size);
    case Encoding::kUnswizzledNvfp4:
    case Encoding::kNvfp4: return out.data.aligned_to(pack_size / 2);
    default: return out.data.aligned_to(kPackBytes);
  }
}

}  // namespace spotweld::gpu
