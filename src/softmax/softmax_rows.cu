// Softmax along rows. A team takes a row: part of a warp if it is narrow, a cluster if it is wide.
// It stays in registers if it fits, so that each byte is read once (held_rows.cuh).
#include <algorithm>
#include <cstdint>

#include "softmax/held_rows.cuh"

namespace spotweld {
namespace {

using namespace gpu;

template <class HeldRow>
__global__ __maxnreg__(HeldRow::kRegisters) void softmax_kernel(
    const __grid_constant__ RowParams params) {
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const auto row = team_row<typename HeldRow::Int>();
  if (row >= p.grid.rows) return;
  TeamReducer team;
  HeldRow mine(params, p.grid.locate(row));
  pdl_wait();

  mine.load();
  const float peak = peak_of(team.largest(mine.largest()));
  mine.store(peak, normalizer_of(team.sum(mine.mass(peak)), peak, p.scale));
}

/// For threads with eight packs, of which an SM holds 1024: the smallest block that
/// leaves few of those unused and covers the row. More clusters of small blocks fit at once.
int dense_block_threads(std::int64_t packs, int max_blocks) {
  for (const int threads : {128, 160, 256, 320}) {
    if (packs <= 8 * threads * max_blocks) return threads;
  }
  return 512;
}

/// The team for a row of `packs`, with up to `max_each` to a thread, or more if nothing else fits.
/// A small batch is spread thin, for latency. A large one packs wide rows into few threads.
RowTeam team_for(std::int64_t packs, std::int64_t rows, int max_each, const Queue& queue) {
  const int max_blocks = queue.cluster_blocks();
  const bool large_batch = rows * packs > queue.sm_count() * 2048;
  int each = packs <= RowTeam::kMinThreads ? 1 : 2;
  if (large_batch && packs > 512) each = packs > 1024 ? max_each : 4;
  for (;; each *= 2) {
    const int block_threads = each == 8 ? dense_block_threads(packs, max_blocks) : 256;
    const RowTeam team = RowTeam::covering(packs, each, block_threads, max_blocks);
    if (team.packs == each || each == max_each) return team;
  }
}

/// `HeldRow<kPacks>` is how a thread holds that many packs, which may be up to kMaxPacks.
template <class T, template <int> class HeldRow, int kMaxPacks>
void launch_holding(const SoftmaxParams& p, std::int64_t packs, const Queue& queue) {
  const RowTeam team = team_for(packs, p.grid.rows, kMaxPacks, queue);
  const LaunchShape shape = one_team_per_row(team, p.grid.rows);
  RowParams params{p, PrefetchPlan(shape, queue)};
  if (team.packs > kMaxPacks) return launch(softmax_kernel<RereadRow<T>>, shape, queue, params);
  params.prefetch.lead_by_bytes(PrefetchPlan::kLeadBytes, {&p.x}, p.grid, shape);
  with_packs<kMaxPacks>(team.packs, [&]<int kPacks> {
    launch(softmax_kernel<HeldRow<kPacks>>, shape, queue, params);
  });
}

template <class T>
struct Holding {
  template <int kPacks>
  using Packed = PackedRow<T, kPacks>;
  template <int kPacks>
  using Whole = WidenedRow<T, kPacks, WholePack>;
  template <int kPacks>
  using Any = WidenedRow<T, kPacks, AnyPack>;
};

/// Every row of x is as far from an aligned address as that of the output, and has a whole pack.
bool misaligned_alike(const SoftmaxParams& p) {
  const auto alike = [](std::int64_t a, std::int64_t b) { return (a - b) % kPackBytes == 0; };
  const auto address = [](const Rows& rows) {
    return reinterpret_cast<std::intptr_t>(rows.first.data);
  };
  return p.grid.compact() && p.x.compact() && p.out.compact() && p.x.first.step == 1 &&
         p.out.first.step == 1 && packs_in(p.grid.width, p.x.first.dtype) > 2 &&
         alike(address(p.x), address(p.out)) &&
         std::equal(p.x.stride_bytes, p.x.stride_bytes + kRowAxes, p.out.stride_bytes, alike);
}

}  // namespace

void softmax_along_rows(const SoftmaxParams& p, const Queue& queue) {
  constexpr int kMaxWidenedValues = 32;
  constexpr int kMaxWidenedRowPacks = 2048;  // Past this, PackedRow is faster.
  const DType dtype = p.x.first.dtype;
  const std::int64_t packs = packs_in(p.grid.width, dtype);
  const bool whole = takes_whole_packs(p);
  with_dtype(dtype, [&]<class T> {
    constexpr int kMaxWidened = kMaxWidenedValues / kPackSize<T>;
    if (!p.mask && misaligned_alike(p) && (!whole || packs > kMaxWidenedRowPacks)) {
      launch_holding<T, Holding<T>::template Packed, 8>(p, packs, queue);
    } else if (whole) {
      launch_holding<T, Holding<T>::template Whole, kMaxWidened>(p, packs, queue);
    } else {
      launch_holding<T, Holding<T>::template Any, kMaxWidened>(p, packs + 1, queue);  // For a skew.
    }
  });
}

}  // namespace spotweld
