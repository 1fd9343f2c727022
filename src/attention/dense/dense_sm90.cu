// O = softmax(Q @ K^T / sqrt(128)) @ V on Hopper, with no mask, in the manner of FlashAttention-3.
//
// The kernel is persistent, and a work tile is 128 queries of one head. One producer warp loads Q
// and then the K and V tiles with TMA (kv_pipeline.cuh). Two consumer warpgroups own 64 queries
// each, and ping-pong on the tensor cores. While one runs O += P @ V for a KV tile and
// S = Q @ K^T for the next tile, the other runs the softmax that turns its own S into P. Each warp
// stores its 16 rows of O through smem with TMA.
//
// P is rounded to the operands' dtype. S, O and the row sums stay in FP32 until the output is
// rounded.
//
// A long call runs at the GPU's power limit, so its time follows the energy that it uses. To save
// energy, the WGMMAs take Q and P from registers and not from smem, and the softmax rescales O only
// when it must (online_softmax.cuh).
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
constexpr int kPipelineBytes = KvPipeline::kStages * KvPipeline::kStageBytes;
constexpr int kStagedBoxBytes = kMmaRows * kBoxRowBytes;
constexpr int kSmemBytes = kPipelineBytes + kConsumerWarps * kBoxes * kStagedBoxBytes;
constexpr int kWgmmasPerBox = kBoxRowBytes / kWgmmaKBytes;

struct Params {
  TensorMap q, k, v, out;
  int keys;
  unsigned work_tiles, tiles_per_head;
  float scale;  ///< The softmax scale times log2(e).

  struct WorkTile {
    int head, query;
  };

  __device__ WorkTile work_tile(unsigned work_id) const {
    return {static_cast<int>(work_id / tiles_per_head),
            static_cast<int>(work_id % tiles_per_head * kTileTokens)};
  }

  /// KV tiles are visited from last to first, so that only the first iteration needs a mask.
  __device__ int last_tile_start() const { return (keys - 1) / kTileTokens * kTileTokens; }
};

/// The body of the producer warp.
[[maybe_unused]] __device__ __forceinline__ void produce(const Params& p, KvPipeline& pipeline) {
  if (elect_one()) p.q.prefetch_descriptor(), p.k.prefetch_descriptor(), p.v.prefetch_descriptor();
  pdl_wait();
  for (unsigned work_id = blockIdx.x; work_id < p.work_tiles; work_id += gridDim.x) {
    const auto [head, query] = p.work_tile(work_id);
    pipeline.load(p.q, query, head);
#pragma unroll 1
    for (int key = p.last_tile_start(); key >= 0; key -= kTileTokens) {
      pipeline.load(p.k, key, head);
      pipeline.load(p.v, key, head);
    }
  }
}

/// One thread of a consumer warpgroup.
template <class T>
class Consumer {
 public:
  __device__ Consumer(const Params& p, KvPipeline& pipeline, unsigned warp, unsigned staging)
      : p_(p),
        pipeline_(pipeline),
        warp_(warp),
        staging_(staging + warp * kBoxes * kStagedBoxBytes) {}

  __device__ __forceinline__ void run() {
    pdl_wait();
    pdl_launch_dependents();
    // This arrival lets warpgroup 0 go first. The sync after the loop balances it.
    if (warp_ >= 4) other_turn().arrive();
    for (unsigned work_id = blockIdx.x; work_id < p_.work_tiles; work_id += gridDim.x) {
      const AccO o = mainloop();
      store(p_.work_tile(work_id), o);
    }
    if (warp_ < 4) my_turn().sync();
    tma_store_wait<0>();
  }

 private:
  using AccS = Floats<kTileTokens / 2>;
  using AccO = Floats<kHeadDim / 2>;
  using Softmax = OnlineSoftmax<T, kTileTokens / 2>;
  using QFragment = OperandFragment<kBoxes * kWgmmasPerBox>;
  using PFragment = typename Softmax::PFragment;

  /// Runs one work tile's queries over all the keys, and returns the normalized O.
  __device__ __forceinline__ AccO mainloop() {
    const unsigned q_stage = pipeline_.next_full_stage();
    const QFragment q = load_q(q_stage);
    AccS acc_s;
    AccO acc_o = {};
    const auto gemm_qk = [&](unsigned tile) {
#pragma unroll
      for (int i = 0; i < q.size(); ++i) {
        const unsigned offset = i / kWgmmasPerBox * kBoxBytes + i % kWgmmasPerBox * kWgmmaKBytes;
        wgmma<T, kTileTokens>(acc_s.data, q[i], SmemDescriptor::at(tile) + offset, i > 0);
      }
    };
    PFragment p;
    const auto gemm_pv = [&](unsigned tile) {
#pragma unroll
      for (int i = 0; i < p.size(); ++i) {
        wgmma<T, kHeadDim>(acc_o.data, p[i],
                           TransposedSmemDescriptor::at(tile, kBoxBytes).advance_k(i), 1);
      }
    };

    Softmax softmax(p_.scale);
    run_gemms(gemm_qk);
    // Q's stage is released only after the first WGMMA, which proves that ldmatrix has finished.
    pipeline_.consumer_release(q_stage);
    fence_operand(acc_s.data);
    p = softmax.start(mask_past_end(acc_s));
#pragma unroll 1
    for (int key = p_.last_tile_start(); key > 0; key -= kTileTokens) {
      fence_operand(acc_o.data);
      run_gemms(gemm_pv, gemm_qk);
      fence_operand(acc_s.data), fence_operand(acc_o.data);
      p = softmax.update(acc_s, acc_o);
    }
    fence_operand(acc_o.data);
    run_gemms(gemm_pv);
    fence_operand(acc_o.data);
    return softmax.normalize(acc_o);
  }

  __device__ __forceinline__ QFragment load_q(unsigned stage) const {
    const unsigned rows = pipeline_.stage_address(stage) + warp_ * kMmaRows * kBoxRowBytes;
    QFragment q;
#pragma unroll
    for (int i = 0; i < q.size(); ++i) {
      q[i] = ldmatrix_x4(
          fragment_address<kWgmmasPerBox>(rows + i / kWgmmasPerBox * kBoxBytes, i % kWgmmasPerBox));
    }
    return q;
  }

  /// One ping-pong turn. It calls each `gemms(tile)` with the next stage, passes the turn to the
  /// other warpgroup, waits for the WGMMAs, and releases those stages.
  template <class... Gemms>
  __device__ __forceinline__ void run_gemms(Gemms... gemms) {
    // Waits for one full stage for each GEMM.
    const unsigned stages[] = {(void(gemms), pipeline_.next_full_stage())...};
    my_turn().sync();
    wgmma_fence();
    const unsigned* stage = stages;
    (gemms(pipeline_.stage_address(*stage++)), ...);
    wgmma_commit();
    other_turn().arrive();
    wgmma_wait<0>();
    for (const unsigned used : stages) pipeline_.consumer_release(used);
  }

  /// TMA fills the keys past the end with zeros, so their scores must be set to -inf.
  __device__ __forceinline__ AccS mask_past_end(const AccS& acc_s) const {
    // Element i is in column i / 4 * 8 + i % 2, counted from the lane's first (gpu/mma.cuh).
    const int end = p_.keys - p_.last_tile_start() - 2 * static_cast<int>(lane_id() % 4);
    return AccS::from([&](int i) { return i / 4 * 8 + i % 2 < end ? acc_s[i] : -kInfinity; });
  }

  __device__ __forceinline__ void store(const Params::WorkTile& work, const AccO& o) const {
    tma_store_fragments<kBoxes, kBoxColumns>(
        p_.out, staging_, work.query + warp_ * kMmaRows, work.head * kHeadDim,
        [&](int box) { return to_operand_fragment<T>(o.template part<kBoxColumns / 2>(box)); });
  }

  __device__ NamedBarrier my_turn() const { return {1 + warp_ / 4, 2 * kWarpgroupThreads}; }
  __device__ NamedBarrier other_turn() const { return {2 - warp_ / 4, 2 * kWarpgroupThreads}; }

  const Params& p_;
  KvPipeline& pipeline_;
  unsigned warp_;
  unsigned staging_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) dense_kernel(const __grid_constant__ Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte smem[];
  __shared__ KvPipeline::Barriers barriers;
  KvPipeline pipeline(barriers, smem);
  const unsigned warp = warp_uniform(warp_id());
  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<40>();
    if (warp == kConsumerWarps) produce(p, pipeline);
  } else {
    setmaxnreg_inc<232>();
    Consumer<T>(p, pipeline, warp, smem_address(smem) + kPipelineBytes).run();
  }
#endif
}

}  // namespace

void dense_sm90(const DenseParams& p, const Queue& queue) {
  const auto map = [&](const Matrix& matrix, int tokens, int box_rows) {
    return gpu::tensor_map(matrix, tokens, p.heads * kHeadDim, {box_rows, kBoxColumns});
  };
  const unsigned tiles_per_head = ceil_div(p.queries, kTileTokens);
  const Params params{map(p.q, p.queries, kTileTokens),
                      map(p.k, p.keys, kTileTokens),
                      map(p.v, p.keys, kTileTokens),
                      map(p.out, p.queries, kMmaRows),
                      p.keys,
                      p.heads * tiles_per_head,
                      tiles_per_head,
                      static_cast<float>(kLog2E / std::sqrt(kHeadDim))};
  const unsigned ctas = std::min<unsigned>(params.work_tiles, queue.sm_count());
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    launch(dense_kernel<T>, {ctas, kThreads, kSmemBytes, kSmemBytes}, queue, params);
  });
}

}  // namespace spotweld::attention
