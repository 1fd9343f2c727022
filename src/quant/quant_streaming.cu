// quantize and dequantize. No step spans more than one block of 16 or 32 values, so rows are cut
// into segments. A thread issues the loads of all its packs before it converts the first.
#include "gpu/ptx.cuh"
#include "gpu/segments.cuh"
#include "quant/quant_params.hpp"
#include "quant/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kPacks = 4;  // For each thread.

struct StreamingParams {
  QuantParams quant;
  Segments segments;
};

template <class T, template <class> class Where>
__global__ __launch_bounds__(Segments::kMaxThreads) void quantize_kernel(
    const __grid_constant__ StreamingParams params) {
  const QuantParams& p = params.quant;
  release_successor();
  const auto [row, segment] = params.segments.locate<typename Where<T>::Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row x = p.plain[index];
  const Fragment<T, kPacks, Where> mine(segment, p.grid.width);
  wait_for_predecessor();

  BlockScaledStore<T, Where> out(p.encoded, index);
  out.begin();
  mine.for_each(load_as<T>(x, mine),
                [&](auto where, const auto& values) { out.put(where, values); });
  if (segment == 0) out.finish();
}

template <class T, template <class> class Where, class Format>
__global__ __launch_bounds__(Segments::kMaxThreads) void dequantize_kernel(
    const __grid_constant__ StreamingParams params) {
  const QuantParams& p = params.quant;
  release_successor();
  const auto [row, segment] = params.segments.locate<typename Where<T>::Int>();
  if (row >= p.grid.rows) return;
  const auto index = p.grid.locate(row);
  const Row data = p.encoded.data[index];
  const Row out = p.plain[index];
  const std::uint8_t* scales = p.encoded.scales_of(p.encoded.scale, index);
  const Fragment<T, kPacks, Where> mine(segment, p.grid.width);
  wait_for_predecessor();

  using Codes = PackCodes<T, Format>;
  const float global_scale = p.encoded.load_global_scale();
  typename Codes::Word codes[kPacks] = {};
  std::uint32_t scale[kPacks] = {};
  mine.for_each([&](const Where<T>& where) {
    if (!where.inside) return;
    codes[where.turn] = Codes::load(data, where);
    scale[where.turn] = scales[ScaleTiles::block_offset(where.column / Format::kBlock)];
  });
  mine.for_each([&](const Where<T>& where) {
    const typename Format::Decoder decode(scale[where.turn], global_scale);
    const auto value = [&](int i) { return decode(codes[where.turn] >> (i * Format::kCodeBits)); };
    store(out, where, Values<T>::from(value));
  });
}

void run(void (*kernel)(StreamingParams), const QuantParams& p, const Queue& queue) {
  const Segments segments(packs_in(p.grid.width, p.plain.first.dtype), kPacks);
  launch(kernel, segments.shape(p.grid.rows), queue, {p, segments});
}

bool in_whole_packs(const QuantParams& p) {
  const DType dtype = p.plain.first.dtype;
  return takes_whole_packs(p.grid, dtype) && takes_whole_packs(p.plain) &&
         takes_whole_packs(p.encoded, dtype);
}

}  // namespace

void quantize_cuda(const QuantParams& p, const Queue& queue) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    run(in_whole_packs(p) ? quantize_kernel<T, WholePack> : quantize_kernel<T, AnyPack>, p, queue);
  });
}

void dequantize_cuda(const QuantParams& p, const Queue& queue) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    const auto run_as = [&]<class Format>(Format) {
      run(in_whole_packs(p) ? dequantize_kernel<T, WholePack, Format>
                            : dequantize_kernel<T, AnyPack, Format>,
          p, queue);
    };
    p.encoded.encoding == Encoding::kNvfp4 ? run_as(Nvfp4{}) : run_as(Mxfp8{});
  });
}

}  // namespace spotweld
