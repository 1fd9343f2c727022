// sparse_attention in FP32 with no tensor cores, for any dtype, width, layout and strides.
//
// A warp has one head of a token, and a lane every 32nd column. It goes through the keys one by
// one, which its lanes look up 32 at a time.
#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "core/elements.hpp"
#include "gpu/floats.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

using Columns = Floats<kMaxLatentWidth / kWarpSize>;

/// The lane's, from `value(column)`, with zeros past the width.
template <class Value>
__device__ __forceinline__ Columns columns_of(int width, Value value) {
  return Columns::from([&](int i) {
    const int column = i * kWarpSize + lane_id();
    return column < width ? value(column) : 0;
  });
}

__global__ void __launch_bounds__(kWarpSize)
    scalar_attention_kernel(const __grid_constant__ AttentionParams p) {
  const std::int64_t t = blockIdx.x / p.heads;
  const RowIndex index{blockIdx.x % p.heads, t, 0};
  const int width = p.cache.width;
  pdl_wait();
  const Token token = p.tokens[t];
  const float cache_scale = p.cache.load_scale();
  const Columns q = columns_of(width, [&](int column) { return value_at(p.q[index], column); });

  Columns sum = {};
  float peak = -0x1p127F, mass = 0;
  bool is_lost = p.is_lost(token);
  for (std::int64_t first = 0; first < p.keys; first += kWarpSize) {
    const Key mine = first + lane_id() < p.keys ? p.key(t, token, first + lane_id()) : Key{};
    is_lost |= __any_sync(kFullMask, is_nan(mine.bias));
    for (unsigned left = __ballot_sync(kFullMask, mine.entry.present); left; left &= left - 1) {
      Entry<false> entry{p.entries.rows.first, width};
      entry.bytes.data = reinterpret_cast<std::byte*>(__shfl_sync(
          kFullMask, reinterpret_cast<std::uintptr_t>(mine.entry.data), __ffs(left) - 1));
      const Columns latent = columns_of(width, [&](int column) {
        const float scale = p.cache.layout == EntryLayout::kTiled
                                ? from_bits(entry.get<std::uint32_t>(entry.scale_at(column)))
                                : cache_scale;
        return decode_e4m3(entry.get<std::uint8_t>(column)) * scale;
      });
      const float score =
          lane_reduce((q * latent).sum(), kWarpSize, [](float a, float b) { return a + b; }) *
          p.scale;
      const float raised = fmaxf(peak, score);
      const float kept = expf(peak - raised), weight = expf(score - raised);
      peak = raised;
      mass = fmaf(mass, kept, weight);
      sum = fma(sum, sum.all(kept), latent * latent.all(weight));
    }
  }

  if (is_lost && lane_id() == 0) p.tokens.report(t);
  const float factor = is_lost ? from_bits(kNanBits) : mass == 0 ? 0 : 1 / mass;
#pragma unroll
  for (int i = 0; i < kMaxLatentWidth / kWarpSize; ++i) {
    const int column = i * kWarpSize + lane_id();
    if (column < width) set_value(p.out[index], column, sum[i] * factor);
  }
}

}  // namespace

void sparse_attention_scalar(const AttentionParams& p, const Queue& queue) {
  launch(scalar_attention_kernel, {.grid = dim3(p.tokens.count * p.heads), .block = kWarpSize},
         queue, p);
}

}  // namespace spotweld::dsa
