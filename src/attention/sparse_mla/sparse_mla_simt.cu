// The fallback kernel of sparse MLA, for any dtype, head dim, cache layout and strides. It uses no
// tensor cores and no split-KV. Everything is FP32, and the output is rounded once.
//
// A warp handles one head of one token, and a lane keeps every 32nd column of Q and of the
// accumulator in registers. The lanes look up 32 keys at a time in the page table, and the warp
// then runs the online softmax over them one by one.
#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "core/elements.hpp"
#include "gpu/floats.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

using LaneColumns = Floats<kMaxLatentWidth / kWarpSize>;

/// Returns `value(column)` for each of the lane's columns, with zeros past the head dim.
template <class Value>
__device__ __forceinline__ LaneColumns load_columns(int width, Value value) {
  return LaneColumns::from([&](int i) {
    const int column = i * kWarpSize + lane_id();
    return column < width ? value(column) : 0;
  });
}

__global__ void __launch_bounds__(kWarpSize)
    sparse_mla_simt_kernel(const __grid_constant__ SparseMlaParams p) {
  const std::int64_t t = blockIdx.x / p.heads;
  const RowIndex index{blockIdx.x % p.heads, t, 0};
  const int width = p.cache.width;
  pdl_wait();
  const Token token = p.page_table.token(t);
  const float cache_scale = p.cache.load_scale();
  const LaneColumns q =
      load_columns(width, [&](int column) { return value_at(p.q[index], column); });

  LaneColumns acc = {};
  float row_max = -0x1p127F, row_sum = 0;
  bool out_of_range = p.out_of_range(token);
  for (std::int64_t first = 0; first < p.top_k; first += kWarpSize) {
    const Key lane_key = first + lane_id() < p.top_k ? p.key(t, token, first + lane_id()) : Key{};
    out_of_range |= __any_sync(kFullMask, is_nan(lane_key.bias));
    for (unsigned pending = __ballot_sync(kFullMask, lane_key.entry.present); pending;
         pending &= pending - 1) {
      Entry<false> entry{p.entries.rows.first, width};
      entry.bytes.data = reinterpret_cast<std::byte*>(__shfl_sync(
          kFullMask, reinterpret_cast<std::uintptr_t>(lane_key.entry.data), __ffs(pending) - 1));
      const LaneColumns latent = load_columns(width, [&](int column) {
        const float scale = p.cache.layout == EntryLayout::kTiled
                                ? from_bits(entry.get<std::uint32_t>(entry.scale_offset(column)))
                                : cache_scale;
        return decode_e4m3(entry.get<std::uint8_t>(column)) * scale;
      });
      const float score = lane_sum((q * latent).sum(), kWarpSize) * p.scale;
      const float new_max = fmaxf(row_max, score);
      const float rescale = expf(row_max - new_max), prob = expf(score - new_max);
      row_max = new_max;
      row_sum = fmaf(row_sum, rescale, prob);
      acc = fma(acc, acc.all(rescale), latent * latent.all(prob));
    }
  }

  if (out_of_range && lane_id() == 0) p.page_table.report_fault(t);
  const float factor = out_of_range ? from_bits(kNanBits) : row_sum == 0 ? 0 : 1 / row_sum;
#pragma unroll
  for (int i = 0; i < kMaxLatentWidth / kWarpSize; ++i) {
    const int column = i * kWarpSize + lane_id();
    if (column < width) set_value(p.out[index], column, acc[i] * factor);
  }
}

}  // namespace

void sparse_mla_simt(const SparseMlaParams& p, const Queue& queue) {
  launch(sparse_mla_simt_kernel,
         {.grid = dim3(p.page_table.num_tokens * p.heads), .block = kWarpSize}, queue, p);
}

}  // namespace spotweld::dsa
