// Softmax along rows, in the three passes of softmax_math.hpp.
//
// One RowTeam takes a row: part of a warp if the row is narrow, and up to a cluster if it is wide.
// The team makes two reductions, for the row max and the row sum. The row stays in registers
// until the store if it fits, so each byte is read once (row_storage.cuh). The terms of the sum are
// rounded to fixed point, and each FP32 result is rounded once, in the store.
#include <algorithm>
#include <cstdint>

#include "softmax/row_storage.cuh"

namespace spotweld {
namespace {

using namespace gpu;

template <class Storage>
__global__ __maxnreg__(Storage::kRegisters) void softmax_kernel(
    const __grid_constant__ SoftmaxRowParams params) {
  const SoftmaxParams& p = params.softmax;
  pdl_launch_dependents();
  const auto row = team_row<typename Storage::Int>();
  if (row >= p.grid.rows) return;
  TeamReducer team;
  Storage storage(params, p.grid.locate(row));
  pdl_wait();

  storage.load();
  const float row_max = safe_max(team.largest(storage.thread_max()));
  storage.store(row_max, inverse_sum_of(team.sum(storage.thread_sum(row_max)), row_max, p.scale));
}

/// The CTA size when each thread holds eight packs. An SM then has registers for 1024 threads, and
/// these sizes leave few of them unused. The smallest size that covers the row wins, because more
/// clusters of small CTAs fit on the GPU at once.
int cta_threads_for_eight_packs(std::int64_t packs, int max_ctas) {
  for (const int threads : {128, 160, 256, 320}) {
    if (packs <= 8 * threads * max_ctas) return threads;
  }
  return 512;
}

/// The team for a row of `packs`. Each thread gets at most `max_packs_per_thread`, unless even the
/// largest team would then not cover the row. A small batch is spread over many threads, for
/// latency, and a large one gives each thread more packs, for throughput.
RowTeam team_for(std::int64_t packs, std::int64_t rows, int max_packs_per_thread,
                 const Queue& queue) {
  const int max_ctas = queue.max_cluster_size();
  const bool large_batch = rows * packs > queue.sm_count() * 2048;
  int packs_per_thread = packs <= RowTeam::kMinThreads ? 1 : 2;
  if (large_batch && packs > 512) packs_per_thread = packs > 1024 ? max_packs_per_thread : 4;
  for (;; packs_per_thread *= 2) {
    const int cta_threads =
        packs_per_thread == 8 ? cta_threads_for_eight_packs(packs, max_ctas) : 256;
    const RowTeam team = RowTeam::covering(packs, packs_per_thread, cta_threads, max_ctas);
    if (team.packs == packs_per_thread || packs_per_thread == max_packs_per_thread) return team;
  }
}

/// Launches the kernel with `Storage<kPacks>` for a kPacks up to kMaxPacks, or with StreamedRow if
/// the row needs more.
template <class T, template <int> class Storage, int kMaxPacks>
void launch_with_storage(const SoftmaxParams& p, std::int64_t packs, const Queue& queue) {
  const RowTeam team = team_for(packs, p.grid.rows, kMaxPacks, queue);
  const LaunchShape shape = one_team_per_row(team, p.grid.rows);
  SoftmaxRowParams params{p, PrefetchPlan(shape, queue)};
  if (team.packs > kMaxPacks) return launch(softmax_kernel<StreamedRow<T>>, shape, queue, params);
  params.prefetch.set_distance_bytes(PrefetchPlan::kDistanceBytes, {&p.x}, p.grid, shape);
  with_packs<kMaxPacks>(team.packs, [&]<int kPacks> {
    launch(softmax_kernel<Storage<kPacks>>, shape, queue, params);
  });
}

template <class T>
struct StorageOf {
  template <int kPacks>
  using Packed = PackedRow<T, kPacks>;
  template <int kPacks>
  using Aligned = Fp32Row<T, kPacks, AlignedPackCoord>;
  template <int kPacks>
  using Unaligned = Fp32Row<T, kPacks, AnyPackCoord>;
};

/// True if PackedRow can take the call: the rows are contiguous and longer than two packs, so that
/// one pack is aligned, and each row of x has the same offset from a 16-byte boundary as its row of
/// the output.
bool has_matching_alignment(const SoftmaxParams& p) {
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
  constexpr int kMaxFp32Values = 32;
  constexpr int kMaxFp32RowPacks = 2048;  // PackedRow is faster for wider rows.
  const DType dtype = p.x.first.dtype;
  const std::int64_t packs = packs_in(p.grid.width, dtype);
  const bool aligned = takes_aligned_packs(p);
  with_dtype(dtype, [&]<class T> {
    constexpr int kMaxFp32Packs = kMaxFp32Values / kPackSize<T>;
    if (!p.mask && has_matching_alignment(p) && (!aligned || packs > kMaxFp32RowPacks)) {
      launch_with_storage<T, StorageOf<T>::template Packed, 8>(p, packs, queue);
    } else if (aligned) {
      launch_with_storage<T, StorageOf<T>::template Aligned, kMaxFp32Packs>(p, packs, queue);
    } else {
      // Starting the packs on a 16-byte boundary before the row (skew_of) may add one more.
      launch_with_storage<T, StorageOf<T>::template Unaligned, kMaxFp32Packs>(p, packs + 1, queue);
    }
  });
}

}  // namespace spotweld
