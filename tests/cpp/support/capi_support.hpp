// C's descriptions of the tensors that the tests make for C++.
#pragma once

#include <algorithm>
#include <deque>

#include "spotweld/spotweld.h"
#include "support/support.hpp"

namespace spotweld::testing {

inline constexpr SpotweldScheme kGroup = SPOTWELD_FP8_GROUP;

inline void expect_ok(SpotweldStatus status) {
  EXPECT_EQ(status, SPOTWELD_OK) << spotweld_last_error();
}

inline void expect_refused(SpotweldStatus status, const char* message) {
  EXPECT_EQ(status, SPOTWELD_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(spotweld_last_error(), message);
}

inline SpotweldShape c_shape(const Dims& dims) {
  SpotweldShape shape{dims.rank(), {}};
  std::copy(dims.begin(), dims.end(), shape.sizes);
  return shape;
}

/// Its results last as long as it does. Their strides are null.
class CViews {
 public:
  SpotweldTensor* operator()(const TensorView& view) {
    const SpotweldDevice device{view.device.is_cpu() ? SPOTWELD_DEVICE_CPU : SPOTWELD_DEVICE_CUDA,
                                view.device.index};
    tensors_.push_back(
        {view.data, static_cast<SpotweldDType>(view.dtype), device, c_shape(view.shape), nullptr});
    return &tensors_.back();
  }
  SpotweldTensor* operator()(const HostTensor& tensor) { return (*this)(tensor.view()); }

  SpotweldQuantized* operator()(const QuantizedView& q, const SpotweldScheme& scheme) {
    quantized_.push_back({*(*this)(q.data), *(*this)(q.scale), scheme,
                          q.global_scale ? (*this)(*q.global_scale) : nullptr});
    return &quantized_.back();
  }

  SpotweldOutput* out(const HostTensor& plain) {
    return &outputs_.emplace_back(SpotweldOutput{(*this)(plain), nullptr, nullptr, nullptr});
  }
  SpotweldOutput* out(const QuantizedView& q, const SpotweldScheme& scheme) {
    return &outputs_.emplace_back(SpotweldOutput{nullptr, (*this)(q, scheme), nullptr, nullptr});
  }

 private:
  std::deque<SpotweldTensor> tensors_;
  std::deque<SpotweldQuantized> quantized_;
  std::deque<SpotweldOutput> outputs_;
};

/// One scheme in both languages.
struct Schemes {
  Scheme cpp;
  SpotweldScheme c;
};

/// The presets, and schemes that between them set every member.
inline constexpr Schemes kSchemePairs[] = {
    {kFp8Tensor, SPOTWELD_FP8_TENSOR},
    {kFp8Row, SPOTWELD_FP8_ROW},
    {kFp8Group, SPOTWELD_FP8_GROUP},
    {kFp8Block, SPOTWELD_FP8_BLOCK},
    {kMxfp8, SPOTWELD_MXFP8},
    {kNvfp4, SPOTWELD_NVFP4},
    {{DType::kFloat8E5M2, 1, 128, DType::kBFloat16, true, 1.5F},
     {SPOTWELD_FLOAT8_E5M2, SPOTWELD_BFLOAT16, 1, 128, SPOTWELD_SCHEME_POWER_OF_TWO, 1.5F, 0, 0}},
    {{DType::kFloat8E4M3Fnuz, 1, 128, DType::kFloat16, false, 9, 2.75F},
     {SPOTWELD_FLOAT8_E4M3FNUZ, SPOTWELD_FLOAT16, 1, 128, 0, 9, 2.75F, 0}},
    {{DType::kFloat8E4M3, 2, 20, DType::kFloat32, false, 9, 0, 1e-20F, true},
     {SPOTWELD_FLOAT8_E4M3, SPOTWELD_FLOAT32, 2, 20,
      SPOTWELD_SCHEME_RECIPROCAL | SPOTWELD_SCHEME_NO_AMAX_FLOOR, 9, 0, 1e-20F}}};

}  // namespace spotweld::testing
