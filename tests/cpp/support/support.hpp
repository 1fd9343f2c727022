// Host tensors of exactly the size that they need, so that ASan sees any stray access.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/formats.hpp"
#include "simd/isa.hpp"
#include "spotweld/spotweld.hpp"

namespace spotweld::testing {

using Bytes = std::vector<std::uint8_t>;

inline constexpr DType kF32 = DType::kFloat32, kF16 = DType::kFloat16, kBf16 = DType::kBFloat16;
inline constexpr DType kActivationDTypes[] = {kF32, kF16, kBf16};

/// The presets, and schemes that between them have every other format and route.
inline constexpr Scheme kFp8Schemes[] = {kFp8Tensor,
                                         kFp8Row,
                                         kFp8Group,
                                         kFp8Block,
                                         {DType::kFloat8E5M2, 1, 32, DType::kBFloat16, true},
                                         {DType::kFloat8E4M3Fnuz, 1, 100, DType::kFloat8E8M0},
                                         {DType::kFloat8E4M3Fnuz, 2, 20, DType::kFloat16, true},
                                         {DType::kFloat8E4M3, 0, 0, DType::kFloat8E8M0}};

/// Contiguous, and full of 0xFF bytes at first.
class HostTensor {
 public:
  HostTensor(DType dtype, const Dims& shape)
      : layout_(TensorView::contiguous(nullptr, dtype, Device::cpu(), shape)),
        bytes_(layout_.numel() * size_of(dtype), 0xFF) {}

  static HostTensor random(DType dtype, const Dims& shape, unsigned seed) {
    HostTensor tensor(dtype, shape);
    std::mt19937 engine(seed);
    std::normal_distribution<float> normal;
    for (std::int64_t i = 0; i < tensor.layout_.numel(); ++i) tensor.set(i, normal(engine));
    return tensor;
  }

  /// From values of the C++ type that `dtype` stands for.
  template <class Element>
  static HostTensor of(DType dtype, const Dims& shape, const std::vector<Element>& values) {
    HostTensor tensor(dtype, shape);
    std::memcpy(tensor.bytes_.data(), values.data(), tensor.bytes_.size());
    return tensor;
  }

  TensorView view() const {
    return TensorView::contiguous(bytes_.data(), layout_.dtype, layout_.device, layout_.shape);
  }
  const std::vector<std::uint8_t>& bytes() const { return bytes_; }

  double operator[](std::int64_t index) const {
    std::uint32_t code = 0;
    std::memcpy(&code, &bytes_[index * size_of(layout_.dtype)], size_of(layout_.dtype));
    if (layout_.dtype == DType::kFloat32) return from_bits(code);
    return layout_.dtype == DType::kFloat16 ? decode_f16(code) : decode_bf16(code);
  }

  void set(std::int64_t index, float value) {
    std::uint32_t code = bits_of(value);
    if (layout_.dtype == DType::kFloat16) code = encode_f16(value);
    if (layout_.dtype == DType::kBFloat16) code = encode_bf16(value);
    std::memcpy(&bytes_[index * size_of(layout_.dtype)], &code, size_of(layout_.dtype));
  }

 private:
  TensorView layout_;
  std::vector<std::uint8_t> bytes_;
};

struct HostQuantized {
  HostQuantized(const Dims& shape, const Scheme& format)
      : scheme(format),
        data(format.dtype, data_shape(shape, format)),
        scale(format.scale_dtype, scale_shape(shape, format)) {}

  QuantizedView view() const {
    if (scheme == kNvfp4) return {data.view(), scale.view(), scheme, global_scale.view()};
    return {data.view(), scale.view(), scheme};
  }

  Scheme scheme;
  HostTensor data;
  HostTensor scale;
  HostTensor global_scale = HostTensor::of<float>(DType::kFloat32, {1}, {1});
};

/// Runs a test once for each build of the CPU kernels that this processor can run.
class EachIsa : public ::testing::TestWithParam<simd::Isa> {
 public:
  static auto all() {
    return ::testing::Values(simd::Isa::kBaseline, simd::Isa::kAvx2, simd::Isa::kAvx512);
  }
  static std::string name(const ::testing::TestParamInfo<simd::Isa>& info) {
    return std::string(simd::kIsaNames.at(static_cast<std::size_t>(info.param)));
  }

 protected:
  void SetUp() override {
    simd::limit_isa(GetParam());
    if (simd::active_isa() != GetParam()) GTEST_SKIP() << "the processor lacks it";
  }
  void TearDown() override { simd::limit_isa(before_); }

 private:
  simd::Isa before_ = simd::active_isa();
};

/// The message of the std::invalid_argument that `run` throws.
template <class Run>
std::string error_of(Run run) {
  try {
    run();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace spotweld::testing
