// Finds scales whose values no one team can hold, by atomics on the output: maxima for dynamic FP8
// scales, and minima for NVFP4's global scale.
#include <algorithm>
#include <cstdint>

#include "gpu/rows/segments.cuh"
#include "quant/cuda/store.cuh"
#include "quant/global_scale.hpp"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

/// For scales of under 32 bits. The atomic instructions would reach past those, and their buffer.
constexpr int kLocks = 1024;
__device__ unsigned narrow_scale_locks[kLocks];

/// An atomic maximum of codes of any width.
template <class Code>
__device__ __forceinline__ void raise(Code* scale, std::uint32_t code) {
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

constexpr int kRaisingPacks = 4;

struct RaiseParams {
  QuantParams quant;
  Segments segments;
  std::uint32_t places;  ///< The blocks that it takes to give each segment a team.
};

/// Calls `run(index, fragment, packs)` for each segment of this team's. It sweeps from the end, so
/// that the quantizing kernel after it finds its first rows in L2.
template <class T, template <class> class Where, class Run>
__device__ __forceinline__ void for_each_segment(const RaiseParams& params, Run run) {
  const QuantParams& p = params.quant;
#pragma unroll 1
  for (std::uint32_t place = blockIdx.x; place < params.places; place += gridDim.x) {
    const auto [row, segment] =
        params.segments.locate<typename Where<T>::Int>(params.places - 1 - place);
    if (row >= p.grid.rows) continue;
    const auto index = p.grid.locate(row);
    const RowFragment<T, kRaisingPacks, Where> mine(segment, p.grid.width);
    Fetched<T, kRaisingPacks> xs;
    fetch(xs, required(holding<T>(p.plain[index])), mine);
    run(index, mine, xs.packs);
  }
}

__device__ __forceinline__ void raise(ScaleType type, const Row& scales, std::int64_t block,
                                      std::uint32_t code) {
  type.at(scales, block, [&](auto* scale) { raise(scale, code); });
}

/// What one_scale_kernel does for the FP8 scale of a whole tensor.
struct RaiseTensorScale {
  template <class T>
  __device__ __forceinline__ static float largest_in(const Pack<T>& pack) {
    return pack.largest_magnitude();
  }

  __device__ __forceinline__ static void report(const EncodedRows& out, float amax) {
    raise(out.fp8.rule.type, out.scale.first, 0, out.fp8.rule.code_for(amax));
  }
};

/// And for NVFP4's global scale.
struct LowerGlobalScale {
  template <class T>
  __device__ __forceinline__ static float largest_in(const Pack<T>& pack) {
    const Values<T> values = pack.widen();
    return Values<T>::from([&](int i) { return GlobalScale::magnitude_of(values[i]); }).largest();
  }

  __device__ __forceinline__ static void report(const EncodedRows& out, float amax) {
    atomicMin(out.scale.first.as<unsigned>(), bits_of(GlobalScale::of(amax)));
  }
};

/// Few blocks, which each report once: an address takes only one atomic every few nanoseconds.
template <class T, template <class> class Where, class Rule>
__global__ __launch_bounds__(Segments::kMaxThreads) void one_scale_kernel(
    const __grid_constant__ RaiseParams params) {
  __shared__ unsigned by_warp[Segments::kMaxThreads / kWarpSize];
  pdl_launch_dependents();
  pdl_wait();
  float amax = 0;
  // A WholePack past the end has the row's first columns, which do no harm.
  for_each_segment<T, Where>(params, [&](const auto&, const auto&, const auto& packs) {
    for (const Pack<T>& pack : packs) amax = fmaxf(amax, Rule::largest_in(pack));
  });
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned in_warp = __reduce_max_sync(kFullMask, __float_as_uint(amax));
  if (thread % kWarpSize == 0) by_warp[thread / kWarpSize] = in_warp;
  __syncthreads();
  if (thread != 0) return;
  for (unsigned warp = 0; warp < blockDim.x * blockDim.y / kWarpSize; ++warp) {
    amax = fmaxf(amax, __uint_as_float(by_warp[warp]));
  }
  Rule::report(params.quant.encoded, amax);
}

template <class T, template <class> class Where>
__global__ __launch_bounds__(Segments::kMaxThreads) void raise_scales_kernel(
    const __grid_constant__ RaiseParams params) {
  const EncodedRows& out = params.quant.encoded;
  const Fp8Blocks& fp8 = out.fp8;
  pdl_launch_dependents();
  pdl_wait();
  for_each_segment<T, Where>(params, [&](const auto& index, const auto& mine, const auto& packs) {
    const Row scales = fp8.scales_of(out.scale, index);
    mine.for_each([&](const Where<T>& where) {
      const Values<T> values = packs[where.turn].widen();
#pragma unroll 1
      for (int first = 0; first < where.count();) {  // A block at a time.
        const std::int64_t block = (where.column + first) / fp8.columns;
        const int end = min((block + 1) * fp8.columns - where.column, std::int64_t{kPackSize<T>});
        float amax = 0;
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) {
          if (first <= i && i < end) amax = fmaxf(amax, fabsf(values[i]));
        }
        // Most find a larger scale there. One that this load sees late only costs an atomic.
        const std::uint32_t code = fp8.rule.code_for(amax);
        if (fp8.rule.type.load(scales, block) < code) raise(fp8.rule.type, scales, block, code);
        first = end;
      }
    });
  });
}

RaiseParams params_for(const QuantParams& p) {
  const Segments segments(packs_in(p.grid.width, p.plain.first.dtype), kRaisingPacks);
  return {p, segments, segments.shape(p.grid.rows).grid.x};
}

bool reads_whole_packs(const QuantParams& p) {
  return takes_whole_packs(p.grid, p.plain.first.dtype) && takes_whole_packs(p.plain) &&
         p.encoded.scale.compact();
}

template <class Rule>
void launch_for_one_scale(const QuantParams& p, const Queue& queue) {
  constexpr unsigned kBlocksEach = 8;  // For each SM.
  const RaiseParams params = params_for(p);
  LaunchShape shape = params.segments.shape(p.grid.rows);
  shape.grid.x = std::min(shape.grid.x, kBlocksEach * queue.sm_count());
  with_dtype(p.plain.first.dtype, [&]<class T> {
    launch(reads_whole_packs(p) ? one_scale_kernel<T, WholePack, Rule>
                                : one_scale_kernel<T, AnyPack, Rule>,
           shape, queue, params);
  });
}

}  // namespace

void raise_scales_cuda(const QuantParams& p, const Queue& queue) {
  if (p.encoded.fp8.whole_tensor) return launch_for_one_scale<RaiseTensorScale>(p, queue);
  const RaiseParams params = params_for(p);
  with_dtype(p.plain.first.dtype, [&]<class T> {
    launch(
        reads_whole_packs(p) ? raise_scales_kernel<T, WholePack> : raise_scales_kernel<T, AnyPack>,
        params.segments.shape(p.grid.rows), queue, params);
  });
}

void lower_global_scale_cuda(const QuantParams& p, const Queue& queue) {
  launch_for_one_scale<LowerGlobalScale>(p, queue);
}

}  // namespace spotweld
