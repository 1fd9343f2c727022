// DsaLayerKernels, the C++ form of the DSA kernel table.
#include "dsa/kernel_table/kernel_table.hpp"

#include <atomic>
#include <cstdio>
#include <string>

#include "core/check.hpp"
#include "dsa/kernel_table/handles.hpp"
#include "spotweld/errors.hpp"
#include "spotweld/info.hpp"

namespace spotweld {
namespace dsa {

void require_kernels(const DsaLayerKernels& found, Device device) {
  const auto require = [&](const char* name, const auto& handle) {
    if (handle) return;
    throw DeviceError("resolve: " + to_string(device) + " lacks the required kernel " + name);
  };
  require("gemm", found.gemm);
  require("gemm_f32", found.gemm_f32);
  require("gemv", found.gemv);
  require("rms_norm", found.rms_norm);
  require("latent_write", found.latent_write);
}

void warn_once_of_no_batch_kernel() {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  std::fputs(
      "spotweld: dense_mm_bf16 has no gemv_batchm. Batches of 2 to 16 rows go to the tile GEMM, "
      "which is slower for them, and whose bits differ from gemv's.\n",
      stderr);
}

void check_before_rows(Check& check, const DenseProduct& product, Device device) {
  const auto& [a, b, c, m, n, k] = product;
  const TensorView x = TensorView::contiguous(a, DType::kBFloat16, device, {m, k});
  const TensorView weight = TensorView::contiguous(b, DType::kBFloat16, device, {n, k});
  const TensorView out = TensorView::contiguous(c, DType::kFloat32, device, {m, n});
  check.input("x", x);
  check.input("weight", weight);
  check.output("out", out);
}

}  // namespace dsa

namespace {

/// Returns the `call` that kernel_table.hpp's templates take, for C++ handles on a stream.
auto caller_on(Stream stream) {
  return [stream](const auto& handle, auto... arguments) { handle(arguments..., stream); };
}

}  // namespace

DsaLayerKernels DsaLayerKernels::resolve(Device device) {
  backend_name(device);  // Throws if the build has no back end for the device.
  const DsaLayerKernels found{.gemm = {dsa::entry::gemm, device},
                              .gemm_f32 = {dsa::entry::gemm_f32, device},
                              .gemv = {dsa::entry::gemv, device},
                              .gemv_f32 = {dsa::entry::gemv_f32, device},
                              .gemv_batchm = {dsa::entry::gemv_batchm, device},
                              .rms_norm = {dsa::entry::rms_norm, device},
                              .latent_write = {dsa::entry::latent_write, device}};
  dsa::require_kernels(found, device);
  return found;
}

void DsaLayerKernels::dense_mm_bf16(const void* a, const void* b, void* c, Size m, Size n, Size k,
                                    Stream stream) const {
  dsa::dense_mm_bf16(*this, {a, b, c, m, n, k}, caller_on(stream));
}

void DsaLayerKernels::dense_mm_bf16_f32out(const void* a, const void* b, float* c, Size m, Size n,
                                           Size k, Stream stream) const {
  dsa::dense_mm_bf16_f32out(*this, {a, b, c, m, n, k}, gemv_f32.device(), caller_on(stream));
}

}  // namespace spotweld
