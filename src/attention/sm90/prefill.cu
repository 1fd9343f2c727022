// The prefill kernel for Hopper, in the manner of FlashAttention-3. sm90/pipelines.cuh has its warp
// roles.
//
// The two consumer warpgroups ping-pong on the tensor cores. While one runs O += P @ V for a tile
// of keys and S = Q @ K^T for the next, the other runs the softmax that turns its own S into P. The
// last P @ V of a work tile shares its turn with the first Q @ K^T of the next.
//
// A loader uses TMA where it can. It gathers small pages, and tiles that reach past the visible
// keys. The consumers always see 16-bit tiles: those of an E4M3 cache come from widen_cache.cu, or
// the loader widens them itself if that scratch had no room.
//
// P is rounded to the dtype of Q. S, O and the row sums stay in FP32 until the output is rounded.
//
// A long call runs at the GPU's power limit, so its time follows the energy that it uses. To save
// energy, the WGMMAs take Q and P from registers and not from smem, and the softmax rescales O only
// when it must (online_softmax.cuh).
#include <numeric>

#include "attention/online_softmax.cuh"
#include "attention/sm90/pipelines.cuh"
#include "attention/sm90/widen_cache.cuh"

namespace spotweld::fmha {

using namespace gpu;

/// A head of 256 leaves no registers for Q.
template <class T_, int kQkDim, int kVDim_>
struct Sm90Config {
  using T = T_;
  using Pair = TilePair<kQkDim, kVDim_>;
  using KvTile = typename Pair::KTile;  ///< A narrower V uses the first boxes.
  static constexpr int kVDim = kVDim_, kKeys = Pair::kKeys;
  using Smem = Sm90Smem<2 * kQkDim, KvTile::kBytes>;
  static constexpr bool kQInRegisters = kQkDim < 256;
  static constexpr int kBoxColumns = 64, kKBoxes = kQkDim / kBoxColumns,
                       kVBoxes = kVDim / kBoxColumns;
};

/// Makes the two consumer warpgroups start their WGMMAs in turns, so that one's softmax runs during
/// the other's products. Both must take the same number of turns.
class PingPong {
 public:
  /// The arrival lets warpgroup 0 go first, and finish() balances it.
  __device__ explicit PingPong(unsigned warp) : warpgroup_(warp / 4) {
    if (warpgroup_ == 1) pass_turn();
  }

  __device__ void wait_for_turn() const {
    NamedBarrier{1 + warpgroup_, 2 * kWarpgroupThreads}.sync();
  }
  __device__ void pass_turn() const {
    NamedBarrier{2 - warpgroup_, 2 * kWarpgroupThreads}.arrive();
  }
  __device__ void finish() const {
    if (warpgroup_ == 0) wait_for_turn();
  }

 private:
  unsigned warpgroup_;
};

namespace {

struct Sm90Params : Params {
  TensorMap k_map, v_map;
  int box_keys;  ///< The keys that one TMA instruction copies, or 0 if there are no maps.
  WidenedCache widened;
  unsigned* work_counter;
};

/// Fills a stage with the keys or the values from `key` on, in any layout.
template <class Config>
__device__ __forceinline__ void gather_tile(const Params& p,
                                            Sm90Pipelines<typename Config::Smem>& pipelines,
                                            const WorkTile& work, int key, bool is_v) {
  using Tile = typename Config::KvTile;
  constexpr int kChunks = ceil_div(Config::kKeys, kWarpSize);
  KeyLocation locations[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int in_tile = min(i * kWarpSize + static_cast<int>(lane_id()), Config::kKeys - 1);
    locations[i] = {p, work.sequence, p.visible(work.sequence), key + in_tile};
  }
  const std::byte* addresses[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    addresses[i] = locations[i].address(p, is_v ? p.kv.v : p.kv.k, work.kv_head);
    locations[i].report_bad_page(p);
  }

  const unsigned stage = pipelines.acquire_stage();
  const auto gather = [&]<int kSpacing> {
    const int bytes = (is_v ? p.v_dim : p.qk_dim) * 2 / kSpacing;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const unsigned rows = stage + i * kWarpSize * Tile::kBoxRowBytes;
      if ((i + 1) * kWarpSize <= Config::kKeys) {
        gather_rows<Tile, kWarpSize, kSpacing>(rows, addresses[i], bytes);
      } else {
        gather_rows<Tile, Config::kKeys % kWarpSize, kSpacing>(rows, addresses[i], bytes);
      }
    }
    cp_async_wait_all();
  };
  if (p.kv.k.first.dtype == DType::kFloat8E4M3) {
    gather.template operator()<2>();
    widen_codes<typename Config::T, Tile>(stage);
  } else {
    gather.template operator()<1>();
  }
  pipelines.commit_writes();
}

/// Fills a stage from the widened cache and returns true, unless the tile is not there.
template <class Config>
__device__ __forceinline__ bool load_widened_tile(const WidenedCache& widened,
                                                  Sm90Pipelines<typename Config::Smem>& pipelines,
                                                  const WorkTile& work, int key, bool is_v) {
  using Pair = typename Config::Pair;
  if (widened.capacity == 0) return false;
  const int tile = warp_uniform(widened.origins[work.sequence.index]) + key / Pair::kKeys;
  if (tile >= widened.capacity) return false;
  const std::byte* pair = Pair::address(widened, work.kv_head, tile);
  const unsigned stage = pipelines.acquire_stage(),
                 bytes = is_v ? Pair::VTile::kBytes : Pair::KTile::kBytes;
  if (elect_one()) {
    pipelines.stage_barrier().arrive_expect_tx(bytes);
    tma_load_bytes(stage, pair + (is_v ? Pair::KTile::kBytes : 0), bytes,
                   pipelines.stage_barrier());
  }
  __syncwarp();
  return true;
}

/// Fills a stage with the keys or the values from `key` on. Lane i looks up the i-th box of keys.
template <class Config>
__device__ __forceinline__ void load_tile(const Sm90Params& p,
                                          Sm90Pipelines<typename Config::Smem>& pipelines,
                                          const WorkTile& work, int key, bool is_v) {
  using Tile = typename Config::KvTile;
  if (p.box_keys == 0 || !p.visible(work.sequence).covers(key, Config::kKeys)) {
    if (load_widened_tile<Config>(p.widened, pipelines, work, key, is_v)) return;
    return gather_tile<Config>(p, pipelines, work, key, is_v);
  }
  const KeyLocation location(p, work.sequence, {key, key + Config::kKeys},
                             key + lane_id() * p.box_keys);
  // TMA reads a page of -1 as zeros.
  const int my_outer = !location.is_present(p) ? -1
                       : p.cu_seqlens_k        ? 0
                                               : static_cast<int>(location.outer());
  const int boxes = is_v ? Config::kVBoxes : Config::kKBoxes, kv_head = work.kv_head;
  location.report_bad_page(p);
  __syncwarp();
  const unsigned stage = pipelines.acquire_stage();
  Mbarrier& full = pipelines.stage_barrier();
  if (elect_one()) full.arrive_expect_tx(boxes * Tile::kBoxBytes);
#pragma unroll 1
  for (int row = 0, lane = 0; row < Config::kKeys; row += p.box_keys, ++lane) {
    const int outer = __shfl_sync(kFullMask, my_outer, lane),
              token = __shfl_sync(kFullMask, location.token(), lane);
    if (!elect_one()) continue;
#pragma unroll
    for (int box = 0; box < Config::kKBoxes; ++box) {
      if (box >= boxes) break;
      (is_v ? p.v_map : p.k_map)
          .load(stage + box * Tile::kBoxBytes + row * Tile::kBoxRowBytes, kv_head, outer, token,
                box * Config::kBoxColumns, full);
    }
  }
  __syncwarp();
}

/// One thread of a consumer warpgroup.
template <class Config>
class Consumer {
  using T = typename Config::T;
  using Pipelines = Sm90Pipelines<typename Config::Smem>;
  using Softmax = OnlineSoftmax<Config::kKeys / 2>;

 public:
  __device__ Consumer(const Params& p, Pipelines& pipelines, unsigned warp)
      : p_(p), pipelines_(pipelines), warp_(warp), ping_pong_(warp) {}

  /// Each iteration is a tile of keys that starts a work tile, or that needs a mask or a softcap.
  __device__ __forceinline__ void run() {
    const ScheduledTile *work = &pipelines_.next_work(), *finished = nullptr;
    KeyTiles keys = work->keys;
    int key = keys.top;
    bool has_k = static_cast<bool>(*work), has_v = false;
    if (has_k) q_.load(pipelines_, warp_);
#pragma unroll 1
    while (has_k || has_v) {
      // The kernel's first turn has no V and its last has no K. They multiply by the other tile
      // instead, and drop the result. More copies of this code would overflow the instruction
      // cache.
      StagePair stages{};
      if (has_v) stages.v = stages.k = pipelines_.next_full_stage();
      if (has_k) stages.k = pipelines_.next_full_stage();
      if (!has_v) stages.v = stages.k;
      start_gemms(stages);
      // What needs neither S nor O runs while the tensor cores are busy.
      OutputRows out{};
      if (key == keys.top && has_v) {
        out =
            finished->finish(p_, warp_ * kMmaRows, [&](int half) { return softmax_.stats(half); });
        pipelines_.release(*finished);
      }
      const bool is_masked = !keys.unmasked.covers(key, Config::kKeys);
      ScoreMask<Config::kKeys / 2> mask;
      if (is_masked) mask = work->mask<Config::kKeys / 2>(p_, warp_ * kMmaRows, key);
      finish_gemms();
      if (has_v) pipelines_.release_stage(stages.v);
      if (has_k) pipelines_.release_stage(stages.k);
      if (has_k && key == keys.bottom) q_.finish(pipelines_, warp_);

      if (key == keys.top) {
        if (has_v) out.store(kDTypeOf<T>, p_.v_dim, acc_o_);
        if (!has_k) break;
        softmax_ = Softmax(Floats<2>::all(work->scale.log2));
        has_o_ = false;
      }
      if (p_.softcap != 0) acc_s_ = tanh_of_rows(acc_s_, Floats<2>::all(work->scale.before_tanh));
      if (is_masked) mask.apply(acc_s_);
      probs_ = to_operand_fragment<T>(softmax_.update(acc_s_, acc_o_));
      has_v = true;

      key -= Config::kKeys;
      // With Q in smem the last tile stays in this loop, which releases Q as early as it can.
      const int lowest = max(keys.unmasked.begin, keys.bottom + (Config::kQInRegisters ? 0 : 1));
      if (p_.softcap == 0 && KeyRange{lowest, keys.unmasked.end}.covers(key, Config::kKeys))
        attend_unmasked(key, lowest);
      if (key < keys.bottom) {
        finished = work, work = &pipelines_.next_work();
        keys = work->keys, key = keys.top;
        has_k = static_cast<bool>(*work);
        if (has_k) q_.load(pipelines_, warp_);
      }
    }
    ping_pong_.finish();
  }

 private:
  /// The mainloop, for the tiles from `key` down to `lowest`. A warpgroup's softmax and its
  /// bookkeeping must fit in the other's turn, and each branch or barrier wait takes about 40
  /// cycles. So the loop has few, and waits for the next stages while its WGMMAs run if the ring is
  /// long enough.
  __device__ __forceinline__ void attend_unmasked(int& key, int lowest) {
    constexpr bool kWaitsEarly = Config::Smem::kStages >= 6;
    StagePair next{};
    if constexpr (kWaitsEarly) next = pipelines_.next_full_pair();
#pragma unroll 1
    do {
      const StagePair stages = kWaitsEarly ? next : pipelines_.next_full_pair();
      start_gemms(stages);
      key -= Config::kKeys;
      if (kWaitsEarly && key >= lowest) next = pipelines_.next_full_pair();
      finish_gemms();
      pipelines_.release_stage(stages.v), pipelines_.release_stage(stages.k);
      const auto probs = softmax_.lazy_update(acc_s_);
      probs_ = to_operand_fragment<T>(probs);
      // The compiler would otherwise round P after the branch, and hold all of it in FP32 until
      // then.
#pragma unroll
      for (int i = 0; i < probs_.size(); ++i) materialize(probs_[i]);
      if (!softmax_.accept(probs)) probs_ = to_operand_fragment<T>(softmax_.update(acc_s_, acc_o_));
    } while (key >= lowest);
  }

  /// Takes one turn, in which it starts Q @ K^T and then P @ V.
  __device__ __forceinline__ void start_gemms(StagePair stages) {
    const auto values =
        TransposedSmemDescriptor::at(pipelines_.stage_address(stages.v), Config::KvTile::kBoxBytes);
    fence_operand(acc_o_.data);
    ping_pong_.wait_for_turn();
    wgmma_fence();
    q_.template multiply<Config::kKeys>(acc_s_.data, pipelines_.stage_address(stages.k));
#pragma unroll
    for (int i = 0; i < probs_.size(); ++i)
      wgmma<T, Config::kVDim>(acc_o_.data, probs_[i], values.advance_k(i), i > 0 || has_o_);
    has_o_ = true;
    wgmma_commit();
    ping_pong_.pass_turn();
  }

  __device__ __forceinline__ void finish_gemms() {
    wgmma_wait<0>();
    fence_operand(acc_s_.data), fence_operand(acc_o_.data);
  }

  const Params& p_;
  Pipelines& pipelines_;
  unsigned warp_;
  PingPong ping_pong_;
  QueryOperand<T, typename Config::Smem, Config::kQInRegisters> q_;
  Floats<Config::kKeys / 2> acc_s_;
  OperandFragment<Config::kKeys / 16> probs_;
  Floats<Config::kVDim / 2> acc_o_;
  bool has_o_ = false;  ///< Until a work tile's first P @ V, `acc_o_` holds the previous tile's.
  Softmax softmax_;
};

template <class Config>
__global__ void __launch_bounds__(kSm90Threads, 1)
    prefill_sm90_kernel(const __grid_constant__ Sm90Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pipelines = Sm90Pipelines<typename Config::Smem>;
  extern __shared__ __align__(1024) std::byte smem[];
  __shared__ typename Pipelines::Storage storage;
  if (threadIdx.x == 0 && p.box_keys > 0)
    p.k_map.prefetch_descriptor(), p.v_map.prefetch_descriptor();
  Pipelines pipelines(storage, smem);
  const unsigned warp = warp_uniform(warp_id());
  pdl_wait();
  pdl_launch_dependents();
  if (warp < kConsumerWarps) {
    setmaxnreg_inc<232>();
    Consumer<Config>(p, pipelines, warp).run();
  } else {
    setmaxnreg_dec<40>();
    if (warp == kConsumerWarps) {
      pipelines.template schedule<Config::kKeys>(p, p.q, 2 * p.qk_dim, p.work_counter);
    } else {
      pipelines.template load_tiles<Config::kKeys>(p, p.q, 2 * p.qk_dim, warp - kConsumerWarps - 1,
                                                   [&](const WorkTile& work, int key, bool is_v) {
                                                     load_tile<Config>(p, pipelines, work, key,
                                                                       is_v);
                                                   });
    }
  }
#endif
}

}  // namespace

void prefill_sm90(const Params& params, const WidenedCache& widened, unsigned* work_counter,
                  const Queue& queue) {
  const KvPages& kv = params.kv;
  const RowIndex extents = params.block_table
                               ? RowIndex{params.kv_heads, kv.page_size.divisor(), kv.num_pages}
                               : RowIndex{params.kv_heads, params.max_keys,
                                          params.cu_seqlens_k ? 1 : params.num_sequences};
  const bool suits_maps = kv.k.first.dtype != DType::kFloat8E4M3 && suits_tma(kv.k, extents) &&
                          suits_tma(kv.v, extents);
  const PrefillGrid grid = prepare_prefill_grid(params, work_counter, queue);
  with_half_dtype(params.q.first.dtype, [&]<class T> {
    with_head_dims(params, [&]<int kQkDim, int kVDim> {
      using Config = Sm90Config<T, kQkDim, kVDim>;
      Sm90Params p{params, {}, {}, 0, widened, grid.work_counter};
      // A box lies within one page, and holds whole groups of the swizzle's 8 rows.
      const int box_keys =
          p.block_table ? std::gcd(Config::kKeys, kv.page_size.divisor()) : Config::kKeys;
      if (suits_maps && box_keys % 8 == 0) {
        p.box_keys = box_keys;
        p.k_map = {kv.k, extents, p.qk_dim, {box_keys, Config::kBoxColumns}};
        p.v_map = {kv.v, extents, p.v_dim, {box_keys, Config::kBoxColumns}};
      }
      constexpr int kSmemBytes = Config::Smem::kBytes;
      launch(prefill_sm90_kernel<Config>, {grid.ctas, kSm90Threads, kSmemBytes, kSmemBytes}, queue,
             p);
    });
  });
}

}  // namespace spotweld::fmha
