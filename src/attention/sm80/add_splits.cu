// The second kernel of decoding, which finishes the work tiles whose splits landed on several CTAs.
//
// Its grid is that of the decode kernel. A CTA takes the tile that begins in the range before its
// own and reaches into it, if there is one. A warp takes a row. It starts from the total that the
// tile's first CTA left, and adds the later splits in order.
#include "attention/sm80/add_splits.cuh"

#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

template <int N>
__global__ void __launch_bounds__(kSm80Threads, 3)
    add_splits_kernel(const __grid_constant__ DecodeParams p) {
  constexpr int kInFlight = N <= 4 ? 32 : 16, kStep = 8;
  __shared__ float2 stats[kSm80Warps][kInFlight];
  pdl_launch_dependents();
  // The decode kernel lets this one start only after its own pdl_wait(), so the lengths are final.
  fence_acquire_gpu();
  RunCursor cursor;
  cursor.start(p, RunCursor::read_first_sequence(p));
  const bool has_tile = cursor.split > 0 && cursor.first_cta == blockIdx.x - p.kv_heads;
  // One CTA must wait in any case, or the next kernel would not wait for the decode kernel.
  if (has_tile || blockIdx.x == 0) pdl_wait();
  if (!has_tile) return;
#pragma unroll 1
  for (int row = warp_id(); row < kMmaRows && cursor.work.has_row(p, row); row += kSm80Warps) {
    const unsigned first = partial_index(p, cursor.first_cta, row, 0);
    PartialRow<N> total;
#pragma unroll 1
    for (int done = cursor.split - 1; done < cursor.splits; done += kInFlight) {
      const int left = cursor.splits - done;
      const RowStats mine =
          lane_id() < left ? p.partial_stats[first + done + lane_id()] : RowStats();
      const LaneColumns<N>* columns = &partial_columns<N>(p, first + done);
      LaneColumns<N> parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        parts[i] = i < left ? columns[i * kWarpSize] : LaneColumns<N>{};
      __syncwarp();
      if (lane_id() < kInFlight) stats[warp_id()][lane_id()] = {mine.max, mine.sum};
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i % kStep == 0 && i >= left) break;
        total.add({{stats[warp_id()][i].x, stats[warp_id()][i].y}, parts[i]});
      }
    }
    write_row(p, cursor.work.locate(p, row), total);
  }
}

}  // namespace

void add_splits(const DecodeParams& p, unsigned ctas, const Queue& queue) {
  with_head_dims(p, [&]<int kQkDim, int kVDim> {
    launch(add_splits_kernel<kVDim / kWarpSize>, {ctas, kSm80Threads}, queue, p);
  });
}

}  // namespace spotweld::fmha
