// The kernel table's functions. Each passes its own name to the operator, so that an error names
// the handle that the caller used.
#include "dsa/kernel_table/handles.hpp"

#include <string>

#include "core/check.hpp"
#include "gemm/linear.hpp"
#include "kv_cache/latent.hpp"
#include "norm/norm.hpp"

namespace spotweld::dsa::entry {
namespace {

static_assert(DsaLayerKernels::kMaxBatchRows == kMaxSkinnyRows);

TensorView bf16(const void* data, Device device, const Dims& shape) {
  return TensorView::contiguous(data, DType::kBFloat16, device, shape);
}

TensorView f32(const float* data, Device device, const Dims& shape) {
  return TensorView::contiguous(data, DType::kFloat32, device, shape);
}

void multiply(std::string_view op, FewRows few_rows, const void* a, const void* b,
              const TensorView& c, Size k, Stream stream) {
  linear_as(op, few_rows, bf16(a, c.device, {c.shape[0], k}), bf16(b, c.device, {c.shape[1], k}),
            {}, c, stream);
}

}  // namespace

void gemm(Device device, const void* a, const void* b, void* c, Size m, Size n, Size k,
          Stream stream) {
  multiply("gemm", FewRows::kTiled, a, b, bf16(c, device, {m, n}), k, stream);
}

void gemm_f32(Device device, const void* a, const void* b, float* c, Size m, Size n, Size k,
              Stream stream) {
  multiply("gemm_f32", FewRows::kTiled, a, b, f32(c, device, {m, n}), k, stream);
}

void gemv(Device device, const void* a, const void* b, void* c, Size n, Size k, Stream stream) {
  multiply("gemv", FewRows::kSkinny, a, b, bf16(c, device, {1, n}), k, stream);
}

void gemv_f32(Device device, const void* a, const void* b, float* c, Size n, Size k,
              Stream stream) {
  multiply("gemv_f32", FewRows::kSkinny, a, b, f32(c, device, {1, n}), k, stream);
}

void gemv_batchm(Device device, const void* a, const void* b, void* c, Size m, Size n, Size k,
                 Size out_stride, Stream stream) {
  constexpr std::string_view kName = "gemv_batchm";
  if (m > kMaxSkinnyRows) {
    Check(kName).fail("M", "at most " + to_string(kMaxSkinnyRows), to_string(m));
  }
  if (m > 1 && out_stride < n) {
    Check(kName).fail("out_stride", "at least N = " + to_string(n), to_string(out_stride));
  }
  TensorView out = bf16(c, device, {m, n});
  out.strides[0] = out_stride;
  multiply(kName, FewRows::kSkinny, a, b, out, k, stream);
}

void rms_norm(Device device, const void* x, const void* weight, void* out, Size rows, Size width,
              float eps, Stream stream) {
  rmsnorm_as("rms_norm", bf16(x, device, {rows, width}), bf16(weight, device, {width}), eps,
             bf16(out, device, {rows, width}), stream);
}

void latent_write(Device device, const void* kv, const void* weight, void* cache,
                  const std::int64_t* slots, Size tokens, Size cache_slots, Size width, float eps,
                  float inv_scale, Stream stream) {
  latent_write_by_inverse(
      bf16(kv, device, {tokens, width}), bf16(weight, device, {width}),
      TensorView::contiguous(cache, DType::kUInt8, device, {cache_slots, width}),
      TensorView::contiguous(slots, DType::kInt64, device, {tokens}), eps, inv_scale, stream);
}

}  // namespace spotweld::dsa::entry
