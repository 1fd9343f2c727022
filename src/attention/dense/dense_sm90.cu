// out = softmax(q @ k^T / sqrt(128)) @ v on Hopper, with no mask.
//
// A persistent block takes job after job, each 128 queries of a head. Two consumer warpgroups hold
// 64 of them each in registers, and take turns at the tensor cores: while one multiplies a tile's
// weights by its values and scores the next tile, the other makes weights of its scores. Weights
// are rounded to the operands' dtype, and all else is FP32 until the output.
//
// A long call runs at the power limit, where the time goes by the energy. So neither queries nor
// weights are read from shared memory, and the softmax is a lazy one.
#include <algorithm>
#include <cmath>

#include "attention/dense/kv_pipeline.cuh"
#include "attention/online_softmax.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace spotweld::attention {
namespace {

using namespace gpu;

constexpr int kThreads = kConsumerWarps * kWarpSize + kWarpgroupThreads;
constexpr int kRingBytes = TileRing::kSlots * TileRing::kSlotBytes;
constexpr int kStagedBoxBytes = kMmaRows * kLineBytes;
constexpr int kSharedBytes = kRingBytes + kConsumerWarps * kBoxes * kStagedBoxBytes;
constexpr int kBoxSteps = kLineBytes / kWgmmaDepthBytes;

struct Params {
  TensorMap q, k, v, out;
  int keys;
  unsigned jobs, jobs_of_a_head;
  float scale;

  struct WorkTile {
    int head, query;
  };

  __device__ WorkTile job(unsigned number) const {
    return {static_cast<int>(number / jobs_of_a_head),
            static_cast<int>(number % jobs_of_a_head * kTileTokens)};
  }

  /// The tiles go backwards, so that only the first can hang over the end.
  __device__ int first_tile() const { return (keys - 1) / kTileTokens * kTileTokens; }
};

[[maybe_unused]] __device__ __forceinline__ void produce(const Params& p, TileRing& ring) {
  if (elect_one()) p.q.prefetch_descriptor(), p.k.prefetch_descriptor(), p.v.prefetch_descriptor();
  pdl_wait();
  for (unsigned number = blockIdx.x; number < p.jobs; number += gridDim.x) {
    const auto [head, query] = p.job(number);
    ring.load(p.q, query, head);
#pragma unroll 1
    for (int key = p.first_tile(); key >= 0; key -= kTileTokens) {
      ring.load(p.k, key, head);
      ring.load(p.v, key, head);
    }
  }
}

/// One thread of a consumer warpgroup.
template <class T>
class Consumer {
 public:
  __device__ Consumer(const Params& p, TileRing& ring, unsigned warp, unsigned staging)
      : p_(p), ring_(ring), warp_(warp), staging_(staging + warp * kBoxes * kStagedBoxBytes) {}

  __device__ __forceinline__ void run() {
    pdl_wait();
    pdl_launch_dependents();
    if (warp_ >= 4) other_turn().arrive();
    for (unsigned number = blockIdx.x; number < p_.jobs; number += gridDim.x) {
      const Sums result = attend();
      write(p_.job(number), result);
    }
    if (warp_ < 4) my_turn().sync();
    tma_store_wait<0>();
  }

 private:
  using Scores = Floats<kTileTokens / 2>;
  using Sums = Floats<kHeadDim / 2>;
  using Softmax = LazySoftmax<T, kTileTokens / 2>;
  using Queries = OperandFragment<kBoxes * kBoxSteps>;
  using Weights = typename Softmax::Weights;

  __device__ __forceinline__ Sums attend() {
    const unsigned query_slot = ring_.acquire();
    const Queries queries = load_queries(query_slot);
    Scores scores;
    Sums sums = {};
    const auto score = [&](unsigned tile) {
#pragma unroll
      for (int i = 0; i < queries.size(); ++i) {
        const unsigned offset = i / kBoxSteps * kBoxBytes + i % kBoxSteps * kWgmmaDepthBytes;
        wgmma<T, kTileTokens>(scores.data, queries[i], SmemDescriptor::at(tile) + offset, i > 0);
      }
    };
    Weights weights;
    const auto mix = [&](unsigned tile) {
#pragma unroll
      for (int i = 0; i < weights.size(); ++i) {
        wgmma<T, kHeadDim>(sums.data, weights[i],
                           TransposedSmemDescriptor::at(tile, kBoxBytes).step(i), 1);
      }
    };

    Softmax softmax(p_.scale);
    take_turn(score);
    ring_.release(query_slot);  // Only their use shows that the queries have arrived.
    fence_operand(scores.data);
    weights = softmax.start(without_overhang(scores));
#pragma unroll 1
    for (int key = p_.first_tile(); key > 0; key -= kTileTokens) {
      fence_operand(sums.data);
      take_turn(mix, score);
      fence_operand(scores.data), fence_operand(sums.data);
      weights = softmax.add(scores, sums);
    }
    fence_operand(sums.data);
    take_turn(mix);
    fence_operand(sums.data);
    return softmax.finish(sums);
  }

  __device__ __forceinline__ Queries load_queries(unsigned slot) const {
    const unsigned rows = ring_.address_of(slot) + warp_ * kMmaRows * kLineBytes;
    Queries queries;
#pragma unroll
    for (int i = 0; i < queries.size(); ++i) {
      queries[i] =
          ldmatrix_x4(fragment_address<kBoxSteps>(rows + i / kBoxSteps * kBoxBytes, i % kBoxSteps));
    }
    return queries;
  }

  /// Calls each `multiply(tile)` with the ring's next one, and blocks until the products are there.
  template <class... Multiply>
  __device__ __forceinline__ void take_turn(Multiply... multiply) {
    const unsigned slots[] = {(void(multiply), ring_.acquire())...};
    my_turn().sync();
    wgmma_fence();
    const unsigned* slot = slots;
    (multiply(ring_.address_of(*slot++)), ...);
    wgmma_commit();
    other_turn().arrive();
    wgmma_wait<0>();
    for (const unsigned spent : slots) ring_.release(spent);
  }

  /// The keys past the end have come as zeros.
  __device__ __forceinline__ Scores without_overhang(const Scores& scores) const {
    const int end = p_.keys - p_.first_tile() - 2 * static_cast<int>(lane_id() % 4);
    return Scores::from([&](int i) { return i / 4 * 8 + i % 2 < end ? scores[i] : -kInfinity; });
  }

  __device__ __forceinline__ void write(const Params::WorkTile& job, const Sums& result) const {
    tma_store_fragments<kBoxes, kBoxColumns>(
        p_.out, staging_, job.query + warp_ * kMmaRows, job.head * kHeadDim, [&](int box) {
          return to_operand_fragment<T>(result.template part<kBoxColumns / 2>(box));
        });
  }

  __device__ NamedBarrier my_turn() const { return {1 + warp_ / 4, 2 * kWarpgroupThreads}; }
  __device__ NamedBarrier other_turn() const { return {2 - warp_ / 4, 2 * kWarpgroupThreads}; }

  const Params& p_;
  TileRing& ring_;
  unsigned warp_;
  unsigned staging_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) dense_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte memory[];
  __shared__ TileRing::Barriers barriers;
  TileRing ring(barriers, memory);
  const unsigned warp = pinned(warp_id());
  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<40>();
    if (warp == kConsumerWarps) produce(p, ring);
  } else {
    setmaxnreg_inc<232>();
    Consumer<T>(p, ring, warp, smem_address(memory) + kRingBytes).run();
  }
#endif
}

}  // namespace

void dense_hopper(const DenseParams& p, const Queue& queue) {
  const auto map = [&](const Matrix& matrix, int tokens, int box_rows) {
    return gpu::tensor_map(matrix, tokens, p.heads * kHeadDim, {box_rows, kBoxColumns});
  };
  const unsigned jobs_of_a_head = ceil_div(p.queries, kTileTokens);
  const Params params{map(p.q, p.queries, kTileTokens),
                      map(p.k, p.keys, kTileTokens),
                      map(p.v, p.keys, kTileTokens),
                      map(p.out, p.queries, kMmaRows),
                      p.keys,
                      p.heads * jobs_of_a_head,
                      jobs_of_a_head,
                      static_cast<float>(kLog2E / std::sqrt(kHeadDim))};
  const unsigned blocks = std::min<unsigned>(params.jobs, queue.sm_count());
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(dense_kernel<T>, {blocks, kThreads, kSharedBytes, kSharedBytes}, queue, params);
  });
}

}  // namespace spotweld::attention
