// The C API's queries, the layout of its structs, and the mistakes that only C can make.
#include <cstddef>
#include <utility>

#include "support/capi_support.hpp"

namespace spotweld::testing {
namespace {

// Compiled programs rely on these, which are for 64-bit pointers.
static_assert(sizeof(SpotweldShape) == 136 && sizeof(SpotweldTensor) == 168);
static_assert(offsetof(SpotweldTensor, device) == 12 && offsetof(SpotweldTensor, strides) == 160);
static_assert(sizeof(SpotweldScheme) == 40 && offsetof(SpotweldScheme, flags) == 24);
static_assert(sizeof(SpotweldQuantized) == 384 && sizeof(SpotweldOutput) == 32);
static_assert(sizeof(SpotweldResidualSum) == 40 && sizeof(SpotweldModulation) == 48);
static_assert(sizeof(SpotweldRopeScaling) == 64 && sizeof(SpotweldRotation) == 32);
static_assert(sizeof(SpotweldSamplingOptions) == 96 && sizeof(SpotweldRandomKey) == 48);
static_assert(sizeof(SpotweldEpilogue) == 24 && sizeof(SpotweldLatentCache) == 184);
static_assert(sizeof(SpotweldKvCache) == 368 && sizeof(SpotweldPagedSequences) == 344);
static_assert(sizeof(SpotweldAttentionOptions) == 32 && sizeof(SpotweldAttentionResult) == 40);

class CArguments : public ::testing::Test {
 protected:
  CViews c;
  const HostTensor x = HostTensor::random(DType::kBFloat16, {4, 256}, 1);
  const HostTensor y{DType::kBFloat16, {4, 256}};
  const HostQuantized q{{4, 256}, kFp8Group};
  const SpotweldShape shape = c_shape({4, 256});
};

TEST_F(CArguments, TheBuildAndBackEndAreThoseOfCpp) {
  const BuildInfo info = build_info();
  EXPECT_EQ(spotweld_build_info()->version, info.version);
  EXPECT_EQ(spotweld_build_info()->compiler, info.compiler);
  EXPECT_EQ(spotweld_build_info()->cuda_version, info.cuda_version);
  EXPECT_EQ(spotweld_build_info()->cuda_archs, info.cuda_archs);
  const char* name = "";
  expect_ok(spotweld_backend_name({SPOTWELD_DEVICE_CPU, 0}, &name));
  EXPECT_EQ(spotweld_backend_name({SPOTWELD_DEVICE_CUDA, 999}, &name), SPOTWELD_ERROR_DEVICE);
  EXPECT_EQ(name, backend_name(Device::cpu()));
}

TEST_F(CArguments, CheckHasNothingToWaitForOnTheCpu) {
  expect_ok(spotweld_check({SPOTWELD_DEVICE_CPU, 0}, nullptr));
  EXPECT_EQ(spotweld_check({SPOTWELD_DEVICE_CUDA, 999}, nullptr), SPOTWELD_ERROR_DEVICE);
}

TEST_F(CArguments, EveryDTypeOfCppHasItsNumberInC) {
  const std::pair<SpotweldDType, const char*> dtypes[] = {
      {SPOTWELD_FLOAT32, "float32"},
      {SPOTWELD_FLOAT16, "float16"},
      {SPOTWELD_BFLOAT16, "bfloat16"},
      {SPOTWELD_FLOAT8_E4M3, "float8_e4m3fn"},
      {SPOTWELD_FLOAT8_E8M0, "float8_e8m0fnu"},
      {SPOTWELD_FLOAT4_E2M1X2, "float4_e2m1fn_x2"},
      {SPOTWELD_UINT8, "uint8"},
      {SPOTWELD_INT32, "int32"},
      {SPOTWELD_INT64, "int64"},
      {SPOTWELD_BOOL, "bool"},
      {SPOTWELD_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz"},
      {SPOTWELD_FLOAT8_E5M2, "float8_e5m2"}};
  for (const auto& [dtype, name] : dtypes) {
    EXPECT_STREQ(spotweld_name_of(dtype), name);
    std::size_t bytes = 0;
    expect_ok(spotweld_tensor_bytes(&shape, dtype, &bytes));
    EXPECT_EQ(bytes, 1024 * size_of(static_cast<DType>(dtype)));
  }
  for (const SpotweldDType unknown : {static_cast<int>(std::size(dtypes)), 256, -256}) {
    EXPECT_STREQ(spotweld_name_of(unknown), "an unknown dtype");
  }
}

TEST_F(CArguments, QuantizedShapesAreThoseOfCpp) {
  const auto dims = [](const SpotweldShape& s) { return Dims(std::span(s.sizes, s.rank)); };
  for (const auto& [scheme, c_scheme] : kSchemePairs) {
    SpotweldShape result{};
    expect_ok(spotweld_data_shape(&shape, &c_scheme, &result));
    EXPECT_EQ(dims(result), data_shape({4, 256}, scheme));
    expect_ok(spotweld_scale_shape(&shape, &c_scheme, &result));
    EXPECT_EQ(dims(result), scale_shape({4, 256}, scheme));
  }
}

TEST_F(CArguments, AQueryAsksForScratchExactlyWhenItsOperatorRefusesToGoWithout) {
  const HostQuantized b({256, 256}, kFp8Group);
  for (const auto& [scheme, c_scheme] : kSchemePairs) {
    for (const bool is_static : {false, true}) {
      const HostQuantized result({4, 256}, scheme), given({4, 256}, scheme);
      SpotweldOutput* out = c.out(result.view(), c_scheme);
      if (is_static) out->static_scale = c(given.scale);
      const auto check = [&](auto query, auto run) {
        std::size_t bytes = 1;
        out->scratch = nullptr;
        expect_ok(query(&shape, SPOTWELD_BFLOAT16, out, &bytes));
        EXPECT_EQ(bytes, run() == SPOTWELD_OK ? 0 : y.bytes().size());
        out->scratch = c(y);
        expect_ok(run());
      };
      check(spotweld_output_scratch_bytes, [&] { return spotweld_gelu(c(x), 0, out, nullptr); });
      check(spotweld_scaled_mm_scratch_bytes, [&] {
        return spotweld_scaled_mm_quantized(c(q.view(), kGroup), c(b.view(), kGroup), nullptr,
                                            SPOTWELD_BFLOAT16, out, nullptr);
      });
    }
  }
  std::size_t bytes = 1;
  expect_ok(spotweld_output_scratch_bytes(&shape, SPOTWELD_BFLOAT16, c.out(y), &bytes));
  EXPECT_EQ(bytes, 0);
}

TEST_F(CArguments, BadViewsAreRefusedAndNothingIsWritten) {
  const auto gelu_after = [&](auto spoil) {
    SpotweldTensor* view = c(x);
    spoil(*view);
    return spotweld_gelu(view, SPOTWELD_GELU_EXACT, c.out(y), nullptr);
  };
  expect_refused(spotweld_gelu(nullptr, 0, c.out(y), nullptr), "gelu: x must be given, got null");
  expect_refused(gelu_after([](auto& t) { t.shape.rank = 17; }),
                 "gelu: x rank must be from 0 to 16, got 17");
  expect_refused(gelu_after([](auto& t) { t.shape.rank = -1; }),
                 "gelu: x rank must be from 0 to 16, got -1");
  expect_refused(gelu_after([](auto& t) { t.dtype = 258; }),
                 "gelu: x dtype must be from 0 to 11, got 258");
  expect_refused(gelu_after([](auto& t) { t.device.kind = 2; }),
                 "gelu: x device kind must be from 0 to 1, got 2");
  expect_refused(gelu_after([](auto& t) { t.data = nullptr; }),
                 "gelu: x data must be allocated, got null");
  expect_refused(gelu_after([](auto& t) { t.shape.sizes[0] = 3; }),
                 "gelu: out shape must be [3, 256], got [4, 256]");
  EXPECT_EQ(y.bytes(), Bytes(y.bytes().size(), 0xFF));
}

TEST_F(CArguments, AGpuThatIsNotThereIsADeviceError) {
  SpotweldTensor* view = c(x);
  view->device = {SPOTWELD_DEVICE_CUDA, 999};
  EXPECT_EQ(spotweld_softmax(view, -1, nullptr, view, nullptr), SPOTWELD_ERROR_DEVICE);
}

TEST_F(CArguments, AnOutputIsPlainOrQuantized) {
  const auto gelu_into = [&](const SpotweldOutput& out) {
    return spotweld_gelu(c(x), 0, &out, nullptr);
  };
  expect_refused(spotweld_gelu(c(x), 0, nullptr, nullptr), "gelu: out must be given, got null");
  expect_refused(gelu_into({}), "gelu: out must be plain or quantized, got neither");
  expect_refused(gelu_into({c(y), c(q.view(), kGroup), nullptr, nullptr}),
                 "gelu: out.plain must be null for a quantized result, got a tensor");
  expect_refused(gelu_into({c(y), nullptr, c(x), nullptr}),
                 "gelu: out.static_scale must be null for a plain result, got a tensor");
  expect_refused(gelu_into({c(y), nullptr, nullptr, c(x)}),
                 "gelu: out.scratch must be null for a plain result, got a tensor");
  expect_refused(spotweld_quantize(c(x), c.out(y), nullptr),
                 "quantize: out.quantized must be given, got null");
}

TEST_F(CArguments, UnknownChoicesAreRefused) {
  expect_refused(spotweld_gelu(c(x), 256, c.out(y), nullptr),
                 "gelu: form must be from 0 to 1, got 256");
  const SpotweldEpilogue epilogue{nullptr, 257, nullptr};
  expect_refused(spotweld_linear(c(x), c(x), &epilogue, c(y), nullptr),
                 "linear: activation must be from 0 to 3, got 257");
  SpotweldRopeScaling scaling{};
  scaling.kind = 3;
  expect_refused(spotweld_precompute_rope_embeddings(1e4, &scaling, c(x), c(y), nullptr),
                 "precompute_rope_embeddings: scaling kind must be from 0 to 2, got 3");
  SpotweldQuantized* flagged = c(q.view(), kGroup);
  flagged->scheme.flags = 8;
  expect_refused(spotweld_dequantize(flagged, c(y), nullptr),
                 "dequantize: q.scheme flags must be SPOTWELD_SCHEME_* bits, got 8");
}

TEST_F(CArguments, ASamplingOptionIsNeverSilentlyIgnored) {
  SpotweldSamplingOptions options{};
  options.temperature.number = 0.5;
  const SpotweldRandomKey key{};
  expect_refused(spotweld_sample(c(x), &options, &key, c(y), nullptr),
                 "sample: temperature.given must be set along with a number or tensor, got 0");
  expect_refused(spotweld_sample(c(x), nullptr, nullptr, c(y), nullptr),
                 "sample: key must be given, got null");
}

TEST_F(CArguments, SizesThatCannotBeAllocatedAreRefused) {
  const SpotweldShape negative = c_shape({-1}), huge = c_shape({1LL << 31, 1LL << 31});
  std::size_t bytes = 0;
  expect_refused(spotweld_tensor_bytes(&negative, SPOTWELD_FLOAT32, &bytes),
                 "tensor_bytes: shape must be free of negative sizes, got [-1]");
  expect_refused(
      spotweld_tensor_bytes(&huge, SPOTWELD_FLOAT32, &bytes),
      "tensor_bytes: shape must be small enough to address, got [2147483648, 2147483648]");
  expect_refused(spotweld_tensor_bytes(&shape, SPOTWELD_FLOAT32, nullptr),
                 "tensor_bytes: bytes must be given, got null");

  SpotweldShape result;
  expect_refused(spotweld_scale_shape(&negative, &kGroup, &result),
                 "scale_shape: shape must be free of negative sizes, got [-1]");
  SpotweldTensor vast = *c(x);
  vast.shape = c_shape({1LL << 32, 1LL << 32, 8});
  expect_refused(
      spotweld_quantize(&vast, c.out(q.view(), kGroup), nullptr),
      "quantize: x shape must be small enough to address, got [4294967296, 4294967296, 8]");
}

template <class... Arguments>
void expect_zeros_refused(SpotweldStatus (*function)(Arguments...)) {
  EXPECT_EQ(function(Arguments{}...), SPOTWELD_ERROR_INVALID_ARGUMENT);
  const std::string_view error = spotweld_last_error();
  EXPECT_TRUE(error.ends_with("must be given, got null") ||
              error.ends_with("kernels must be a table, got null"))
      << error;
}

TEST_F(CArguments, EveryFunctionRefusesNulls) {
  const auto each = [](auto... functions) { (expect_zeros_refused(functions), ...); };
  each(spotweld_backend_name,
#include "c_functions.inc"
  );
}

}  // namespace
}  // namespace spotweld::testing
