// Grid-wide reductions for scales that cover more values than one team can hold.
//
// Each team loads segments of rows, computes the scale that its own values would need, and merges
// it into the output with an atomic: a maximum for dynamic FP8 scales, and a minimum for NVFP4's
// global scale. Both rules are monotonic in the amax, so the result is exact and independent of the
// order. The caller initializes the scales, and quantizes in a later launch.
#include <algorithm>
#include <cstdint>

#include "gpu/rows/segments.cuh"
#include "quant/cuda/store.cuh"
#include "quant/global_scale.hpp"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

/// Spin locks for scales narrower than 32 bits. A 32-bit atomic on such a scale would also touch
/// the adjacent bytes, which may be outside the tensor.
constexpr int kLocks = 1024;
__device__ unsigned narrow_scale_locks[kLocks];

/// Atomically sets `*scale` to max(*scale, code).
template <class Code>
__device__ __forceinline__ void atomic_max_scale(Code* scale, std::uint32_t code) {
  if constexpr (sizeof(Code) == 4) {
    atomicMax(scale, code);
  } else {
    volatile Code& current = *scale;
    unsigned* lock =
        &narrow_scale_locks[reinterpret_cast<std::uintptr_t>(scale) / sizeof(Code) % kLocks];
    while (current < code) {
      if (atomicExch(lock, 1) != 0) continue;
      __threadfence();
      if (current < code) current = code;
      __threadfence();
      atomicExch(lock, 0);
    }
  }
}

constexpr int kPacks = 4;  ///< Packs per thread.

struct ReduceParams {
  QuantParams quant;
  Segments segments;
  /// The number of CTAs that would cover every segment at once. The grid may have fewer.
  std::uint32_t virtual_ctas;
};

/// Calls `run(index, fragment, packs)` for each of this team's segments. The grid sweeps the tensor
/// backwards, so that the first rows are still in L2 when the quantize kernel starts.
template <class T, template <class> class Where, class Run>
__device__ __forceinline__ void for_each_segment(const ReduceParams& params, Run run) {
  const QuantParams& p = params.quant;
#pragma unroll 1
  for (std::uint32_t cta = blockIdx.x; cta < params.virtual_ctas; cta += gridDim.x) {
    const auto [row, segment] =
        params.segments.locate<typename Where<T>::Int>(params.virtual_ctas - 1 - cta);
    if (row >= p.grid.rows) continue;
    const auto index = p.grid.locate(row);
    const RowFragment<T, kPacks, Where> fragment(segment, p.grid.width);
    FetchedPacks<T, kPacks> xs;
    fetch(xs, assume_present(assume_dtype<T>(p.plain[index])), fragment);
    run(index, fragment, xs.packs);
  }
}

__device__ __forceinline__ void atomic_max_scale(ScaleType type, const Row& scales,
                                                 std::int64_t block, std::uint32_t code) {
  type.at(scales, block, [&](auto* scale) { atomic_max_scale(scale, code); });
}

/// The Rule of tensor_scale_kernel for a per-tensor FP8 scale.
struct Fp8TensorScaleRule {
  template <class T>
  __device__ __forceinline__ static float amax_of(const Pack<T>& pack) {
    return pack.amax();
  }

  __device__ __forceinline__ static void merge(const EncodedRows& out, float amax) {
    atomic_max_scale(out.fp8.rule.type, out.scale.first, 0, out.fp8.rule.code_for(amax));
  }
};

/// The Rule of tensor_scale_kernel for NVFP4's global scale.
struct GlobalScaleRule {
  template <class T>
  __device__ __forceinline__ static float amax_of(const Pack<T>& pack) {
    const Values<T> values = pack.widen();
    return Values<T>::from([&](int i) { return GlobalScale::finite_magnitude(values[i]); })
        .largest();
  }

  __device__ __forceinline__ static void merge(const EncodedRows& out, float amax) {
    atomicMin(out.scale.first.as<unsigned>(), bits_of(GlobalScale::of(amax)));
  }
};

/// Reduces a whole tensor to one scale. An address accepts only one atomic every few nanoseconds,
/// so the grid is small, and each CTA loops over many segments and then issues a single atomic.
template <class T, template <class> class Where, class Rule>
__global__ __launch_bounds__(Segments::kMaxThreads) void tensor_scale_kernel(
    const __grid_constant__ ReduceParams params) {
  __shared__ unsigned smem_amax[Segments::kMaxThreads / kWarpSize];
  pdl_launch_dependents();
  pdl_wait();
  float amax = 0;
  // An aligned pack past the end of a row repeats its first pack, which cannot change the amax.
  for_each_segment<T, Where>(params, [&](const auto&, const auto&, const auto& packs) {
    for (const Pack<T>& pack : packs) amax = fmaxf(amax, Rule::amax_of(pack));
  });
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned warp_amax = __reduce_max_sync(kFullMask, __float_as_uint(amax));
  if (thread % kWarpSize == 0) smem_amax[thread / kWarpSize] = warp_amax;
  __syncthreads();
  if (thread != 0) return;
  for (unsigned warp = 0; warp < blockDim.x * blockDim.y / kWarpSize; ++warp) {
    amax = fmaxf(amax, __uint_as_float(smem_amax[warp]));
  }
  Rule::merge(params.quant.encoded, amax);
}

/// Reduces into the scales of FP8 blocks of any shape.
template <class T, template <class> class Where>
__global__ __launch_bounds__(Segments::kMaxThreads) void block_scales_kernel(
    const __grid_constant__ ReduceParams params) {
  const EncodedRows& out = params.quant.encoded;
  const Fp8Blocks& fp8 = out.fp8;
  pdl_launch_dependents();
  pdl_wait();
  for_each_segment<T, Where>(params, [&](const auto& index, const auto& fragment,
                                         const auto& packs) {
    const Row scales = fp8.scales_of(out.scale, index);
    fragment.for_each([&](const Where<T>& where) {
      const Values<T> values = packs[where.index].widen();
#pragma unroll 1
      for (int first = 0; first < where.count();) {  // One iteration per block in the pack.
        const std::int64_t block = (where.column + first) / fp8.columns;
        const int end = min((block + 1) * fp8.columns - where.column, std::int64_t{kPackSize<T>});
        float amax = 0;
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) {
          if (first <= i && i < end) amax = fmaxf(amax, fabsf(values[i]));
        }
        // Most threads find that the stored scale is already as large, and skip the atomic. A stale
        // load is harmless, as it only causes an unneeded atomic.
        const std::uint32_t code = fp8.rule.code_for(amax);
        if (fp8.rule.type.load(scales, block) < code) {
          atomic_max_scale(fp8.rule.type, scales, block, code);
        }
        first = end;
      }
    });
  });
}

ReduceParams params_for(const QuantParams& p) {
  const Segments segments(packs_in(p.grid.width, p.plain.first.dtype), kPacks);
  return {p, segments, segments.shape(p.grid.rows).grid.x};
}

bool reads_aligned_packs(const QuantParams& p) {
  return takes_aligned_packs(p.grid, p.plain.first.dtype) && takes_aligned_packs(p.plain) &&
         p.encoded.scale.compact();
}

template <class Rule>
void launch_tensor_scale(const QuantParams& p, const Queue& queue) {
  constexpr unsigned kCtasPerSm = 8;
  const ReduceParams params = params_for(p);
  LaunchShape shape = params.segments.shape(p.grid.rows);
  shape.grid.x = std::min(shape.grid.x, kCtasPerSm * queue.sm_count());
  with_dtype(p.plain.first.dtype, [&]<class T> {
    launch(reads_aligned_packs(p) ? tensor_scale_kernel<T, AlignedPackCoord, Rule>
                                  : tensor_scale_kernel<T, AnyPackCoord, Rule>,
           shape, queue, params);
  });
}

}  // namespace

void reduce_fp8_scales_cuda(const QuantParams& p, const Queue& queue) {
  if (p.encoded.fp8.per_tensor) return launch_tensor_scale<Fp8TensorScaleRule>(p, queue);
  const ReduceParams params = params_for(p);
  with_dtype(p.plain.first.dtype, [&]<class T> {
    launch(reads_aligned_packs(p) ? block_scales_kernel<T, AlignedPackCoord>
                                  : block_scales_kernel<T, AnyPackCoord>,
           params.segments.shape(p.grid.rows), queue, params);
  });
}

void reduce_global_scale_cuda(const QuantParams& p, const Queue& queue) {
  launch_tensor_scale<GlobalScaleRule>(p, queue);
}

}  // namespace spotweld
