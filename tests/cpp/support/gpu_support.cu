#include <iterator>

#include "gpu/ptx.cuh"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

__global__ void late_producer(LateCopies copies) {
  gpu::pdl_launch_dependents();
  for (int i = 0; i < 20; ++i) __nanosleep(100'000);
  for (const auto& [to, from, bytes] : copies.copy) {
    for (std::size_t i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
  }
}

}  // namespace

void LateCopies::add(const std::vector<DeviceTensor>& to, const std::vector<DeviceTensor>& from) {
  ASSERT_LE(count + to.size(), std::size(copy));
  for (std::size_t i = 0; i < to.size(); ++i) {
    copy[count++] = {static_cast<std::uint8_t*>(to[i].view().data),
                     static_cast<std::uint8_t*>(from[i].view().data), to[i].size()};
  }
}

void LateCopies::launch() const { late_producer<<<1, 256>>>(*this); }

INSTANTIATE_TEST_SUITE_P(Cuda, Gpu, ::testing::Values(gpu::Path::kTuned, gpu::Path::kPortable),
                         [](const auto& test) {
                           return std::string(gpu::kPathNames[static_cast<int>(test.param)]);
                         });

}  // namespace spotweld::testing
