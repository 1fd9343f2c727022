// quantize and dequantize. No step spans more than one block of 16 or 32 values, so rows are cut
// into segments, a team to each: blockIdx.x picks the rows and blockIdx.y the segment. A thread
// issues the loads of all its packs before it converts the first.
#include <algorithm>

#include "gpu/ptx.cuh"
#include "quant/quant_params.hpp"
#include "quant/store.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kPacks = 4;  // For each thread, in one segment.
constexpr int kMaxThreads = 128;

template <class T, template <class> class Where>
__global__ __launch_bounds__(kMaxThreads) void quantize_kernel(
    const __grid_constant__ QuantParams p) {
  release_successor();
  using Int = typename Where<T>::Int;
  if (team_row<Int>() >= p.grid.rows) return;
  const auto index = p.grid.locate(team_row<Int>());
  const Row x = p.plain[index];
  wait_for_predecessor();

  const BlockScaledStore<T, Where> out(p.encoded, index);
  for (Int turn = blockIdx.y * kPacks; turn * blockDim.x * kPackSize<T> < p.grid.width;
       turn += gridDim.y * kPacks) {
    Values<T> values[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) values[i] = load_as<T>(x, Where<T>(turn + i, p.grid.width));
#pragma unroll
    for (int i = 0; i < kPacks; ++i) out.put(Where<T>(turn + i, p.grid.width), values[i]);
  }
  if (blockIdx.y == 0) out.finish();
}

template <class T, template <class> class Where, class Format>
__global__ __launch_bounds__(kMaxThreads) void dequantize_kernel(
    const __grid_constant__ QuantParams p) {
  release_successor();
  using Int = typename Where<T>::Int;
  if (team_row<Int>() >= p.grid.rows) return;
  const auto index = p.grid.locate(team_row<Int>());
  const Row data = p.encoded.data[index];
  const Row out = p.plain[index];
  const std::uint8_t* scales = p.encoded.scales_of(p.encoded.scale, index);
  wait_for_predecessor();

  using Codes = PackCodes<T, Format>;
  const float global_scale = p.encoded.load_global_scale();
  for (Int turn = blockIdx.y * kPacks; turn * blockDim.x * kPackSize<T> < p.grid.width;
       turn += gridDim.y * kPacks) {
    typename Codes::Word codes[kPacks] = {};
    std::uint32_t scale[kPacks] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Where<T> where(turn + i, p.grid.width);
      if (!where.inside) continue;
      codes[i] = Codes::load(data, where);
      scale[i] = scales[ScaleTiles::block_offset(where.column / Format::kBlock)];
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const typename Format::Decoder decode(scale[i], global_scale);
      const auto value = [&](int lane) { return decode(codes[i] >> (lane * Format::kCodeBits)); };
      store(out, Where<T>(turn + i, p.grid.width), Values<T>::from(value));
    }
  }
}

LaunchShape segments(const QuantParams& p) {
  constexpr std::int64_t kMaxGridY = 65535;
  const std::int64_t packs = ceil_div(p.grid.width * size_of(p.plain.first.dtype), kPackBytes);
  const std::int64_t wanted = ceil_div(packs, kPacks);
  const std::int64_t count = ceil_div(wanted, kMaxThreads);
  const auto share = static_cast<unsigned>(ceil_div(wanted, count));
  const int threads = share <= kWarpSize ? std::max<int>(std::bit_ceil(share), RowTeam::kMinThreads)
                                         : round_up(share, kWarpSize);
  LaunchShape shape = one_team_per_row({threads, kPacks}, p.grid.rows);
  shape.grid.y = std::min(ceil_div(wanted, threads), kMaxGridY);
  return shape;
}

bool in_whole_packs(const QuantParams& p) {
  const DType dtype = p.plain.first.dtype;
  return takes_whole_packs(p.grid, dtype) && takes_whole_packs(p.plain) &&
         takes_whole_packs(p.encoded, dtype);
}

}  // namespace

void quantize_cuda(const QuantParams& p, const Queue& queue) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    launch(in_whole_packs(p) ? quantize_kernel<T, WholePack> : quantize_kernel<T, AnyPack>,
           segments(p), queue, p);
  });
}

void dequantize_cuda(const QuantParams& p, const Queue& queue) {
  with_dtype(p.plain.first.dtype, [&]<class T> {
    const auto run = [&]<class Format>(Format) {
      launch(in_whole_packs(p) ? dequantize_kernel<T, WholePack, Format>
                               : dequantize_kernel<T, AnyPack, Format>,
             segments(p), queue, p);
    };
    p.encoded.encoding == Encoding::kNvfp4 ? run(Nvfp4{}) : run(Mxfp8{});
  });
}

}  // namespace spotweld
