// Runs the transforms of quant/fp8_transforms.hpp in a grid-stride loop. A thread handles one
// element per iteration, or 16 codes if the rows are aligned.
#include <algorithm>

#include "gpu/ptx.cuh"
#include "gpu/rows/team.hpp"
#include "gpu/runtime/launch.cuh"
#include "quant/fp8_transforms.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

/// CodesToFnuz for aligned rows. Each column of its grid is a 16-byte pack.
struct PacksToFnuz : CodesToFnuz {
  __device__ void operator()(const RowIndex& index, std::int64_t column) const {
    const uint4 codes = from[index].as<uint4>()[column];
    to[index].as<uint4>()[column] = {e4m3fn_to_fnuz_x4(codes.x), e4m3fn_to_fnuz_x4(codes.y),
                                     e4m3fn_to_fnuz_x4(codes.z), e4m3fn_to_fnuz_x4(codes.w)};
  }
};

template <class Transform>
__global__ __launch_bounds__(kThreads) void transform_kernel(
    const __grid_constant__ Transform transform) {
  const RowGrid& grid = transform.grid;
  pdl_launch_dependents();
  pdl_wait();
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
       i < grid.rows * grid.width; i += std::int64_t{gridDim.x} * kThreads) {
    transform(grid.locate(i / grid.width), i % grid.width);
  }
}

template <class Transform>
void launch_over(const Transform& transform, const Queue& queue) {
  const std::int64_t ctas = ceil_div(transform.grid.rows * transform.grid.width, kThreads);
  launch(transform_kernel<Transform>, {dim3(std::min<std::int64_t>(ctas, 1 << 20)), dim3(kThreads)},
         queue, transform);
}

}  // namespace

void transform_cuda(const SetScales& transform, const Queue& queue) {
  launch_over(transform, queue);
}

void transform_cuda(const DoubleScales& transform, const Queue& queue) {
  launch_over(transform, queue);
}

void transform_cuda(const DoubleCodes& transform, const Queue& queue) {
  launch_over(transform, queue);
}

void transform_cuda(const CodesToFnuz& transform, const Queue& queue) {
  if (transform.grid.width % kPackBytes != 0 || !transform.from.aligned_to(kPackBytes) ||
      !transform.to.aligned_to(kPackBytes)) {
    return launch_over(transform, queue);
  }
  PacksToFnuz packs{transform};
  packs.grid.width /= kPackBytes;
  launch_over(packs, queue);
}

}  // namespace spotweld
