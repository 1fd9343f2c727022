// The two products of attention on mma.sync, which the portable prefill and the decode kernel
// share.
//
// An E4M3 cache stays E4M3 in smem, and is widened to FP16 in registers. Q must then be FP16 too,
// so each of its rows is scaled by a power of two that brings it into range. ldmatrix moves codes
// in pairs, which changes the order of the columns in both products.
#pragma once

#include "attention/gather.cuh"
#include "attention/work_tile.cuh"

namespace spotweld::fmha {

inline constexpr int kSm80Warps = 4, kSm80Threads = kSm80Warps * gpu::kWarpSize;

/// `Element` is the type of the keys and values: __half, __nv_bfloat16 or __nv_fp8_e4m3.
template <class Element, int kQkDim_, int kVDim_>
struct HeadFormat {
  static constexpr int kQkDim = kQkDim_, kVDim = kVDim_, kElementBytes = sizeof(Element);
  static constexpr int kKeyBytes = kQkDim * kElementBytes, kValueBytes = kVDim * kElementBytes;
  static constexpr bool kIsFp8 = kElementBytes == 1;
  using Operand = std::conditional_t<kIsFp8, __half, Element>;
};

/// Calls `run.operator()<Format>()` with the HeadFormat of a call.
template <class Run>
void with_head_format(const Params& p, Run run) {
  const auto with_element = [&]<class Element> {
    with_head_dims(p, [&]<int kQkDim, int kVDim> {
      run.template operator()<HeadFormat<Element, kQkDim, kVDim>>();
    });
  };
  if (p.kv.k.first.dtype == DType::kFloat8E4M3)
    return with_element.template operator()<__nv_fp8_e4m3>();
  gpu::with_half_dtype(p.q.first.dtype, with_element);
}

/// A warp's 16 rows of Q as the A operands of gemm_qk(), loaded straight from global memory.
template <class Format>
struct QueryFragment {
  gpu::OperandFragment<Format::kQkDim / 16> packs = {};
  Floats<2> scale = Floats<2>::all(1);  ///< Each of the lane's rows is its elements times this.

  __device__ __forceinline__ void load(const Params& p, const WorkTile& work, int first_row) {
    // Of each 16 columns of a key, ldmatrix gives a lane two pairs that are 8 apart, or four codes.
    constexpr int kLaneWords = Format::kIsFp8 ? 2 : 1, kSecondWord = Format::kIsFp8 ? 1 : 4;
    const unsigned first_word = gpu::lane_id() % 4 * kLaneWords;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!work.has_row(p, first_row + 8 * half)) break;
      const auto* row = reinterpret_cast<const unsigned*>(
          work.address(p, p.q, first_row + gpu::lane_id() / 4 + 8 * half));
      const int width = row != nullptr ? p.qk_dim : 0;
#pragma unroll
      for (int i = 0; i < packs.size(); ++i) {
        (half == 0 ? packs[i].x : packs[i].y) = 16 * i < width ? row[8 * i + first_word] : 0;
        (half == 0 ? packs[i].z : packs[i].w) =
            16 * i + 8 < width ? row[8 * i + first_word + kSecondWord] : 0;
      }
    }
    if (Format::kIsFp8 && p.q.first.dtype == DType::kBFloat16) convert_to_half();
  }

 private:
  __device__ __forceinline__ void convert_to_half() {
    // A pack's pairs alternate between the lane's two rows, as an accumulator's do.
    const auto values = Floats<Format::kQkDim / 2>::from(
        [&](int i) { return gpu::Pack<__nv_bfloat16>{packs[i / 8]}.widen()[i % 8]; });
    // The largest element lands between 2^14 and 2^15, unless the row is nearly zero.
    scale = row_max(values.map([](float x) { return fabsf(x); })).map([](float amax) {
      return from_bits((max(bits_of(amax) >> 23 & 0xFF, 64U) - 14) << 23);
    });
    packs = gpu::to_operand_fragment<__half>(scale_rows(values, reciprocal(scale)));
  }
};

/// Adds Q @ K^T to `acc_s`, for kRowTiles tiles of 16 rows and the 2 * N keys of a KTile from
/// address `keys` on. `q(row_tile, step)` gives a pack of a QueryFragment.
template <class Format, class KTile, int N, int kRowTiles, class Queries>
__device__ __forceinline__ void gemm_qk(Floats<N> (&acc_s)[kRowTiles], Queries q, unsigned keys) {
  using T = typename Format::Operand;
  constexpr int kSteps = 2 / Format::kElementBytes;  // MMAs along K for two packs of a key.
  const unsigned lane = gpu::lane_id(),
                 k = keys + KTile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int pack = 0; pack < KTile::kPacks; pack += 2) {
    uint4 a[kRowTiles][kSteps];
#pragma unroll
    for (int i = 0; i < kRowTiles * kSteps; ++i)
      a[i / kSteps][i % kSteps] = q(i / kSteps, pack / 2 * kSteps + i % kSteps);
#pragma unroll
    for (int key = 0; key < 2 * N; key += 16) {
      const uint4 words = gpu::ldmatrix_x4(KTile::moved(k, key, pack));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint2 low{words.x, words.y}, high{words.z, words.w};
        if constexpr (Format::kIsFp8) {
          low = gpu::e4m3_as_halves(step == 0 ? words.x : words.y);
          high = gpu::e4m3_as_halves(step == 0 ? words.z : words.w);
        }
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          gpu::mma<T>(acc_s[m].data + key / 2, a[m][step], low);
          gpu::mma<T>(acc_s[m].data + key / 2 + 4, a[m][step], high);
        }
      }
    }
  }
}

/// Adds P @ V to `acc_o`, for the rows of a VTile from address `values` on. With an E4M3 cache, the
/// columns of `acc_o` are interleaved as OutputRows::store() describes.
template <class Format, class VTile, int kRowTiles, std::size_t kSteps>
__device__ __forceinline__ void gemm_pv(Floats<Format::kVDim / 2> (&acc_o)[kRowTiles],
                                        const gpu::OperandFragment<kSteps> (&probs)[kRowTiles],
                                        unsigned values) {
  const unsigned v = values + VTile::offset(gpu::lane_id() % 16, gpu::lane_id() / 16);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto multiply = [&](int column_tile, uint2 b) {
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m)
        gpu::mma<typename Format::Operand>(acc_o[m].data + 4 * column_tile, probs[m][step], b);
    };
    const auto multiply_pack = [&](int pack, unsigned early_keys, unsigned late_keys) {
      if constexpr (Format::kIsFp8) {
        // A word has an even and an odd column of each of two keys.
        const uint2 early = gpu::e4m3_as_halves(__byte_perm(early_keys, 0, 0x3120));
        const uint2 late = gpu::e4m3_as_halves(__byte_perm(late_keys, 0, 0x3120));
        multiply(2 * pack, {early.x, late.x});
        multiply(2 * pack + 1, {early.y, late.y});
      } else {
        multiply(pack, {early_keys, late_keys});
      }
    };
#pragma unroll
    for (int pack = 0; pack < VTile::kPacks; pack += 2) {
      const uint4 words = gpu::ldmatrix_x4_trans(VTile::moved(v, 16 * step, pack));
      multiply_pack(pack, words.x, words.y);
      multiply_pack(pack + 1, words.z, words.w);
    }
  }
}

}  // namespace spotweld::fmha
