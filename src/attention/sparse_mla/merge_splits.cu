// Adds the parts of sparse_attention in order. A block has one head of a token, and a thread 8 of
// its columns. Each lane of a warp weighs one part for them all.
#include "attention/sparse_mla/split_kv.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

/// The whole block drops the lines of L2 within a run that it has read, and nothing will read
/// again. Writing them back to memory would take a step of 16 tokens 3.5 us on an H100.
__device__ __forceinline__ void discard(const uint4* first, const uint4* end) {
  constexpr std::uintptr_t kLineBytes = 128;
  const auto first_line = round_up(reinterpret_cast<std::uintptr_t>(first), kLineBytes);
  __syncthreads();
  for (auto line = first_line + threadIdx.x * kLineBytes;
       line + kLineBytes <= reinterpret_cast<std::uintptr_t>(end);
       line += blockDim.x * kLineBytes) {
    discard_l2(reinterpret_cast<const void*>(line));
  }
}

template <class T>
__global__ void __launch_bounds__(2 * kWarpSize, 8)
    merge_kernel(const __grid_constant__ AttentionParams p) {
  constexpr int kInFlight = 17;
  const unsigned packs = p.cache.width / 8, pack = min(threadIdx.x, packs - 1);
  const int parts = p.split.parts;
  const std::int64_t first = std::int64_t{blockIdx.x} * parts;
  const auto* totals = static_cast<const float2*>(p.partial_masses) + first;
  const auto* outputs = static_cast<const uint4*>(p.partial_outputs) + first * packs;
  const uint4* mine = outputs + Span::place_of_partial(pack, packs);
  const Row out = p.out[RowIndex{blockIdx.x % p.heads, blockIdx.x / p.heads, 0}];
  pdl_launch_dependents();
  pdl_wait();

  Floats<8> sum = {};
  auto [peak, mass] = PartTotal();
  float2 total;
  uint4 results[kInFlight];
  const auto fetch = [&](int part) {
    const unsigned count = min(parts - part, kInFlight);
    total = lane_id() < count ? totals[part + lane_id()] : float2{peak, 0};
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      results[i] = mine[std::uint64_t{part + min(i, count - 1)} * packs];
    }
  };
  // From within the loop's body, the assembler would put most of the loads off until their use.
  fetch(0);
#pragma unroll 1
  for (int next = kInFlight;; next += kInFlight) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float raised = larger(peak, lane_reduce(total.x, kWarpSize, larger));
    const float kept = exp2_approx(peak - raised),
                weights = total.y * exp2_approx(total.x - raised);
    peak = raised, mass *= kept, sum = sum * sum.all(kept);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kFullMask, weights, i);
      // Past the last part, a result is a copy of that one and has no weight.
      const Pack<__half> result{weight == 0 ? uint4{} : results[i]};
      sum = fma(result.widen(), sum.all(weight), sum);
      mass += weight;
    }
    if (next >= parts) break;
    fetch(next);
  }
  const float factor = mass == 0 ? 0 : p.cache.load_scale() / mass;
  if (threadIdx.x < packs) out.as<uint4>()[pack] = Pack<T>::narrow(sum * sum.all(factor)).bits;
  discard(outputs, outputs + std::int64_t{parts} * packs);
}

}  // namespace

void merge_parts(const AttentionParams& p, const Queue& queue) {
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(merge_kernel<T>,
           {dim3(p.tokens.count * p.heads), dim3(round_up(p.cache.width / 8, kWarpSize))}, queue,
           p);
  });
}

}  // namespace spotweld::dsa
