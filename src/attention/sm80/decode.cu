// Attention for sequences of up to 16 queries, whose speed is that of reading their keys and
// values.
//
// A work tile is 16 rows. A CTA walks through the runs of keys that sm80/decode_schedule.cuh gives
// it, and each of its four warps takes a quarter of every run. A warp copies its own keys and
// values into its own ring in smem with cp.async, so it needs no barrier. The copies run ahead of
// the arithmetic, across the ends of splits and of sequences.
//
// At the end of a split the warps' results are added in order, and then the splits' are. A CTA that
// has all of a tile's splits adds them itself. Otherwise they go to scratch, and add_splits.cu
// adds them with the same arithmetic. Hidden keys and empty splits add exact zeros. So a query's
// bits depend neither on the batch, nor on the capacity of the block table, nor on the draft tokens
// after it.
//
// P is rounded to the MMA's operand type. Everything else is FP32 until the output is rounded.
#include <algorithm>
#include <bit>

#include "attention/sm80/add_splits.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

constexpr int kDecodeCtasPerSm = 2;

/// One thread of the decode kernel.
template <class Format>
class Decoder {
  static constexpr int kWarpKeys = decode_run_keys(Format::kKeyBytes) / kSm80Warps;
  static constexpr int kLaneKeys = ceil_div(kWarpKeys, kWarpSize),
                       kKeysAtOnce = kWarpKeys / kLaneKeys;
  static constexpr int kLaneColumns = Format::kVDim / kWarpSize;
  using KTile = SwizzledTile<kWarpKeys, Format::kKeyBytes>;
  using VTile = SwizzledTile<kWarpKeys, Format::kValueBytes>;
  using Softmax = OnlineSoftmax<kWarpKeys / 2>;
  using Partial = PartialRow<kLaneColumns>;
  /// A warp's ring has about 16 KB, in pairs of a K stage and a V stage.
  static constexpr int kPairBytes = KTile::kBytes + VTile::kBytes, kPairs = 16 * 1024 / kPairBytes;
  static constexpr int kRingBytes = kPairs * kPairBytes;
  /// The rings are followed by each row's total over the splits so far, and then by Q.
  static constexpr int kTotalsOffset = kSm80Warps * kRingBytes;
  static constexpr int kQOffset = kTotalsOffset + kMmaRows * kWarpSize * sizeof(Partial);

 public:
  static constexpr int kSmemBytes = kQOffset + kMmaRows * Format::kQkDim * 2;

  __device__ __forceinline__ Decoder(const DecodeParams& p, std::byte* smem)
      : p_(p), smem_(smem), warp_(warp_uniform(warp_id())) {}

  /// Finds the CTA's first run, and waits for the previous kernel.
  ///
  /// The search takes longer than reading a short sequence, and in a model the lengths were written
  /// many kernels ago. So it runs before the wait, and again afterwards only if they have changed.
  /// Meanwhile the first run is fetched into L2.
  __device__ __forceinline__ void start() {
    Sequence seen;
#pragma unroll 1
    for (bool has_waited = false;; has_waited = true) {
      const Sequence sequence = RunCursor::read_first_sequence(p_);
      const bool is_stale =
          !has_waited || sequence != seen || RunCursor::sequences_per_thread(p_) > 1;
      if (__syncthreads_or(is_stale)) cursor_.start(p_, seen = sequence);
      look_up_keys();
      if (has_waited) return;
      if (cursor_) prefetch_first_run();
      __syncwarp();
      pdl_wait();
      pdl_launch_dependents();
      fence_acquire_gpu();
    }
  }

  /// Each iteration computes the run in one pair of stages, and refills them with a later run.
  __device__ __forceinline__ void run() {
    __shared__ __align__(16) std::byte run_storage[kSm80Warps][kPairs + 1][sizeof(Run)];
    Run* const runs = reinterpret_cast<Run*>(run_storage[warp_]);
    RowScales scales;
    KeyRange unmasked;
    bool starts_tile = true;
    int to_compute = 0;
    acc_o_[0] = acc_o_[0].all(0);
#pragma unroll 1
    for (unsigned step = 0; cursor_ || to_compute > 0; ++step) {
      const int pair = step % kPairs;
      const Run& run = runs[(step + 1) % (kPairs + 1)];
      const bool computes = step >= kPairs, copies = static_cast<bool>(cursor_);
      Floats<kWarpKeys / 2> acc_s[1] = {};
      if (computes) {
        if (starts_tile) {
          scales = {p_, p_.score_scale(run.work.kv_head), load_queries(run.work)};
          unmasked = run.work.seen_by_all(p_, kMmaRows);
          softmax_ = Softmax(scales.log2);
        }
        wait_for_stage();
        gemm_qk<Format, KTile>(
            acc_s, [&](int, int i) { return load_shared_pack(q_pack(i)); },
            smem_address(k_stage(warp_, pair)));
        __syncwarp();
      }

      const std::byte* values[kLaneKeys] = {};
      if (copies) {
        const int kv_head = cursor_.work.kv_head;
        const std::byte* keys[kLaneKeys];
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i) {
          keys[i] = locations_[i].address(p_, p_.kv.k, kv_head);
          values[i] = locations_[i].address(p_, p_.kv.v, kv_head);
          locations_[i].report_bad_page(p_);
        }
        copy<KTile>(k_stage(warp_, pair), keys, p_.qk_dim);
        if (lane_id() == 0) runs[step % (kPairs + 1)] = Run::at(p_, cursor_);
        cursor_.advance(p_);
        look_up_keys();
        __syncwarp();
      }
      // Every step commits two groups, so that wait_for_stage() can count them.
      cp_async_commit();

      if (computes) {
        if (p_.softcap != 0) acc_s[0] = tanh_of_rows(acc_s[0], scales.before_tanh);
        run.work.apply_mask(p_, acc_s[0], 0, run.key + warp_ * kWarpKeys, unmasked);
        const OperandFragment<kWarpKeys / 16> probs[] = {
            to_operand_fragment<typename Format::Operand>(softmax_.update(acc_s[0], acc_o_[0]))};
        wait_for_stage();
        gemm_pv<Format, VTile>(acc_o_, probs, smem_address(v_stage(warp_, pair)));
        __syncwarp();
        starts_tile = run.ends_split && run.is_last_split;
        if (run.ends_split) {
          finish_split<0>(run, pair);
          if (run.work.has_row(p_, 8)) finish_split<1>(run, pair);
          softmax_ = Softmax(scales.log2), acc_o_[0] = acc_o_[0].all(0);
        }
      }

      if (copies) copy<VTile>(v_stage(warp_, pair), values, p_.v_dim);
      cp_async_commit();
      __syncwarp();
      to_compute += copies - computes;
    }
  }

 private:
  /// What the arithmetic needs to know of a run. By then the cursor has moved on.
  struct alignas(16) Run {
    WorkTile work;
    int key, split;
    unsigned first_cta;
    bool ends_split, is_last_split, ends_range;

    __device__ __forceinline__ static Run at(const DecodeParams& p, const RunCursor& cursor) {
      return {cursor.work,        cursor.key,           cursor.split,
              cursor.first_cta,   cursor.ends_split(p), cursor.split == cursor.splits - 1,
              cursor.ends_range()};
    }
  };

  __device__ unsigned q_pack(int step) const {
    return smem_address(smem_) + kQOffset + (step * kWarpSize + lane_id()) * kPackBytes;
  }

  /// Puts a work tile's queries in smem, and returns the scales of the lane's rows.
  __device__ __forceinline__ Floats<2> load_queries(const WorkTile& work) const {
    __shared__ float2 scales[kWarpSize];
    if (warp_ == 0) {
      QueryFragment<Format> q;
      q.load(p_, work, 0);
#pragma unroll
      for (int step = 0; step < q.packs.size(); ++step)
        store_shared_pack(q_pack(step), q.packs[step]);
      scales[lane_id()] = {q.scale[0], q.scale[1]};
    }
    __syncthreads();
    return {scales[lane_id()].x, scales[lane_id()].y};
  }

  __device__ __forceinline__ void prefetch_first_run() const {
    const auto prefetch = [](const std::byte* row, int bytes) {
#pragma unroll 1
      for (int byte = 0; row != nullptr && byte < bytes; byte += 128) prefetch_l2(row + byte);
    };
    const WorkTile& work = cursor_.work;
    if (threadIdx.x < kMmaRows) prefetch(work.address(p_, p_.q, threadIdx.x), 2 * p_.qk_dim);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      prefetch(locations_[i].address(p_, p_.kv.k, work.kv_head), p_.qk_dim * Format::kElementBytes);
      prefetch(locations_[i].address(p_, p_.kv.v, work.kv_head), p_.v_dim * Format::kElementBytes);
    }
  }

  __device__ std::byte* k_stage(int warp, int pair) const {
    return smem_ + warp * kRingBytes + pair * kPairBytes;
  }
  __device__ std::byte* v_stage(int warp, int pair) const {
    return k_stage(warp, pair) + KTile::kBytes;
  }

  __device__ __forceinline__ void look_up_keys() {
    const int key = cursor_.key + warp_ * kWarpKeys + lane_id() % kKeysAtOnce;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      locations_[i] = {p_, cursor_.work.sequence, cursor_ ? cursor_.visible : KeyRange{},
                       key + i * kKeysAtOnce};
    }
  }

  template <class Tile>
  __device__ __forceinline__ static void copy(std::byte* stage,
                                              const std::byte* const (&rows)[kLaneKeys],
                                              int width) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      gather_rows<Tile, kKeysAtOnce, /*kSpacing=*/1, /*kStreamed=*/true>(
          smem_address(stage) + i * kKeysAtOnce * Tile::kBoxRowBytes, rows[i],
          width * Format::kElementBytes);
    }
  }

  __device__ __forceinline__ static void wait_for_stage() {
    cp_async_wait<2 * kPairs - 1>();
    __syncwarp();
  }

  /// Adds up the warps' results for the first or the last 8 rows. They pass through the V stages
  /// that the warps have just read.
  template <int kHalf>
  __device__ __forceinline__ void finish_split(const Run& run, int pair) {
    __shared__ float2 warp_stats[8][kSm80Warps];
    const auto place = [&](int warp, int row, int column) {
      return reinterpret_cast<float*>(v_stage(warp, pair)) + row * Format::kVDim +
             (column ^ row % 4 * 8);
    };
    const WorkTile& work = run.work;
    const unsigned my_row = lane_id() / 4, quad_lane = lane_id() % 4;
    const RowStats stats = softmax_.stats(kHalf);
    if (quad_lane == 0) warp_stats[my_row][warp_] = {stats.max, stats.sum};
#pragma unroll
    for (int column = 0; column < Format::kVDim; column += 16) {
      const auto x = [&](int i) { return acc_o_[0][column / 2 + 2 * kHalf + i]; };
      const auto at = [&](int offset) {
        return place(warp_, my_row, column % 32 + offset) + column / 32 * 32;
      };
      if constexpr (Format::kIsFp8) {
        *reinterpret_cast<float4*>(at(4 * quad_lane)) = {x(0), x(4), x(1), x(5)};
      } else {
        *reinterpret_cast<float2*>(at(2 * quad_lane)) = {x(0), x(1)};
        *reinterpret_cast<float2*>(at(2 * quad_lane + 8)) = {x(4), x(5)};
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int row = warp_; row < 8 && work.has_row(p_, 8 * kHalf + row); row += kSm80Warps) {
      const auto of_warp = [&](int warp) {
        return Partial{{warp_stats[row][warp].x, warp_stats[row][warp].y},
                       *reinterpret_cast<const LaneColumns<kLaneColumns>*>(
                           place(warp, row, lane_id() * kLaneColumns))};
      };
      Partial sum = of_warp(0);
#pragma unroll
      for (int warp = 1; warp < kSm80Warps; ++warp) sum.add(of_warp(warp));
      add_split(run, 8 * kHalf + row, sum);
    }
    __syncthreads();
  }

  /// The CTA that has a tile's first split keeps the total of its splits. If the tile goes on in
  /// other CTAs, that total and their splits go to scratch.
  __device__ __forceinline__ void add_split(const Run& run, int row, Partial sum) const {
    if (run.first_cta == blockIdx.x) {
      Partial& saved =
          reinterpret_cast<Partial*>(smem_ + kTotalsOffset)[row * kWarpSize + lane_id()];
      Partial total = run.split == 0 ? Partial() : saved;
      total.add(sum);
      saved = sum = total;
      if (run.is_last_split) return write_row(p_, run.work.locate(p_, row), total);
      if (!run.ends_range) return;
    }
    const unsigned index = partial_index(p_, run.first_cta, row, run.split);
    partial_columns<kLaneColumns>(p_, index) = {sum.acc};
    if (lane_id() == 0) p_.partial_stats[index] = sum.stats;
  }

  const DecodeParams& p_;
  std::byte* smem_;
  unsigned warp_;
  RunCursor cursor_;                  ///< At the run that is copied next.
  KeyLocation locations_[kLaneKeys];  ///< Of this lane's keys in that run.
  Floats<Format::kVDim / 2> acc_o_[1];
  Softmax softmax_;
};

template <class Format>
__global__ void __launch_bounds__(kSm80Threads, kDecodeCtasPerSm)
    decode_kernel(const __grid_constant__ DecodeParams p) {
  extern __shared__ __align__(1024) std::byte smem[];
  Decoder<Format> decoder(p, smem);
  decoder.start();
  if (blockIdx.x == gridDim.x - 1) p.report_faults(threadIdx.x, kSm80Threads);
  __syncwarp();
  decoder.run();
}

}  // namespace

void decode_sm80(const Params& params, const SplitKv& split_kv, const QuantizedHeads& quantized,
                 const Queue& queue) {
  const int ranges =
      std::clamp(kDecodeCtasPerSm * queue.sm_count() / params.kv_heads, 1, split_kv.max_ranges);
  const unsigned ctas = ranges * params.kv_heads;
  const DecodeParams p{params,
                       split_kv,
                       FastDivmod(params.kv_heads),
                       FastDivmod(ranges),
                       std::countr_zero<unsigned>(split_kv.run_keys),
                       std::countr_zero<unsigned>(split_kv.period),
                       quantized};
  with_head_format(p, [&]<class Format> {
    constexpr int kSmemBytes = Decoder<Format>::kSmemBytes;
    launch(decode_kernel<Format>, {ctas, kSm80Threads, kSmemBytes, kSmemBytes}, queue, p);
  });
  if (p.splits > 1) add_splits(p, ctas, queue);
}

}  // namespace spotweld::fmha
