// The portable prefill kernel, in the manner of FlashAttention-2.
//
// A CTA runs one work tile. Its four warps own different rows, and share one tile of keys and one
// of values in smem, each of which cp.async refills while the other is in use. Each lane parks its
// share of Q in smem too, as the accumulators take most of the registers.
//
// P is rounded to the MMA's operand type. S, O and the row sums are FP32.
#include "attention/online_softmax.cuh"
#include "attention/schedule.cuh"
#include "attention/sm80/warp_gemms.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

template <class Format>
struct PrefillShape {
  /// With two MMA tiles of rows in a warp, each load of K or V from smem serves twice the work.
  static constexpr int kRowTiles = Format::kVDim > 128 ? 1 : 2;
  static constexpr int kRows = kSm80Warps * kRowTiles * kMmaRows;
  static constexpr int kKeys = Format::kQkDim == 64 && !Format::kIsFp8 ? 128 : 64;
  using KTile = SwizzledTile<kKeys, Format::kKeyBytes>;
  using VTile = SwizzledTile<kKeys, Format::kValueBytes>;
  static constexpr int kSmemBytes = KTile::kBytes + VTile::kBytes + kRows * Format::kQkDim * 2;
};

template <class Format>
__device__ __forceinline__ void prefill_tile(const Params& p, const WorkTile& work, unsigned smem) {
  using Shape = PrefillShape<Format>;
  using KTile = typename Shape::KTile;
  using VTile = typename Shape::VTile;
  using Softmax = OnlineSoftmax<Shape::kKeys / 2>;
  constexpr int kRowTiles = Shape::kRowTiles, kCopiedKeys = Shape::kKeys / kSm80Warps,
                kQSteps = Format::kQkDim / 16;
  const unsigned k_tile = smem, v_tile = k_tile + KTile::kBytes;
  const auto q_pack = [&](int m, int step) {
    return v_tile + VTile::kBytes +
           ((m * kQSteps + step) * kSm80Threads + threadIdx.x) * kPackBytes;
  };
  const auto first_row = [](int m) {
    return static_cast<int>(warp_id() * kRowTiles + m) * kMmaRows;
  };
  // nvcc leaves some loops over the row tiles rolled, and the accumulators then land in local
  // memory.
  const auto for_each_row_tile = [](auto visit) {
    visit(0);
    if constexpr (kRowTiles == 2) visit(1);
  };

  // Each warp copies a quarter of the keys.
  const auto look_up = [&](int key) {
    return KeyLocation(p, work.sequence, p.visible(work.sequence),
                       key + warp_id() * kCopiedKeys + lane_id() % kCopiedKeys);
  };
  const auto copy = [&]<class Tile>(Tile, unsigned tile, const KeyLocation& location,
                                    const Rows& rows, int width) {
    gather_rows<Tile, kCopiedKeys>(tile + warp_id() * kCopiedKeys * Tile::kBoxRowBytes,
                                   location.address(p, rows, work.kv_head),
                                   width * Format::kElementBytes);
  };
  const auto [begin, end] = work.seen_by_any(p, Shape::kRows);
  int key = begin / Shape::kKeys * Shape::kKeys;
  KeyLocation location = look_up(key);
  if (key < end) copy(KTile(), k_tile, location, p.kv.k, p.qk_dim);

  Floats<Format::kVDim / 2> acc_o[kRowTiles];
  Softmax softmax[kRowTiles];
  RowScales scales[kRowTiles];
  const ScoreScale scale = p.score_scale(work.kv_head);
  for_each_row_tile([&](int m) {
    QueryFragment<Format> q;
    q.load(p, work, first_row(m));
#pragma unroll
    for (int step = 0; step < kQSteps; ++step) store_shared_pack(q_pack(m, step), q.packs[step]);
    scales[m] = {p, scale, q.scale};
    softmax[m] = Softmax(scales[m].log2);
    acc_o[m] = acc_o[m].all(0);
  });

  const KeyRange unmasked = work.seen_by_all(p, Shape::kRows);
#pragma unroll 1
  for (; key < end; key += Shape::kKeys) {
    cp_async_wait_all();
    __syncthreads();
    location.report_bad_page(p);
    copy(VTile(), v_tile, location, p.kv.v, p.v_dim);
    location = look_up(key + Shape::kKeys);
    Floats<Shape::kKeys / 2> acc_s[kRowTiles] = {};
    gemm_qk<Format, KTile>(
        acc_s, [&](int m, int step) { return load_shared_pack(q_pack(m, step)); }, k_tile);
    if (p.softcap != 0)
      for_each_row_tile([&](int m) { acc_s[m] = tanh_of_rows(acc_s[m], scales[m].before_tanh); });
    for_each_row_tile([&](int m) { work.apply_mask(p, acc_s[m], first_row(m), key, unmasked); });

    cp_async_wait_all();
    __syncthreads();
    if (key + Shape::kKeys < end) copy(KTile(), k_tile, location, p.kv.k, p.qk_dim);
    OperandFragment<Shape::kKeys / 16> probs[kRowTiles];
    for_each_row_tile([&](int m) {
      probs[m] =
          to_operand_fragment<typename Format::Operand>(softmax[m].update(acc_s[m], acc_o[m]));
    });
    gemm_pv<Format, VTile>(acc_o, probs, v_tile);
  }
  const DType dtype = Format::kIsFp8 ? p.out.first.dtype : kDTypeOf<typename Format::Operand>;
  for_each_row_tile([&](int m) {
    const OutputRows out =
        work.finish(p, first_row(m), [&](int half) { return softmax[m].stats(half); });
    out.store<Format::kIsFp8>(dtype, p.v_dim, acc_o[m]);
  });
}

template <class Format>
__global__ void __launch_bounds__(kSm80Threads, 2)
    prefill_sm80_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) std::byte smem[];
  // In smem the work tile takes none of the registers.
  __shared__ __align__(16) std::byte work_storage[sizeof(WorkTile)];
  auto& work = reinterpret_cast<WorkTile&>(work_storage);
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x == gridDim.x - 1) p.report_faults(threadIdx.x, kSm80Threads);
  if (warp_id() == 0) {
    const WorkTile found = PrefillOrder<PrefillShape<Format>::kRows>().find(p, blockIdx.x);
    if (lane_id() == 0) work = found;
  }
  __syncthreads();
  if (work) prefill_tile<Format>(p, work, smem_address(smem));
}

}  // namespace

void prefill_sm80(const Params& p, const Queue& queue) {
  with_head_format(p, [&]<class Format> {
    using Shape = PrefillShape<Format>;
    launch(
        prefill_sm80_kernel<Format>,
        {PrefillOrder<Shape::kRows>::count(p), kSm80Threads, Shape::kSmemBytes, Shape::kSmemBytes},
        queue, p);
  });
}

}  // namespace spotweld::fmha
