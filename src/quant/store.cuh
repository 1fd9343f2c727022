// The stores that a GPU row kernel ends with. A kernel makes one for its row. After
// wait_for_predecessor(), the whole team calls begin(), and then put() for each turn.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/access.cuh"
#include "gpu/team.cuh"
#include "quant/block_format.hpp"
#include "quant/encoded.hpp"

namespace spotweld::gpu {

/// The codes of one pack of T, the first in the lowest bits.
template <class T, class Format>
struct PackCodes {
  static constexpr int kBytes = kPackSize<T> * Format::kCodeBits / 8;
  static constexpr int kCodesPerByte = 8 / Format::kCodeBits;
  using Word = std::conditional_t<kBytes == 8, std::uint64_t,
                                  std::conditional_t<kBytes == 4, std::uint32_t, std::uint16_t>>;

  __device__ __forceinline__ static Word encode(const Values<T>& scaled) {
    Word codes = 0;
#pragma unroll
    for (int i = 0; i < kPackSize<T>; i += 2) {
      const Word pair = Format::kCodeBits == 8 ? encode_e4m3_pair(scaled[i], scaled[i + 1])
                                               : encode_e2m1_pair(scaled[i], scaled[i + 1]);
      codes |= pair << (i * Format::kCodeBits);
    }
    return codes;
  }

  template <class Where>
  __device__ __forceinline__ static void store(const Row& row, const Where& where, Word codes) {
    const auto first = where.column / kCodesPerByte;
    if (where.is_one_access(row, kBytes)) {
      *reinterpret_cast<Word*>(row.data + first) = codes;
      return;
    }
    for (int i = 0; i * kCodesPerByte < where.count(); ++i) {
      row.as<std::uint8_t>()[(first + i) * row.step] = codes >> (8 * i);
    }
  }

  template <class Where>
  __device__ __forceinline__ static Word load(const Row& row, const Where& where) {
    const auto first = where.column / kCodesPerByte;
    if (where.is_one_access(row, kBytes)) return *reinterpret_cast<const Word*>(row.data + first);
    Word codes = 0;
    for (int i = 0; i * kCodesPerByte < where.count(); ++i) {
      codes |= Word{row.as<std::uint8_t>()[(first + i) * row.step]} << (8 * i);
    }
    return codes;
  }
};

/// Rounds to T.
template <class T, template <class> class Where>
class PlainStore {
 public:
  static constexpr bool kQuantizes = false;

  __device__ PlainStore(const EncodedRows& out, const RowIndexOf<typename Where<T>::Int>& index)
      : row_(out.data[index]) {}

  __device__ void begin() const {}

  __device__ __forceinline__ void put(const Where<T>& where, const Values<T>& values) const {
    store(row_, where, values);
  }

  __device__ void finish() const {}

  /// The skew that aligns this store's packs.
  __device__ int skew() const { return Where<T>::skew_of(row_); }

 private:
  Row row_;
};

/// Rounds to T, then quantizes to MXFP8 or NVFP4. Neighbouring lanes share a block, and find its
/// maximum by shuffles. In a pack that the row ends in, the values past the end must be zero.
template <class T, template <class> class Where>
class BlockScaledStore {
  using Index = RowIndexOf<typename Where<T>::Int>;

 public:
  static constexpr bool kQuantizes = true;

  __device__ BlockScaledStore(const EncodedRows& out, const Index& index)
      : out_(out),
        index_(index),
        data_(out.data[index]),
        scales_(out.scales_of(out.scale, index)) {}

  /// Call before the first put(). It starts the load of the global scale.
  __device__ void begin() { global_scale_ = out_.load_global_scale(); }

  __device__ __forceinline__ void put(const Where<T>& where, const Values<T>& values) const {
    const Values<T> rounded = Pack<T>::narrow(values).widen();
    if (out_.encoding == Encoding::kNvfp4) {
      put_as<Nvfp4>(where, rounded);
    } else {
      put_as<Mxfp8>(where, rounded);
    }
  }

  /// Call once for each row.
  __device__ void finish() const { out_.clear_padding(index_, threadIdx.x, blockDim.x); }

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
      amax = Format::grow(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    }
    if (!where.inside) return;

    const std::uint32_t scale =
        out_.static_scale
            ? Format::static_scale_code(out_.scales_of(out_.static_scale, index_)[scale_at], amax)
            : Format::scale_code(amax, global_scale_);
    using Codes = PackCodes<T, Format>;
    const auto multiplier = Values<T>::all(Format::multiplier(scale, global_scale_));
    Codes::store(data_, where, Codes::encode(values * multiplier));
    if (threadIdx.x % kLanesPerBlock == 0) scales_[scale_at] = scale;
  }

  const EncodedRows& out_;
  Index index_;
  Row data_;
  std::uint8_t* scales_;
  float global_scale_ = 1;
};

/// Calls `run.operator()<Store>()` with the store that writes `out`.
template <class T, template <class> class Where, class Run>
void with_store(const EncodedRows& out, Run run) {
  if (out.encoding == Encoding::kPlain) return run.template operator()<PlainStore<T, Where>>();
  run.template operator()<BlockScaledStore<T, Where>>();
}

/// Whether `out` can be written at WholePack positions.
inline bool takes_whole_packs(const EncodedRows& out, DType dtype) {
  if (!out.data.compact() || !out.scale.compact() || !out.static_scale.compact()) return false;
  const int pack_size = kPackBytes / size_of(dtype);
  switch (out.encoding) {
    case Encoding::kMxfp8: return out.data.aligned_to(pack_size);
    case Encoding::kNvfp4: return out.data.aligned_to(pack_size / 2);
    default: return out.data.aligned_to(kPackBytes);
  }
}

}  // namespace spotweld::gpu
