// How the decode kernel and add_splits.cu store the results of splits, and a finished row.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/sm80/decode_schedule.cuh"
#include "quant/cuda/codes.cuh"

namespace spotweld::fmha {

/// When results are added, a warp takes a row and each lane N adjacent columns of it.
template <int N>
struct alignas(N * sizeof(float) < gpu::kPackBytes ? N * sizeof(float)
                                                   : gpu::kPackBytes) LaneColumns : Floats<N> {};

/// The index in the scratch of a split of one row, in the slot of the CTA `first_cta`.
__device__ __forceinline__ unsigned partial_index(const DecodeParams& p, unsigned first_cta,
                                                  int row, int split) {
  return (first_cta * p.rows + row) * p.splits + split;
}

template <int N>
__device__ __forceinline__ LaneColumns<N>& partial_columns(const DecodeParams& p, unsigned index) {
  return reinterpret_cast<LaneColumns<N>*>(p.partial_out)[index * gpu::kWarpSize + gpu::lane_id()];
}

/// Writes the bytes that quantize() would make of a row, of which each lane has two pairs.
__device__ __forceinline__ void write_quantized(const DecodeParams& p, const RowIndex& row,
                                                uint2 pairs) {
  const auto& [codes, scales, rule, reciprocal] = p.quantized;
  const uint4 bits{pairs.x, pairs.y};
  const Floats<4> y =
      (p.out.first.dtype == DType::kFloat16 ? gpu::Pack<__half>{bits}.widen()
                                            : gpu::Pack<__nv_bfloat16>{bits}.widen())
          .part<4>(0);
  const Floats<4> scaled =
      gpu::divide_by_block_scale(y, gpu::kWarpSize, rule, reciprocal, [&](std::uint32_t scale) {
        if (gpu::lane_id() == 0) rule.type.store(scales[row], 0, scale);
      });
  codes[row].as<std::uint32_t>()[gpu::lane_id()] =
      gpu::fp8_codes<float>(scaled, DType::kFloat8E4M3);
}

template <int N>
__device__ __forceinline__ void write_row(const DecodeParams& p, const RowIndex& row,
                                          const PartialRow<N>& total) {
  struct alignas(2 * N) Pairs {
    unsigned words[N / 2];
  } pairs;
  const Floats<N> y = total.finish(p, row, gpu::lane_id() == 0);
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    pairs.words[i] = to_half_pair(p.out.first.dtype, y[2 * i], y[2 * i + 1]);
  if constexpr (N * gpu::kWarpSize == QuantizedHeads::kWidth) {
    if (p.quantized.codes) [[unlikely]]
      return write_quantized(p, row, {pairs.words[0], pairs.words[1]});
  }
  if (gpu::lane_id() * N < p.v_dim) p.out[row].as<Pairs>()[gpu::lane_id()] = pairs;
}

/// Launches the kernel that follows a decode kernel of `ctas` CTAs.
void add_splits(const DecodeParams& p, unsigned ctas, const gpu::Queue& queue);

}  // namespace spotweld::fmha
