// What the kernel table must do on any device. Tensor is HostTensor or DeviceTensor.
#pragma once

#include <cmath>
#include <thread>
#include <utility>
#include <vector>

#include "spotweld/spotweld.h"
#include "support/support.hpp"

namespace spotweld::testing {

using Size = DsaLayerKernels::Size;

inline SpotweldDevice c_device(Device device) {
  return {device.is_cpu() ? SPOTWELD_DEVICE_CPU : SPOTWELD_DEVICE_CUDA, device.index};
}

/// The operands of a product. Its rows are 16-byte aligned.
template <class Tensor>
struct Mainloop {
  static constexpr Size kN = 72;
  static constexpr Size kK = 1064;

  explicit Mainloop(Size rows)
      : m(rows),
        host_a(HostTensor::random(DType::kBFloat16, {m, kK}, 1)),
        host_b(HostTensor::random(DType::kBFloat16, {kN, kK}, 2)),
        a_tensor(host_a),
        b_tensor(host_b) {}

  const void* a(Size row = 0) const {
    return static_cast<const std::uint16_t*>(a_tensor.view().data) + row * kK;
  }
  const void* b() const { return b_tensor.view().data; }

  /// What `run(c)` leaves in a buffer of [m, stride] Elements that starts full of 0xFF.
  template <class Element, class Run>
  HostTensor result(Run run, Size stride = kN) const {
    const DType dtype = sizeof(Element) == 4 ? DType::kFloat32 : DType::kBFloat16;
    const Tensor c(HostTensor(dtype, {m, stride}));
    run(static_cast<Element*>(c.view().data));
    return HostTensor::of(dtype, {m, stride}, c.bytes());
  }

  /// The result of a kernel for one row, run on each.
  template <class Element, class Gemv>
  HostTensor by_rows(const Gemv& gemv, Size stride = kN) const {
    const auto run = [&](Element* c) {
      for (Size row = 0; row < m; ++row) gemv(a(row), b(), c + row * stride, kN, kK);
    };
    return result<Element>(run, stride);
  }

  template <class Element, class Gemm>
  HostTensor at_once(const Gemm& gemm) const {
    return result<Element>([&](Element* c) { gemm(a(), b(), c, m, kN, kK); });
  }

  /// Each addition may lose a unit of its partial sum, and those stay near `magnitudes / sqrt(K)`.
  void expect_right(const HostTensor& c) const {
    const double output_roundoff = c.view().dtype == DType::kFloat32 ? 0 : 0x1p-8;
    for (Size i = 0; i < m * kN; ++i) {
      double sum = 0;
      double magnitudes = 0;
      for (Size k = 0; k < kK; ++k) {
        const double term = host_a[i / kN * kK + k] * host_b[i % kN * kK + k];
        sum += term;
        magnitudes += std::abs(term);
      }
      const double fp32_error = 2 * std::sqrt(kK) * 0x1p-23 * magnitudes;
      ASSERT_NEAR(c[i], sum, fp32_error + output_roundoff * (std::abs(sum) + fp32_error)) << i;
    }
  }

  Size m;
  HostTensor host_a, host_b;
  Tensor a_tensor, b_tensor;
};

using Bf16 = std::uint16_t;

template <class Tensor>
void check_products(Device device) {
  const auto kernels = DsaLayerKernels::resolve(device);
  for (const Size m : {1, 5, 40}) {
    const Mainloop<Tensor> p(m);
    p.expect_right(p.template at_once<Bf16>(kernels.gemm));
    p.expect_right(p.template at_once<float>(kernels.gemm_f32));
    p.expect_right(p.template by_rows<Bf16>(kernels.gemv));
    p.expect_right(p.template by_rows<float>(kernels.gemv_f32));
  }
}

/// With these weights, the fastest way to split K on a GPU depends on M.
template <class Tensor>
void check_few_rows_of_gemm(Device device) {
  const auto kernels = DsaLayerKernels::resolve(device);
  for (const auto& [n, k] : {std::pair<Size, Size>{1536, 2048}, {512, 8192}}) {
    const Tensor a(HostTensor::random(DType::kBFloat16, {16, k}, 1));
    const Tensor b(HostTensor::random(DType::kBFloat16, {n, k}, 2));
    Bytes expected;
    for (const Size m : {16, 9, 8, 1}) {
      const Tensor c(HostTensor(DType::kFloat32, {m, n}));
      kernels.gemm_f32(a.view().data, b.view().data, static_cast<float*>(c.view().data), m, n, k);
      if (expected.empty()) expected = c.bytes();
      expected.resize(sizeof(float) * m * n);
      EXPECT_EQ(c.bytes(), expected) << m << " x " << n;
    }
  }
}

template <class Tensor>
void check_batches_of_rows(Device device) {
  const auto kernels = DsaLayerKernels::resolve(device);
  for (const Size m : {1, 2, 7, 16}) {
    const Mainloop<Tensor> p(m);
    for (const Size gap : {0, 3}) {
      const Size stride = p.kN + gap;
      const auto batch = [&](Bf16* c) {
        kernels.gemv_batchm(p.a(), p.b(), c, m, p.kN, p.kK, stride);
      };
      EXPECT_EQ(p.template result<Bf16>(batch, stride).bytes(),
                p.template by_rows<Bf16>(kernels.gemv, stride).bytes());
    }
  }
  const Mainloop<Tensor> p(17);
  const HostTensor c = p.template result<Bf16>([&](Bf16* out) {
    const auto error_for = [&](Size m, Size stride) {
      return error_of([&] { kernels.gemv_batchm(p.a(), p.b(), out, m, p.kN, p.kK, stride); });
    };
    EXPECT_EQ(error_for(17, 72), "gemv_batchm: M must be at most 16, got 17");
    EXPECT_EQ(error_for(2, 71), "gemv_batchm: out_stride must be at least N = 72, got 71");
  });
  EXPECT_EQ(c.bytes(), Bytes(c.bytes().size(), 0xFF));
}

/// With and without the optional kernels, in C++ and in C.
template <class Tensor>
void check_dense_mm(Device device) {
  for (const bool cleared : {false, true}) {
    auto kernels = DsaLayerKernels::resolve(device);
    SpotweldDsaKernels table;
    ASSERT_EQ(spotweld_dsa_kernels_resolve(c_device(device), &table, sizeof table), SPOTWELD_OK);
    if (cleared) {
      kernels.gemv_f32 = {};
      kernels.gemv_batchm = {};
      table.gemv_f32 = nullptr;
      table.gemv_batchm = nullptr;
    }
    for (const Size m : {1, 2, 16, 17}) {
      SCOPED_TRACE(::testing::Message() << m << " rows, cleared " << cleared);
      const Mainloop<Tensor> p(m);
      const auto bf16 = [&](const auto& gemm) { return p.template at_once<Bf16>(gemm).bytes(); };
      const auto f32 = [&](const auto& gemm) { return p.template at_once<float>(gemm).bytes(); };
      const bool few = m <= 16 && !cleared;
      const Bytes rounded =
          few || m == 1 ? p.template by_rows<Bf16>(kernels.gemv).bytes() : bf16(kernels.gemm);
      const Bytes unrounded =
          few ? p.template by_rows<float>(kernels.gemv_f32).bytes() : f32(kernels.gemm_f32);
      EXPECT_EQ(bf16([&](auto... all) { kernels.dense_mm_bf16(all...); }), rounded);
      EXPECT_EQ(f32([&](auto... all) { kernels.dense_mm_bf16_f32out(all...); }), unrounded);
      EXPECT_EQ(bf16([&](auto... all) { spotweld_dsa_dense_mm_bf16(&table, all..., nullptr); }),
                rounded);
      EXPECT_EQ(
          f32([&](auto... all) { spotweld_dsa_dense_mm_bf16_f32out(&table, all..., nullptr); }),
          unrounded);
    }
  }
}

/// The handles, in C++ and in C, give the bits of the operators.
template <class Tensor>
void check_norm_and_latent_write(Device device) {
  const auto kernels = DsaLayerKernels::resolve(device);
  SpotweldDsaKernels table;
  ASSERT_EQ(spotweld_dsa_kernels_resolve(c_device(device), &table, sizeof table), SPOTWELD_OK);
  const Tensor x(HostTensor::random(DType::kBFloat16, {3, 512}, 1));
  const Tensor weight(HostTensor::random(DType::kBFloat16, {512}, 2));
  const Tensor slots(HostTensor::of<std::int64_t>(DType::kInt64, {3}, {5, -1, 9}));
  const auto results = [&](auto rms_norm, auto latent_write) {
    const Tensor y(HostTensor(DType::kBFloat16, {3, 512}));
    const Tensor cache(HostTensor(DType::kUInt8, {10, 512}));
    rms_norm(x.view().data, weight.view().data, y.view().data, 3, 512, 0.1F);
    latent_write(x.view().data, weight.view().data, cache.view().data,
                 static_cast<const std::int64_t*>(slots.view().data), 3, 10, 512, 0.1F, 4.0F);
    return std::vector{y.bytes(), cache.bytes()};
  };
  const Tensor y(HostTensor(DType::kBFloat16, {3, 512}));
  const Tensor cache(HostTensor(DType::kUInt8, {10, 512}));
  rmsnorm(x.view(), weight.view(), 0.1F, 0, y.view());
  dsa::latent_write(dsa::Latents{x.view()}, weight.view(), {cache.view(), 0.25F}, slots.view(),
                    0.1F);
  const std::vector expected{y.bytes(), cache.bytes()};
  EXPECT_EQ(results(kernels.rms_norm, kernels.latent_write), expected);
  EXPECT_EQ(results([&](auto... all) { table.rms_norm(table.device, all..., nullptr); },
                    [&](auto... all) { table.latent_write(table.device, all..., nullptr); }),
            expected);
}

template <class Tensor>
void check_other_threads(Device device) {
  const auto kernels = DsaLayerKernels::resolve(device);
  const Mainloop<Tensor> few(4);
  const Mainloop<Tensor> many(40);
  const auto work = [&](const DsaLayerKernels& table) {
    const auto dense_mm = [&](auto... all) { table.dense_mm_bf16(all...); };
    return std::vector{few.template at_once<Bf16>(dense_mm).bytes(),
                       many.template at_once<Bf16>(dense_mm).bytes()};
  };
  std::vector<std::vector<Bytes>> results(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (auto& result : results) threads.emplace_back([&, copy = kernels] { result = work(copy); });
  }
  EXPECT_EQ(results, decltype(results)(4, work(kernels)));
}

}  // namespace spotweld::testing
