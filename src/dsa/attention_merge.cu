// Adds the parts of sparse_attention in order. A block has one head of a token, and a thread 8 of
// its columns.
#include "dsa/attention_span.cuh"
#include "gpu/launch.cuh"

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
__global__ void merge_kernel(const __grid_constant__ AttentionParams p) {
  constexpr int kInFlight = 17;
  const int packs = p.cache.width / 8, parts = p.split.parts;
  const std::int64_t first = std::int64_t{blockIdx.x} * parts;
  const auto* masses = static_cast<const float2*>(p.partial_masses) + first;
  const auto* outputs = static_cast<const uint4*>(p.partial_outputs) + first * packs;
  const uint4* mine = outputs + Span::place_of_partial(threadIdx.x, packs);
  const Row out = p.out[RowIndex{blockIdx.x % p.heads, blockIdx.x / p.heads, 0}];
  release_successor();
  wait_for_predecessor();

  Floats<8> sum = {};
  auto [peak, mass] = PartTotal();
#pragma unroll 1
  for (int part = 0; part < parts; part += kInFlight) {
    float2 totals[kInFlight];
    uint4 results[kInFlight];
    float raised = peak;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      totals[i] = part + i < parts ? masses[part + i] : float2{peak, 0};
      results[i] = part + i < parts ? mine[(part + i) * packs] : uint4{};
    }
#pragma unroll
    for (const float2& total : totals) raised = fmaxf(raised, total.x);
    const float kept = exp2_approx(peak - raised);
    peak = raised, mass *= kept, sum = sum * sum.all(kept);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = totals[i].y * exp2_approx(totals[i].x - peak);
      mass += weight;
      // A part with no mass has stored nothing.
      const Pack<__half> result{totals[i].y == 0 ? uint4{} : results[i]};
      sum = fma(result.widen(), sum.all(weight), sum);
    }
  }
  const float factor = mass == 0 ? 0 : p.cache.load_scale() / mass;
  out.as<uint4>()[threadIdx.x] = Pack<T>::narrow(sum * sum.all(factor)).bits;
  discard(outputs, outputs + std::int64_t{parts} * packs);
}

}  // namespace

void merge_parts(const AttentionParams& p, const Queue& queue) {
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(merge_kernel<T>, {dim3(p.tokens.count * p.heads), dim3(p.cache.width / 8)}, queue, p);
  });
}

}  // namespace spotweld::dsa
