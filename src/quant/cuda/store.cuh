// The stores with which GPU row kernels write a plain or quantized output. A store is the kernel's
// epilogue: it takes packs that are already rounded to the activation dtype, so a fused
// quantization gives the same bytes as the plain operator followed by quantize().
//
// A kernel constructs one store for its row, and every thread of the team then calls:
//
//   precompute(fragment, cold)   Optional, before pdl_wait(), if the kernel has registers to spare.
//                                `cold` says that the CTA is in the first wave.
//   begin(fragment)              After pdl_wait(). Loads the caller's scales.
//   put(where, pack)             Once for each of the thread's packs, even those outside the row.
//   finish(fragment, team)       Writes whatever had to wait for the last pack.
//
// A store's `Team` is the type that finish() needs, and skew() is the number of columns by which
// the kernel must shift its packs to the left.
#pragma once

#include <cstdint>
#include <tuple>

#include "gpu/rows/access.cuh"
#include "gpu/rows/team.cuh"
#include "quant/cuda/codes.cuh"
#include "quant/cuda/fp8_store.cuh"
#include "quant/encoded_rows.hpp"
#include "quant/formats/microscaled.hpp"

namespace spotweld::gpu {

/// Writes the packs unchanged.
template <class T, template <class> class Where>
class PlainStore {
 public:
  using Team = NoReducer;

  __device__ PlainStore(const EncodedRows& out, const RowIndexOf<typename Where<T>::Int>& index)
      : row_(out.data[index]) {}

  __device__ void precompute(const auto&, bool) const {}
  __device__ void begin(const auto&) const {}

  __device__ __forceinline__ void put(const Where<T>& where, const Pack<T>& pack) const {
    store(row_, where, pack);
  }

  __device__ void finish(const auto&, auto&) const {}

  /// The skew that makes the stores 16-byte aligned.
  __device__ int skew() const { return Where<T>::skew_of(row_); }

 private:
  Row row_;
};

/// Quantizes to MXFP8 or NVFP4. Adjacent lanes hold one quantization block, and reduce its amax
/// with shuffles. If the row ends inside a pack, the values past the end must be zero.
template <class T, template <class> class Where>
class BlockScaledStore {
  using Index = RowIndexOf<typename Where<T>::Int>;

 public:
  using Team = NoReducer;

  __device__ BlockScaledStore(const EncodedRows& out, const Index& index)
      : out_(out),
        index_(index),
        data_(out.data[index]),
        scales_(out.scales_of(out.scale, index)) {}

  __device__ void precompute(const auto&, bool) const {}
  __device__ void begin(const auto&) { global_scale_ = out_.load_global_scale(); }

  __device__ __forceinline__ void put(const Where<T>& where, const Pack<T>& pack) {
    if (out_.encoding == Encoding::kNvfp4) {
      // Dividing in begin() would stall the thread on the load of the global scale.
      if (where.index == 0) inverse_global_scale_ = 1 / global_scale_;
      put_as<Nvfp4>(where, pack, pack.amax_or_nan());
    } else {
      put_as<Mxfp8>(where, pack, pack.amax());
    }
  }

  __device__ void finish(const auto& fragment, auto&) const {
    if (fragment.starts_row()) out_.clear_padding(index_, threadIdx.x, blockDim.x);
  }

  /// Packs cannot be skewed, because each quantization block must start on a pack boundary.
  __device__ int skew() const { return 0; }

 private:
  template <class Format>
  __device__ __forceinline__ void put_as(const Where<T>& where, const Pack<T>& pack,
                                         float amax) const {
    constexpr int kLanesPerBlock = Format::kBlock / kPackSize<T>;
    static_assert(kLanesPerBlock <= RowTeam::kMinThreads);
    const auto scale_at = ScaleTiles::block_offset(where.column / Format::kBlock);

    if (!where.inside) amax = 0;
#pragma unroll
    for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
      amax = Format::update_amax(amax, __shfl_xor_sync(kFullMask, amax, distance));
    }
    if (!where.inside) return;

    const std::uint32_t scale =
        out_.static_scale
            ? Format::static_scale_code(out_.scales_of(out_.static_scale, index_)[scale_at], amax)
            : Format::scale_code(amax, global_scale_);
    using Codes = PackCodes<T, Format::kCodeBits>;
    const auto scaled =
        pack.widen() * Values<T>::all(Format::multiplier(scale, inverse_global_scale_));
    if constexpr (Format::kCodeBits == 4) {
      Codes::store(data_, where, encode_e2m1_pack(scaled));
    } else {
      Codes::store(data_, where, Codes::encode(scaled, encode_e4m3_pair));
    }
    if (threadIdx.x % kLanesPerBlock == 0) scales_[scale_at] = scale;
  }

  const EncodedRows& out_;
  Index index_;
  Row data_;
  std::uint8_t* scales_;
  float global_scale_ = 1;
  float inverse_global_scale_ = 1;
};

enum class StoreKind : std::uint8_t { kPlain, kBlockScaled, kFp8 };

/// The store of kind kStore, for a fragment of kPacks aligned packs.
template <StoreKind kStore, class T, int kPacks>
using StoreOf =
    std::tuple_element_t<static_cast<int>(kStore),
                         std::tuple<PlainStore<T, AlignedPackCoord>,
                                    BlockScaledStore<T, AlignedPackCoord>, Fp8Store<T, kPacks>>>;

/// True if `out` is compact and aligned enough to be accessed through AlignedPackCoord.
inline bool takes_aligned_packs(const EncodedRows& out, DType dtype) {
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
