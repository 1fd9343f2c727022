// The choice among the CUDA kernels of `linear`.
#include <algorithm>
#include <cstdint>

#include "gemm/linear_kernels.hpp"

namespace spotweld {

void linear_cuda(const SkinnyParams& p, const gpu::Queue& queue) {
  if (p.dtype() == DType::kFloat32) return gemm::linear_simt(p, queue);
  gemm::linear_skinny(p, queue);
}

void linear_cuda(const LinearParams& p, const gpu::Queue& queue) {
  using namespace gemm;
  if (p.dtype() == DType::kFloat32) return linear_simt(p, queue);
  if (!queue.has_wgmma() || !suits_sm90(p)) return linear_sm80(p, queue);
  Problem problem = Problem::of(p.shape, p.epilogue);
  // One plan serves up to 16 rows, so that a row has the same bits in any such batch.
  problem.m = std::max<std::int64_t>(problem.m, kMaxSkinnyRows);
  linear_sm90(p, plan_tiles(kCandidates, problem, Hardware::of(queue)), queue);
}

void linear_cuda(const LinearBatch& batch, const gpu::Queue& queue) {
  using namespace gemm;
  if (batch.first.dtype() == DType::kFloat32) return linear_simt(batch, queue);
  if (batch.first.shape.m <= kMaxSkinnyRows) return linear_skinny(batch, queue);
  linear_sm80(batch, queue);
}

}  // namespace spotweld
