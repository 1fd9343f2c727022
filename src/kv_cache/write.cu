// write_kv_cache on the GPU. A cache in the dtype of k gets its bits. For an E4M3 cache, each value
// is divided by its head's scale in FP32 and rounded once.
//
// A thread takes one pack of a head of k, and the same pack of v. It loads both together with the
// slot and the scales, so a decode step pays for one round trip to memory. Extra CTAs at the end of
// the grid report bad slots and scales.
#include "gpu/rows/prefetch.cuh"
#include "gpu/rows/segments.cuh"
#include "kv_cache/write.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct KvWriteLaunch {
  KvWriteParams write;
  Segments segments;
  PrefetchPlan prefetch;
  std::uint32_t writing_ctas;
};

/// The body of the extra CTAs. It is not inlined, which keeps its code out of the main path.
__device__ __noinline__ void report_write_faults(const KvWriteLaunch& params) {
  const std::uint32_t cta = blockIdx.x - params.writing_ctas;
  pdl_wait();
  report_bad_slot_or_scale(params.write,
                           (cta * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
}

template <class T, template <class> class Where>
__global__ __launch_bounds__(Segments::kMaxThreads) void write_kv_cache_kernel(
    const __grid_constant__ KvWriteLaunch params) {
  const KvWriteParams& p = params.write;
  pdl_launch_dependents();
  if (blockIdx.x >= params.writing_ctas) return report_write_faults(params);
  const auto [row, segment] = params.segments.locate<std::uint32_t>();
  if (row >= p.rows()) return;
  const RowIndex index = p.locate(row);
  const std::int64_t head = index.along[0];
  const Row k = assume_present(assume_dtype<T>(p.k[index]));
  const Row v = assume_present(assume_dtype<T>(p.v[index]));
  const Row slot_row = p.slot_of(index);
  const RowFragment<T, 1, Where> k_part(segment, p.k_width), v_part(segment, p.v_width);
  if (params.prefetch.in_first_wave()) {
    prefetch_l2(k, k_part);
    prefetch_l2(v, v_part);
    if (threadIdx.x == 0 && head == 0) prefetch_l2(slot_row.data);
    if (threadIdx.x == 0 && row == 0) {
      if (p.cache.k_scale.scales) prefetch_l2(p.cache.k_scale.scales.data);
      if (p.cache.v_scale.scales) prefetch_l2(p.cache.v_scale.scales.data);
    }
  }
  pdl_wait();

  const FetchedIndex fetched_slot(slot_row);
  const float k_scale = p.cache.k_scale[head], v_scale = p.cache.v_scale[head];
  const Pack<T> key = load_pack<T>(k, k_part[0]), value = load_pack<T>(v, v_part[0]);
  // This barrier keeps the compiler from sinking the loads above to after the test of the slot.
  __syncwarp();
  const std::int64_t slot = fetched_slot.value();
  if (!p.contains(slot)) return;
  const RowIndex cached = p.locate_in_cache(slot, head);
  store_in_cache(p.cache.k[cached], k_part[0], key, k_scale);
  store_in_cache(p.cache.v[cached], v_part[0], value, v_scale);
}

}  // namespace

void write_kv_cache_cuda(const KvWriteParams& p, const Queue& queue) {
  const Segments segments(packs_in(std::max(p.k_width, p.v_width), p.k.first.dtype), 1);
  LaunchShape shape = segments.shape(p.rows());
  const KvWriteLaunch params{p, segments, PrefetchPlan(shape, queue), shape.grid.x};
  shape.grid.x += reporting_ctas(p, shape.block);
  with_dtype(p.k.first.dtype, [&]<class T> {
    const auto kernel = writes_aligned_packs<T>(p) ? write_kv_cache_kernel<T, AlignedPackCoord>
                                                   : write_kv_cache_kernel<T, AnyPackCoord>;
    launch(kernel, shape, queue, params);
  });
}

}  // namespace spotweld
