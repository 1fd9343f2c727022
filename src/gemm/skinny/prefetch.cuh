// Keeps DRAM busy while a skinny matmul waits for the kernels before it.
//
// Between two matmuls of a decoder come small kernels, which leave DRAM idle. Under PDL the first
// wave of the next matmul is already resident by then, and fetches weight rows into L2. It takes a
// few whole rows and not the start of each. L2 is less than twice as fast as DRAM, so the mainloop
// gains most if it reads from both throughout.
//
// A burst covers the shortest wait. After it one warp goes on at the speed of DRAM, until the wait
// ends. Any faster, and its requests would queue up in front of the small kernels' loads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/schedule/tiling.hpp"
#include "gpu/ptx.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

class SkinnyPrefetch {
 public:
  /// Only a burst, in every CTA. It stays within the first `aligned_bytes` of a row.
  SkinnyPrefetch(const SkinnyPlan& plan, std::int64_t aligned_bytes)
      : row_bytes_(static_cast<int>(std::min<std::int64_t>(aligned_bytes, kMaxRowBytes))),
        burst_rows_(plan.has_small_weight ? plan.columns : 2 * plan.n_tiles()) {}

  /// A shorter burst and then the paced prefetch, in the first wave of a grid of `ctas`.
  static SkinnyPrefetch paced(const SkinnyPlan& plan, std::int64_t aligned_bytes, std::int64_t ctas,
                              const Hardware& hardware) {
    SkinnyPrefetch prefetch(plan, aligned_bytes);
    if (plan.has_small_weight || aligned_bytes == 0 || plan.warps == 1) return prefetch;
    const std::int64_t wave =
        std::min<std::int64_t>(ctas, hardware.sm_count * (kSkinnyWarps / plan.warps));
    prefetch.first_wave_ = wave;
    prefetch.burst_rows_ = aligned_bytes <= kMaxRowBytes / 2 ? plan.n_tiles() : 1;
    const double kept_rows = kL2Share * hardware.l2_bytes / (wave * prefetch.row_bytes_);
    prefetch.paced_rows_ = std::min<int>(plan.columns, kept_rows);
    prefetch.piece_cycles_ = wave * kPieceBytes / (kDramShare * hardware.dram_bytes_per_cycle);
    return prefetch;
  }

  /// Issues the burst, from `first_row` of the weight on. CTA i also takes row i of x.
  template <class Layout>
  __device__ __forceinline__ void start(const GemmShape& shape, const Layout& x,
                                        const Matrix& weight, std::int64_t first_row) const {
    if (row_bytes_ == 0 || blockIdx.x >= first_wave_) return;
    if (threadIdx.x < burst_rows_ && first_row + threadIdx.x < shape.n)
      gpu::prefetch_streamed(weight[first_row + threadIdx.x].data, row_bytes_);
    if (threadIdx.x == gpu::kWarpSize - 1 && blockIdx.x < shape.m)
      gpu::prefetch_l2(x[blockIdx.x].data, row_bytes_);
  }

  /// Calls pdl_wait(), and prefetches meanwhile. Every thread of the CTA must call this.
  __device__ __forceinline__ void wait([[maybe_unused]] const GemmShape& shape,
                                       [[maybe_unused]] const Matrix& weight,
                                       [[maybe_unused]] std::int64_t first_row) const {
#if __CUDA_ARCH__ >= 900
    __shared__ int has_waited;
    const bool paces = paced_rows_ > burst_rows_ && blockIdx.x < first_wave_;
    if (paces) {
      if (threadIdx.x == 0) has_waited = 0;
      __syncthreads();
      if (threadIdx.x == gpu::kWarpSize) pace(weight, first_row, shape.n, has_waited);
      __syncwarp();
    }
    gpu::pdl_wait();
    if (paces && threadIdx.x == 0) atomicExch(&has_waited, 1);
#endif
  }

 private:
  /// L2 keeps about this share of its size of what is fetched, and DRAM gives a little more than
  /// this share of its peak rate.
  static constexpr double kL2Share = 0.48, kDramShare = 0.886;
  static constexpr int kMaxRowBytes = 32768, kPieceBytes = 2048;

  __device__ __forceinline__ void pace(const Matrix& weight, std::int64_t first_row, std::int64_t n,
                                       int& stop) const {
    auto due = static_cast<unsigned>(clock());
#pragma unroll 1
    for (int row = burst_rows_; row < paced_rows_; ++row) {
      const std::byte* data = weight[min(first_row + row, n - 1)].data;
#pragma unroll 1
      for (int byte = 0; byte < row_bytes_; byte += kPieceBytes, due += piece_cycles_) {
        do {
          if (atomicOr(&stop, 0)) return;
        } while (static_cast<int>(static_cast<unsigned>(clock()) - due) < 0);
        gpu::prefetch_streamed(data + byte, min(row_bytes_ - byte, kPieceBytes));
      }
    }
  }

  int row_bytes_, burst_rows_;
  int paced_rows_ = 0;  ///< The row at which the paced prefetch ends.
  unsigned first_wave_ = ~0U, piece_cycles_ = 0;
};

}  // namespace spotweld::gemm
