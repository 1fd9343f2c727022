// How a fault gets from a kernel to the host. Each operator's own tests have its faults.
#include "support/capi_support.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

/// A gather of one slot from a cache of four.
struct Gather {
  void set_slot(std::int64_t value) const {
    check(cudaMemcpy(slot.view().data, &value, sizeof value, cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());
  }
  void run(Stream stream = nullptr) const {
    dsa::latent_gather({cache.view()}, slot.view(), 16, out.view(), stream);
  }

  DeviceTensor cache{HostTensor(DType::kUInt8, {4, 16})};
  DeviceTensor slot{HostTensor(DType::kInt64, {1})};
  DeviceTensor out{HostTensor(DType::kFloat32, {1, 16})};
};

constexpr const char* kSlot9 =
    "latent_gather: slots must be below 4, got 9, in an earlier call on the GPU";

TEST_P(Gpu, AReplayedGraphReportsItsFaults) {
  const Gather gather;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  gather.run(stream);  // Under ctest, this is the first call of its process.
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph));
  for (const std::int64_t slot : {3, 9, -1, 9, 0}) {
    gather.set_slot(slot);
    check(cudaGraphLaunch(replay, stream));
    EXPECT_EQ(error_of([&] { spotweld::check(Device::cuda(), stream); }),
              slot == 9 ? kSlot9 : "no error");
  }
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
}

TEST_P(Gpu, ALaterCallThrowsAFaultOnceAndWritesNothing) {
  const Gather gather;
  const HostTensor blank(DType::kFloat32, {8});
  const DeviceTensor x(HostTensor::random(DType::kFloat32, {8}, 1)), y(blank);
  const auto later_call = [&] { gelu(x.view(), GeluForm::kExact, y.view()); };
  gather.set_slot(9);
  gather.run();
  check(cudaDeviceSynchronize());
  EXPECT_EQ(error_of(later_call), kSlot9);
  EXPECT_EQ(y.bytes(), blank.bytes());
  EXPECT_EQ(error_of(later_call), "no error");
  EXPECT_NE(y.bytes(), blank.bytes());
}

TEST_P(Gpu, CGetsAFaultAsAStatus) {
  const Gather gather;
  gather.set_slot(9);
  gather.run();
  expect_refused(spotweld_check({SPOTWELD_DEVICE_CUDA, 0}, nullptr), kSlot9);
  expect_ok(spotweld_check({SPOTWELD_DEVICE_CUDA, 0}, nullptr));
}

TEST_P(Gpu, FaultsAreReportedAfterADeviceReset) {
  for (int life = 0; life < 2; ++life) {
    {
      const Gather gather;
      gather.set_slot(9);
      gather.run();
      EXPECT_EQ(take_fault(), kSlot9);
    }
    check(cudaDeviceReset());
  }
}

}  // namespace
}  // namespace spotweld::testing
