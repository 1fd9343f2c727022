// The rewrites of rewrite.hpp. The grid strides over their elements, or over packs of aligned
// codes.
#include <algorithm>

#include "gpu/ptx.cuh"
#include "gpu/rows/team.hpp"
#include "gpu/runtime/launch.cuh"
#include "quant/rewrite.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

/// A CodeRewrite whose columns are packs.
struct PackRewrite : CodeRewrite {
  __device__ void operator()(const RowIndex& index, std::int64_t column) const {
    const uint4 codes = from[index].as<uint4>()[column];
    to[index].as<uint4>()[column] = {halved_as_fnuz(codes.x), halved_as_fnuz(codes.y),
                                     halved_as_fnuz(codes.z), halved_as_fnuz(codes.w)};
  }
};

template <class Rewrite>
__global__ __launch_bounds__(kThreads) void rewrite_kernel(
    const __grid_constant__ Rewrite rewrite) {
  const RowGrid& grid = rewrite.grid;
  pdl_launch_dependents();
  pdl_wait();
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
       i < grid.rows * grid.width; i += std::int64_t{gridDim.x} * kThreads) {
    rewrite(grid.locate(i / grid.width), i % grid.width);
  }
}

template <class Rewrite>
void launch_over(const Rewrite& rewrite, const Queue& queue) {
  const std::int64_t blocks = ceil_div(rewrite.grid.rows * rewrite.grid.width, kThreads);
  launch(rewrite_kernel<Rewrite>, {dim3(std::min<std::int64_t>(blocks, 1 << 20)), dim3(kThreads)},
         queue, rewrite);
}

}  // namespace

void rewrite_cuda(const ScaleRewrite& rewrite, const Queue& queue) { launch_over(rewrite, queue); }

void rewrite_cuda(const ScaleDoubling& rewrite, const Queue& queue) { launch_over(rewrite, queue); }

void rewrite_cuda(const CodeDoubling& rewrite, const Queue& queue) { launch_over(rewrite, queue); }

void rewrite_cuda(const CodeRewrite& rewrite, const Queue& queue) {
  if (rewrite.grid.width % kPackBytes != 0 || !rewrite.from.aligned_to(kPackBytes) ||
      !rewrite.to.aligned_to(kPackBytes)) {
    return launch_over(rewrite, queue);
  }
  PackRewrite packs{rewrite};
  packs.grid.width /= kPackBytes;
  launch_over(packs, queue);
}

}  // namespace spotweld
