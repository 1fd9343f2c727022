// dequantize: out = code * scale, divided by the global scale for NVFP4. The result is computed in
// FP32 and then rounded to the output dtype.
//
// Each row is cut into segments with one team per segment. A thread issues the loads of the codes
// and scales of all its packs before it decodes the first, which keeps them in flight together.
#include <cstdint>
#include <type_traits>

#include "gpu/ptx.cuh"
#include "gpu/rows/segments.cuh"
#include "quant/cuda/store.cuh"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kPacks = 4;  // Packs per thread.

struct DequantizeParams {
  QuantParams quant;
  Segments segments;
};

/// Loads the scales of an MXFP8 or NVFP4 row, and decodes its packs.
template <class T, template <class> class Where, class Format, bool kSwizzled = true>
class BlockScaledRow {
 public:
  using Codes = PackCodes<T, Format::kCodeBits>;

  __device__ BlockScaledRow(const EncodedRows& in, const auto& index)
      : scales_(in, index), global_scale_(in.load_global_scale()) {}

  __device__ std::uint32_t load_scale(const Where<T>& where) const {
    return scales_[where.column / Format::kBlock];
  }

  __device__ Values<T> decode(const Where<T>&, Codes::Word codes, std::uint32_t scale) const {
    const typename Format::Decoder decoder(scale, global_scale_);
    return Values<T>::from([&](int i) { return decoder(codes >> (i * Format::kCodeBits)); });
  }

 private:
  BlockScales<kSwizzled> scales_;
  float global_scale_;
};

/// Loads the scales of an FP8 row, and decodes its packs. The launcher uses AlignedPackCoord only
/// if every pack lies under a single scale. Any other pack may straddle blocks, so decode() loads a
/// scale for each of its elements.
template <class T, template <class> class Where>
class Fp8Row {
  static constexpr bool kAligned = std::is_same_v<Where<T>, AlignedPackCoord<T>>;

 public:
  using Codes = PackCodes<T>;

  __device__ Fp8Row(const EncodedRows& in, const auto& index)
      : fp8_(in.fp8), scales_(fp8_.scales_of(in.scale, index)) {}

  __device__ std::uint32_t load_scale(const Where<T>& where) const {
    return kAligned ? fp8_.rule.type.load(scales_, fp8_.columns_divmod(where.column).quotient) : 0;
  }

  __device__ Values<T> decode(const Where<T>& where, Codes::Word codes, std::uint32_t scale) const {
    const auto as = [&](DType dtype) {
      return Values<T>::from([&](int i) { return decode_fp8(dtype, codes >> (8 * i) & 0xFF); });
    };
    const Values<T> values = fp8_.dtype == DType::kFloat8E4M3   ? as(DType::kFloat8E4M3)
                             : fp8_.dtype == DType::kFloat8E5M2 ? as(DType::kFloat8E5M2)
                                                                : as(DType::kFloat8E4M3Fnuz);
    return values * (kAligned ? values.all(fp8_.rule.type.decode(scale)) : scales_of(where));
  }

 private:
  __device__ Values<T> scales_of(const Where<T>& where) const {
    std::int64_t block = where.column / fp8_.columns;
    std::int64_t end = (block + 1) * fp8_.columns - where.column;
    return Values<T>::from([&](int i) {
      if (i >= where.count()) return 0.0F;
      if (i == end) ++block, end += fp8_.columns;
      return fp8_.rule.type.decode(fp8_.rule.type.load(scales_, block));
    });
  }

  const Fp8Blocks& fp8_;
  Row scales_;
};

template <class T, template <class> class Where, class Source>
__global__ __launch_bounds__(Segments::kMaxThreads) void dequantize_kernel(
    const __grid_constant__ DequantizeParams params) {
  const QuantParams& p = params.quant;
  pdl_launch_dependents();
  const auto [row, segment] = params.segments.locate<typename Where<T>::Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row data = p.encoded.data[index];
  const Row out = p.plain[index];
  const RowFragment<T, kPacks, Where> fragment(segment, p.grid.width);
  pdl_wait();

  const Source source(p.encoded, index);
  typename Source::Codes::Word codes[kPacks] = {};
  std::uint32_t scales[kPacks] = {};
  fragment.for_each([&](const Where<T>& where) {
    if (!where.inside) return;
    codes[where.index] = Source::Codes::load(data, where);
    scales[where.index] = source.load_scale(where);
  });
  fragment.for_each([&](const Where<T>& where) {
    store(out, where, source.decode(where, codes[where.index], scales[where.index]));
  });
}

template <class T, template <class> class Where>
auto kernel_for(Encoding encoding) {
  switch (encoding) {
    case Encoding::kMxfp8: return dequantize_kernel<T, Where, BlockScaledRow<T, Where, Mxfp8>>;
    case Encoding::kNvfp4: return dequantize_kernel<T, Where, BlockScaledRow<T, Where, Nvfp4>>;
    case Encoding::kUnswizzledNvfp4:
      return dequantize_kernel<T, Where, BlockScaledRow<T, Where, Nvfp4, false>>;
    default: return dequantize_kernel<T, Where, Fp8Row<T, Where>>;
  }
}

}  // namespace

void dequantize_cuda(const QuantParams& p, const Queue& queue) {
  const DType dtype = p.plain.first.dtype;
  const Encoding encoding = p.encoded.encoding;
  const bool aligned =
      takes_aligned_packs(p.grid, dtype) && takes_aligned_packs(p.plain) &&
      takes_aligned_packs(p.encoded, dtype) &&
      (encoding != Encoding::kFp8 || p.encoded.fp8.columns * size_of(dtype) % kPackBytes == 0);
  const Segments segments(packs_in(p.grid.width, dtype), kPacks);
  with_dtype(dtype, [&]<class T> {
    launch(
        aligned ? kernel_for<T, AlignedPackCoord>(encoding) : kernel_for<T, AnyPackCoord>(encoding),
        segments.shape(p.grid.rows), queue, {p, segments});
  });
}

}  // namespace spotweld
