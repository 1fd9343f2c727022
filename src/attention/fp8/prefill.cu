// The prefill kernel for Hopper's 8-bit tensor cores. sm90/pipelines.cuh has its warp roles, and
// fp8/layout.hpp its operands. For each tile of keys, a consumer warpgroup computes:
//
//   S = Q @ K^T                  in INT8, which is exact
//   P = 448 * 2^(S - tile_max)   as E4M3, scaled by the row's maximum in this tile alone
//   O += factor * (P @ V)        with the factor undoing that scale
//
// A scale for each tile keeps the many small weights of a long sequence from underflowing. The FP8
// tensor cores keep only about 14 bits of a sum's mantissa, so each product starts from zero and is
// added in FP32.
//
// At twice the tensor rate, an exponential for each score would set the pace. But an E4M3 code is
// within 4% of being linear in the logarithm of its value, so P's codes are just 8 * S + a
// constant, rounded. The row sum is that of those same codes, and comes from a row of ones in V.
//
// In the mainloop, P @ V runs during the next tile's softmax. Values 256 wide leave no registers
// for that. A warpgroup then does one step at a time, with V in two slices, and the other
// warpgroup fills the gaps.
#include "attention/fp8/layout.hpp"
#include "attention/online_softmax.cuh"
#include "attention/sm90/pipelines.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

/// A WGMMA reads V in groups of 8 rows, so a stage has room for 7 more after the row of ones.
template <class Layout>
using Fp8Smem = Sm90Smem<Layout::kQkDim, Layout::kKCodeBytes + 1024>;

/// One thread of a consumer warpgroup.
template <class Layout>
class Fp8Consumer {
  using Pipelines = Sm90Pipelines<Fp8Smem<Layout>>;
  static constexpr int kKeys = Layout::kKeys, kScores = kKeys / 2;
  using Scores = Floats<kScores>;
  /// P as the WGMMA's operand, and before that with each code in the low byte of 16 bits.
  using Codes = OperandFragment<kKeys / kWgmmaKBytes>;
  using CodePairs = std::array<unsigned, kScores / 2>;

 public:
  __device__ Fp8Consumer(const Fp8Params& p, Pipelines& pipelines, unsigned warp)
      : p_(p), pipelines_(pipelines), warp_(warp) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (const ScheduledTile* work = &pipelines_.next_work(); *work;
         work = &pipelines_.next_work()) {
      attend(*work);
      pipelines_.release(*work);
    }
  }

 private:
  static constexpr bool kOverlaps = Layout::kVDim <= 128;
  static constexpr int kSliceColumns = std::min(Layout::kVDim, 128),
                       kSlices = Layout::kVDim / kSliceColumns;

  /// The factors that turn a tile's product into terms of the row sum and of O.
  struct Weights {
    Floats<2> sum, out;
  };

  /// A slice of the product of P and V. The last slice has 8 more columns, which begin with the
  /// sum.
  template <int kSlice>
  using Product = Floats<(kSliceColumns + (kSlice == kSlices - 1 ? kMmaColumns : 0)) / 2>;

  static constexpr float kLargestCode = 126, kLargestValue = 448;

  __device__ __forceinline__ QueryTerms query_terms(const WorkTile& work, int half) const {
    const std::byte* terms =
        work.address(p_, p_.operands.q_terms, warp_ * kMmaRows + lane_id() / 4 + 8 * half);
    return terms != nullptr ? *reinterpret_cast<const QueryTerms*>(terms) : QueryTerms{0, 0};
  }

  __device__ __forceinline__ void attend(const ScheduledTile& work) {
    q_scale_ = Floats<2>::from([&](int half) {
      return query_terms(work, half).scale * (p_.softcap != 0 ? 1 : work.scale.log2);
    });
    q_.load(pipelines_, warp_);
    acc_o_ = {}, row_sum_ = {}, row_max_ = Floats<2>::all(kNoMax);
    const KeyTiles keys = work.keys;
    // With larger scales, rounding a score could carry its code past the largest.
    const unsigned* largest = p_.largest_scales(work.sequence.index, work.kv_head);
    const bool has_small_scores =
        warp_uniform(p_.softcap == 0 &&
                     from_bits(largest[0]) * from_bits(largest[1]) * work.scale.log2 < 0x1p-4F);
    const auto is_unmasked = [&](int key) {
      return has_small_scores && key >= keys.bottom && keys.unmasked.covers(key, kKeys);
    };
#pragma unroll 1
    for (int key = keys.top; key >= keys.bottom;) {
      int products[kScores];
      const unsigned k = pipelines_.next_full_stage();
      start_qk(products, k);
      const Floats<2> scale = read_scales(k);
      finish_qk<0>(products, k);
      pack_codes(!kOverlaps && is_unmasked(key)
                     ? encode_unmasked(products, scale, tile_max_)
                     : encode_any(work, key, products, scale, tile_max_));
      if (row_max_lags()) raise_row_max();
      key -= kKeys;
      if constexpr (kOverlaps) {
        if (is_unmasked(key)) attend_unmasked(key, max(keys.unmasked.begin, keys.bottom));
      }
      if (key < keys.bottom) q_.finish(pipelines_, warp_);
      accumulate();
    }

    const OutputRows out = work.finish(p_, warp_ * kMmaRows, [&](int half) {
      const float sum = __shfl_sync(kFullMask, row_sum_[half], 0, 4);
      const float offset = p_.softcap != 0 ? 0 : query_terms(work, half).offset * work.scale.log2;
      return sum == 0 ? RowStats() : RowStats{row_max_[half] + offset, sum};
    });
    out.store(p_.out.first.dtype, p_.v_dim, acc_o_);
  }

  __device__ __forceinline__ void start_qk(int (&products)[kScores], unsigned stage) const {
    wgmma_fence();
    q_.template multiply<kKeys>(products, pipelines_.stage_address(stage));
    wgmma_commit();
  }

  /// Returns the scale of each row's scores in the K tile of a stage, and notes that of its V.
  __device__ __forceinline__ Floats<2> read_scales(unsigned stage) {
    const auto& scales = *static_cast<const TileScales*>(
        __cvta_shared_to_generic(pipelines_.stage_address(stage) + Layout::kKCodeBytes));
    v_scale_ = scales.values;
    return q_scale_ * Floats<2>::all(scales.keys[lane_id() % 4]);
  }

  /// Waits for Q @ K^T, after which kPending groups of WGMMAs were started.
  template <int kPending>
  __device__ __forceinline__ void finish_qk(int (&products)[kScores], unsigned stage) {
    wgmma_wait<kPending>();
    fence_operand(products);
    pipelines_.release_stage(stage);
  }

  /// The mainloop, for the tiles from `key` down to `lowest`, which have no mask and no softcap.
  __device__ __forceinline__ void attend_unmasked(int& key, int lowest) {
#pragma unroll 1
    do {
      const StagePair stages = pipelines_.next_full_pair();
      int products[kScores];
      Product<0> product;
      start_qk(products, stages.k);
      start_pv<0>(product, stages.v);
      Weights weights = weigh();
      const Floats<2> scale = read_scales(stages.k);
      finish_qk<1>(products, stages.k);
      const CodePairs pairs = encode_unmasked(products, scale, tile_max_);
      // This branch also keeps ptxas from moving the wait for P @ V ahead of the softmax.
      if (row_max_lags()) [[unlikely]] {
        const Floats<2> correction = raise_row_max();
        weights = {weights.sum * correction, weights.out * correction};
      }
      add_product<0>(product, weights, stages.v);
      pack_codes(pairs);
    } while ((key -= kKeys) >= lowest);
  }

  /// Returns the codes of P for a tile with no mask and no softcap.
  __device__ __forceinline__ static CodePairs encode_unmasked(const int (&products)[kScores],
                                                              const Floats<2>& scale,
                                                              Floats<2>& tile_max) {
    tile_max = Floats<2>::from([&](int half) {
      int largest[2] = {products[2 * half], products[2 * half + 1]};
#pragma unroll
      for (int i = 4 + 2 * half; i < kScores; i += 4) {
        largest[i / 4 % 2] = __vimax3_s32(largest[i / 4 % 2], products[i], products[i + 1]);
      }
      return lane_max(max(largest[0], largest[1]) * scale[half], 4);
    });
    return encode(Scores::from([&](int i) { return static_cast<float>(products[i]); }), scale,
                  tile_max);
  }

  /// Returns the codes of P for any tile.
  __device__ __forceinline__ CodePairs encode_any(const ScheduledTile& work, int key,
                                                  const int (&products)[kScores],
                                                  const Floats<2>& scale,
                                                  Floats<2>& tile_max) const {
    Scores scores =
        scale_rows(Scores::from([&](int i) { return static_cast<float>(products[i]); }), scale);
    if (p_.softcap != 0) {
      const auto offset = Floats<2>::from([&](int half) { return query_terms(work, half).offset; });
      scores = Scores::from([&](int i) { return scores[i] + offset[row_of(i)]; });
      scores = tanh_of_rows(scores, Floats<2>::all(work.scale.before_tanh)) *
               Scores::all(work.scale.log2);
    }
    work.apply_mask(p_, scores, warp_ * kMmaRows, key, work.keys.unmasked);
    tile_max = row_max(scores).map([](float max) { return fmaxf(max, kNoMax); });
    return encode(Scores::from([&](int i) { return scores[i] - tile_max[row_of(i)]; }),
                  Floats<2>::all(1), {});
  }

  /// Rounds 8 * (scale * x - max) + kLargestCode to integers, and negative ones to 0. Times 2^-24,
  /// an integer is a subnormal FP16 with those bits, so one conversion does that for two values.
  __device__ __forceinline__ static CodePairs encode(const Scores& x, const Floats<2>& scale,
                                                     const Floats<2>& max) {
    constexpr float kUnit = 0x1p-24F;
    const Floats<2> slope = scale * scale.all(8 * kUnit);
    const Floats<2> intercept = fma(max, max.all(-8 * kUnit), max.all(kLargestCode * kUnit));
    CodePairs pairs;
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const int half = row_of(i);
      pairs[i / 2] = to_halves_relu(fmaf(x[i], slope[half], intercept[half]),
                                    fmaf(x[i + 1], slope[half], intercept[half]));
    }
    return pairs;
  }

  /// Makes the operand of the next P @ V. The WGMMAs that read the previous one must have finished.
  __device__ __forceinline__ void pack_codes(const CodePairs& pairs) {
    const auto word = [&](int i) { return __byte_perm(pairs[i], pairs[i + 2], 0x6420); };
#pragma unroll
    for (int i = 0; i < codes_.size(); ++i)
      codes_[i] = {word(8 * i), word(8 * i + 1), word(8 * i + 4), word(8 * i + 5)};
  }

  template <int kSlice>
  __device__ __forceinline__ void start_pv(Product<kSlice>& product, unsigned stage) const {
    const auto values =
        SmemDescriptor::at(pipelines_.stage_address(stage)) + kSlice * kSliceColumns * kKeys;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < codes_.size(); ++i) {
      wgmma<__nv_fp8_e4m3, 2 * sizeof product / sizeof(float)>(product.data, codes_[i],
                                                               values + i * kWgmmaKBytes, i > 0);
    }
    wgmma_commit();
  }

  /// Waits for a slice of P @ V, and adds it to O.
  template <int kSlice>
  __device__ __forceinline__ void add_product(Product<kSlice>& product, const Weights& weights,
                                              unsigned stage) {
    constexpr int kElements = kSliceColumns / 2;
    wgmma_wait<0>();
    fence_operand(product.data);
    if constexpr (kSlice == kSlices - 1) {
      pipelines_.release_stage(stage);
      row_sum_ = fma({product[kElements], product[kElements + 2]}, weights.sum, row_sum_);
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      float& total = acc_o_.data[kSlice * kElements + i];
      total = fmaf(product[i], weights.out[row_of(i)], total);
      materialize(total);
    }
  }

  /// Adds the product of P and the next V tile to O.
  __device__ __forceinline__ void accumulate() {
    const unsigned v = pipelines_.next_full_stage();
    Product<0> first;
    start_pv<0>(first, v);
    const Weights weights = weigh();
    add_product<0>(first, weights, v);
    if constexpr (kSlices == 2) {
      Product<1> second;
      start_pv<1>(second, v);
      add_product<1>(second, weights, v);
    }
  }

  /// O is FP32, so the row max may lag far behind the tiles'. This is true if it lags too far.
  __device__ __forceinline__ bool row_max_lags() const {
    constexpr float kMaxLag = 16;
    return __any_sync(kFullMask,
                      fmaxf(tile_max_[0] - row_max_[0], tile_max_[1] - row_max_[1]) > kMaxLag);
  }

  /// Raises the row max to the tile's, and returns the factor by which that shrinks earlier terms.
  __device__ __forceinline__ Floats<2> raise_row_max() {
    const auto new_max =
        Floats<2>::from([&](int half) { return fmaxf(row_max_[half], tile_max_[half]); });
    const Floats<2> correction = exp2(row_max_ - new_max);
    row_max_ = new_max, row_sum_ = row_sum_ * correction, acc_o_ = scale_rows(acc_o_, correction);
    return correction;
  }

  /// Returns the weights of the current P.
  __device__ __forceinline__ Weights weigh() const {
    const Floats<2> weight = exp2(tile_max_ - row_max_) * Floats<2>::all(1 / kLargestValue);
    return {weight, weight * Floats<2>::all(v_scale_)};
  }

  const Fp8Params& p_;
  Pipelines& pipelines_;
  unsigned warp_;
  QueryOperand<std::int8_t, Fp8Smem<Layout>, (Layout::kVDim == 64)> q_;
  Floats<Layout::kVDim / 2> acc_o_;
  /// The P whose product with V comes next, its row max, and the scale of that V.
  Codes codes_;
  Floats<2> tile_max_;
  float v_scale_;
  Floats<2> q_scale_, row_max_;
  Floats<2> row_sum_;  ///< Only the first of the four lanes that share a row has it.
};

template <class Layout>
__global__ void __launch_bounds__(kSm90Threads, 1)
    prefill_fp8_kernel(const __grid_constant__ Fp8Params p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pipelines = Sm90Pipelines<Fp8Smem<Layout>>;
  extern __shared__ __align__(1024) std::byte smem[];
  __shared__ typename Pipelines::Storage storage;
  Pipelines pipelines(storage, smem);
  const unsigned warp = warp_uniform(warp_id());
  pdl_wait();
  pdl_launch_dependents();
  if (warp < kConsumerWarps) {
    setmaxnreg_inc<232>();
    Fp8Consumer<Layout>(p, pipelines, warp).run();
  } else {
    setmaxnreg_dec<40>();
    const auto load = [&](const WorkTile& work, int key, bool is_v) {
      const std::byte* k_tile = Layout::tile(p, p.operands, work.sequence, work.kv_head, key);
      const unsigned stage = pipelines.acquire_stage(),
                     bytes = is_v ? Layout::kVBytes : Layout::kKBytes;
      if (elect_one()) {
        pipelines.stage_barrier().arrive_expect_tx(bytes);
        tma_load_bytes(stage, k_tile + (is_v ? Layout::kKBytes : 0), bytes,
                       pipelines.stage_barrier());
      }
      __syncwarp();
    };
    if (warp == kConsumerWarps) {
      pipelines.template schedule<Layout::kKeys>(p, p.operands.q, Layout::kQkDim, p.work_counter);
    } else {
      pipelines.template load_tiles<Layout::kKeys>(p, p.operands.q, Layout::kQkDim,
                                                   warp - kConsumerWarps - 1, load);
    }
  }
#endif
}

}  // namespace

void prefill_fp8(const Params& p, const Fp8Operands& operands, unsigned* work_counter,
                 const Queue& queue) {
  const PrefillGrid grid = prepare_prefill_grid(p, work_counter, queue);
  with_fp8_layout(p, [&]<class Layout> {
    constexpr int kSmemBytes = Fp8Smem<Layout>::kBytes;
    launch(prefill_fp8_kernel<Layout>, {grid.ctas, kSm90Threads, kSmemBytes, kSmemBytes}, queue,
           Fp8Params{p, operands, grid.work_counter});
  });
}

}  // namespace spotweld::fmha
