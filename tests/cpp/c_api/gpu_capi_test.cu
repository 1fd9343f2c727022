// The C API on device memory and a stream of the caller's.
#include "support/capi_support.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

constexpr std::int64_t kTokens = 33, kHidden = 256, kVocabulary = 384;

DeviceTensor blank(DType dtype, const Dims& shape) {
  return DeviceTensor(HostTensor(dtype, shape));
}

struct QuantizedMatrix {
  QuantizedMatrix(const Dims& shape, const Scheme& scheme)
      : data(blank(scheme.dtype, data_shape(shape, scheme))),
        scale(blank(scheme.scale_dtype, scale_shape(shape, scheme))),
        view{data.view(), scale.view(), scheme} {}

  DeviceTensor data;
  DeviceTensor scale;
  QuantizedView view;
};

/// What a model's head writes.
struct Results {
  std::vector<Bytes> bytes() const {
    return {a.data.bytes(),  a.scale.bytes(), b.data.bytes(),
            b.scale.bytes(), logits.bytes(),  ids.bytes()};
  }

  QuantizedMatrix a{{kTokens, kHidden}, kFp8Group};
  QuantizedMatrix b{{kVocabulary, kHidden}, kFp8Block};
  DeviceTensor logits = blank(DType::kFloat32, {kTokens, kVocabulary});
  DeviceTensor ids = blank(DType::kInt64, {kTokens});
};

TEST_P(Gpu, AChainOfCCallsIsQueuedOnItsStreamAndGivesTheBytesOfCpp) {
  const DeviceTensor x(HostTensor::random(DType::kBFloat16, {kTokens, kHidden}, 1));
  const DeviceTensor weight(HostTensor::random(DType::kBFloat16, {kHidden}, 2));
  const DeviceTensor head(HostTensor::random(DType::kBFloat16, {kVocabulary, kHidden}, 3));

  const Results expected;
  rmsnorm(x.view(), weight.view(), 1e-6F, 0, QuantizedOutput{expected.a.view});
  quantize(head.view(), {expected.b.view});
  scaled_mm(expected.a.view, expected.b.view, {}, expected.logits.view());
  sample(expected.logits.view(), {20.0, 50}, {7}, expected.ids.view());

  const Results actual;
  const std::vector<Bytes> untouched = actual.bytes();
  CViews c;
  const SpotweldOutput* a = c.out(actual.a.view, SPOTWELD_FP8_GROUP);
  const SpotweldOutput* b = c.out(actual.b.view, SPOTWELD_FP8_BLOCK);
  const SpotweldSamplingOptions options{SPOTWELD_NUMBER(20), SPOTWELD_NUMBER(50), {}, {}};
  const DeviceTensor offset(HostTensor::of<std::int64_t>(DType::kInt64, {}, {0}));
  const SpotweldRandomKey key{SPOTWELD_NUMBER(7), SPOTWELD_PER_ROW(c(offset.view()))};

  // The stream is captured, so a call that went to any other would run early or fail.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  expect_ok(spotweld_rmsnorm(c(x.view()), c(weight.view()), 1e-6F, 0, a, stream));
  expect_ok(spotweld_quantize(c(head.view()), b, stream));
  expect_ok(
      spotweld_scaled_mm(a->quantized, b->quantized, nullptr, c(actual.logits.view()), stream));
  expect_ok(spotweld_sample(c(actual.logits.view()), &options, &key, c(actual.ids.view()), stream));
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  EXPECT_EQ(actual.bytes(), untouched);

  cudaGraphExec_t launchable = nullptr;
  check(cudaGraphInstantiate(&launchable, graph));
  check(cudaGraphLaunch(launchable, stream));
  check(cudaStreamSynchronize(stream));
  EXPECT_EQ(actual.bytes(), expected.bytes());
  check(cudaGraphExecDestroy(launchable));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
}

}  // namespace
}  // namespace spotweld::testing
