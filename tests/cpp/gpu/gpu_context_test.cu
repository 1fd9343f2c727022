// Calls on threads and streams whose CUDA context is not the usual one.
#include <thread>

#include "gpu/runtime/driver.cuh"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

using gpu::DriverFunction;

/// A stream that has only a few of the GPU's SMs.
class GreenStream {
 public:
  explicit GreenStream(unsigned least_sms) {
    CUdevResource whole{}, part{};
    CUdevResourceDesc description{};
    unsigned parts = 1;
    DriverFunction<PFN_cuDeviceGetDevResource_v12040>("cuDeviceGetDevResource", 12040)(
        0, &whole, CU_DEV_RESOURCE_TYPE_SM);
    DriverFunction<PFN_cuDevSmResourceSplitByCount_v12040>("cuDevSmResourceSplitByCount", 12040)(
        &part, &parts, &whole, nullptr, 0, least_sms);
    DriverFunction<PFN_cuDevResourceGenerateDesc_v12040>("cuDevResourceGenerateDesc", 12040)(
        &description, &part, 1);
    DriverFunction<PFN_cuGreenCtxCreate_v12040>("cuGreenCtxCreate", 12040)(
        &context_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    DriverFunction<PFN_cuGreenCtxStreamCreate_v12050>("cuGreenCtxStreamCreate", 12050)(
        &stream, context_, CU_STREAM_NON_BLOCKING, 0);
    sm_count = static_cast<int>(part.sm.smCount);
  }

  ~GreenStream() {
    cudaStreamDestroy(stream);
    DriverFunction<PFN_cuGreenCtxDestroy_v12040>("cuGreenCtxDestroy", 12040).unchecked(context_);
  }

  Stream stream = nullptr;
  int sm_count = 0;

 private:
  CUgreenCtx context_ = nullptr;
};

/// Operators that take the largest clusters they can. Their bits do not depend on that size.
std::vector<Bytes> run_wide_operators(Stream stream) {
  const auto ones = [](const Dims& shape) {
    HostTensor tensor(DType::kBFloat16, shape);
    for (std::int64_t i = 0; i < tensor.view().numel(); ++i) tensor.set(i, i % 7 == 0);
    return DeviceTensor(tensor);
  };
  const DeviceTensor logits(HostTensor::random(DType::kFloat32, {1, 300000}, 1));
  const DeviceTensor probabilities(HostTensor(DType::kFloat32, {1, 300000}));
  const DeviceTensor id(HostTensor(DType::kInt64, {1}));
  const DeviceTensor x = ones({64, 4096}), weight = ones({128, 4096});
  const DeviceTensor product(HostTensor(DType::kFloat32, {64, 128}));
  check(cudaDeviceSynchronize());
  softmax(logits.view(), -1, {}, probabilities.view(), stream);
  sample(logits.view(), {.top_p = 0.9}, {1, 2}, id.view(), stream);
  linear(x.view(), weight.view(), {}, product.view(), stream);
  spotweld::check(Device::cuda(), stream);
  return {probabilities.bytes(), id.bytes(), product.bytes()};
}

TEST_P(Gpu, AGreenContextGetsLaunchesThatFitIt) {
  const std::vector<Bytes> expected = run_wide_operators(nullptr);
  const int all = gpu::Queue(Device::cuda(), nullptr).sm_count();
  for (const unsigned least : {8, 16}) {
    const GreenStream green(least);
    const gpu::Queue queue(Device::cuda(), green.stream);
    EXPECT_EQ(queue.sm_count(), green.sm_count);
    EXPECT_LE(queue.max_cluster_size(), green.sm_count);
    EXPECT_LE(2 * queue.cluster_capacity()[2], green.sm_count);
    EXPECT_EQ(run_wide_operators(green.stream), expected);
  }
  EXPECT_EQ(gpu::Queue(Device::cuda(), nullptr).sm_count(), all);
}

/// Going back to a device would create its context, which takes memory on a GPU that may be unused.
TEST_P(Gpu, ANewThreadIsLeftWithNoContext) {
  const DeviceTensor x(HostTensor::random(DType::kBFloat16, {64, 256}, 1));
  const DeviceTensor y(HostTensor(DType::kBFloat16, {64, 64}));
  const DeviceTensor expected(HostTensor(DType::kBFloat16, {64, 64}));
  linear(x.view(), x.view(), {}, expected.view());
  const DriverFunction<PFN_cuCtxGetCurrent_v4000> get_current("cuCtxGetCurrent", 4000);
  CUcontext after = nullptr;
  std::thread([&] {
    linear(x.view(), x.view(), {}, y.view());
    get_current(&after);
  }).join();
  EXPECT_EQ(after, nullptr);
  EXPECT_EQ(y.bytes(), expected.bytes());
}

}  // namespace
}  // namespace spotweld::testing
