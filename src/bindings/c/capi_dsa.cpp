#include <algorithm>
#include <cstddef>
#include <cstring>

#include "bindings/c/capi.hpp"
#include "core/check.hpp"
#include "dsa/kernel_table/handles.hpp"
#include "dsa/kernel_table/kernel_table.hpp"

using namespace spotweld;
using capi::forward_to;

namespace {

static_assert(SPOTWELD_DSA_MAX_BATCH_ROWS == DsaLayerKernels::kMaxBatchRows);

/// A table has at least the members of the first release.
void check_table(std::string_view op, const SpotweldDsaKernels* kernels, std::size_t size) {
  constexpr std::size_t kFirstSize =
      offsetof(SpotweldDsaKernels, latent_write) + sizeof kernels->latent_write;
  if (kernels == nullptr) Check(op).fail("kernels", "a table", "null");
  if (size < kFirstSize) {
    Check(op).fail("kernels size", "at least " + to_string(kFirstSize), to_string(size));
  }
}

/// Checks a table, and gives a way to call its members.
auto caller(std::string_view op, const SpotweldDsaKernels* kernels, Stream stream) {
  check_table(op, kernels, kernels ? kernels->size : 0);
  return [=](auto kernel, auto... arguments) {
    if (kernel == nullptr) Check(op).fail("the tile kernel", "resolved", "null");
    const SpotweldStatus status = kernel(kernels->device, arguments..., stream);
    if (status != SPOTWELD_OK) throw capi::Failure{status};
  };
}

}  // namespace

SpotweldStatus spotweld_dsa_gemm(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream) {
  return forward_to(dsa::entry::gemm, "gemm", device, a, b, c, m, n, k, stream);
}

SpotweldStatus spotweld_dsa_gemm_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t m, uint32_t n, uint32_t k, SpotweldStream stream) {
  return forward_to(dsa::entry::gemm_f32, "gemm_f32", device, a, b, c, m, n, k, stream);
}

SpotweldStatus spotweld_dsa_gemv(SpotweldDevice device, const void* a, const void* b, void* c,
                                 uint32_t n, uint32_t k, SpotweldStream stream) {
  return forward_to(dsa::entry::gemv, "gemv", device, a, b, c, n, k, stream);
}

SpotweldStatus spotweld_dsa_gemv_f32(SpotweldDevice device, const void* a, const void* b, float* c,
                                     uint32_t n, uint32_t k, SpotweldStream stream) {
  return forward_to(dsa::entry::gemv_f32, "gemv_f32", device, a, b, c, n, k, stream);
}

SpotweldStatus spotweld_dsa_gemv_batchm(SpotweldDevice device, const void* a, const void* b,
                                        void* c, uint32_t m, uint32_t n, uint32_t k,
                                        uint32_t out_stride, SpotweldStream stream) {
  return forward_to(dsa::entry::gemv_batchm, "gemv_batchm", device, a, b, c, m, n, k, out_stride,
                    stream);
}

SpotweldStatus spotweld_dsa_rms_norm(SpotweldDevice device, const void* x, const void* weight,
                                     void* out, uint32_t rows, uint32_t width, float eps,
                                     SpotweldStream stream) {
  return forward_to(dsa::entry::rms_norm, "rms_norm", device, x, weight, out, rows, width, eps,
                    stream);
}

SpotweldStatus spotweld_dsa_latent_write(SpotweldDevice device, const void* kv, const void* weight,
                                         void* cache, const int64_t* slots, uint32_t tokens,
                                         uint32_t cache_slots, uint32_t width, float eps,
                                         float inv_scale, SpotweldStream stream) {
  return forward_to(dsa::entry::latent_write, "latent_write", device, kv, weight, cache, slots,
                    tokens, cache_slots, width, eps, inv_scale, stream);
}

SpotweldStatus spotweld_dsa_kernels_resolve(SpotweldDevice device, SpotweldDsaKernels* kernels,
                                            size_t size) {
  return capi::guarded([&] {
    check_table("resolve", kernels, size);
    const auto found = DsaLayerKernels::resolve(capi::device_of("resolve", device));
    const SpotweldDsaKernels table{
        .size = std::min(size, sizeof table),
        .device = device,
        .gemm = spotweld_dsa_gemm,
        .gemm_f32 = spotweld_dsa_gemm_f32,
        .gemv = spotweld_dsa_gemv,
        .gemv_f32 = found.gemv_f32 ? spotweld_dsa_gemv_f32 : nullptr,
        .gemv_batchm = found.gemv_batchm ? spotweld_dsa_gemv_batchm : nullptr,
        .rms_norm = spotweld_dsa_rms_norm,
        .latent_write = spotweld_dsa_latent_write};
    std::memset(kernels, 0, size);
    std::memcpy(kernels, &table, table.size);
  });
}

SpotweldStatus spotweld_dsa_dense_mm_bf16(const SpotweldDsaKernels* kernels, const void* a,
                                          const void* b, void* c, uint32_t m, uint32_t n,
                                          uint32_t k, SpotweldStream stream) {
  return capi::guarded([&] {
    const auto call = caller("dense_mm_bf16", kernels, stream);
    dsa::dense_mm_bf16(*kernels, {a, b, c, m, n, k}, call);
  });
}

SpotweldStatus spotweld_dsa_dense_mm_bf16_f32out(const SpotweldDsaKernels* kernels, const void* a,
                                                 const void* b, float* c, uint32_t m, uint32_t n,
                                                 uint32_t k, SpotweldStream stream) {
  return capi::guarded([&] {
    constexpr std::string_view kName = "dense_mm_bf16_f32out";
    const auto call = caller(kName, kernels, stream);
    dsa::dense_mm_bf16_f32out(*kernels, {a, b, c, m, n, k}, capi::device_of(kName, kernels->device),
                              call);
  });
}
