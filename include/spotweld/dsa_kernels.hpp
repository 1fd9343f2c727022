// The projection, norm and latent-write kernels of a DSA layer, as a table of handles for an engine
// that deals in raw pointers. spotweld.h has the same table in C.
//
// Matrices are row-major with no gaps, and bfloat16 unless their pointer is to float. Each product
// is C[m, n] = sum over k of A[m, k] * B[n, k], in FP32, with one rounding if C is bfloat16. Calls
// validate and throw as the operators behind them do (errors.hpp).
#pragma once

#include <cstdint>
#include <stdexcept>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// A kernel on one device, or null. Any number of threads may call it at once.
template <class... Arguments>
class KernelHandle {
 public:
  using EntryPoint = void (*)(Device, Arguments..., Stream);

  KernelHandle() = default;
  KernelHandle(EntryPoint entry_point, Device device)
      : entry_point_(entry_point), device_(device) {}

  explicit operator bool() const { return entry_point_ != nullptr; }
  Device device() const { return device_; }

  void operator()(Arguments... arguments, Stream stream = nullptr) const {
    if (!entry_point_) throw std::invalid_argument("KernelHandle: it must be resolved, got null");
    entry_point_(device_, arguments..., stream);
  }

 private:
  EntryPoint entry_point_ = nullptr;
  Device device_;
};

/// Trivially copyable, and valid for as long as the library is loaded.
struct SPOTWELD_API DsaLayerKernels {
  using Size = std::uint32_t;

  /// The most rows that gemv_batchm takes.
  static constexpr Size kMaxBatchRows = 16;

  /// (A, B, C, M, N, K), on the tile kernel. Its rows need not have the bits of gemv's.
  KernelHandle<const void*, const void*, void*, Size, Size, Size> gemm;
  KernelHandle<const void*, const void*, float*, Size, Size, Size> gemm_f32;

  /// (A, B, C, N, K), for M = 1.
  KernelHandle<const void*, const void*, void*, Size, Size> gemv;
  /// Optional.
  KernelHandle<const void*, const void*, float*, Size, Size> gemv_f32;

  /// Optional. (A, B, C, M, N, K, out_stride), where row m of C starts at element m * out_stride.
  /// It reads B once, and gives each row the bits that gemv does, if the rows are aligned alike.
  KernelHandle<const void*, const void*, void*, Size, Size, Size, Size> gemv_batchm;

  /// (x, weight, out, rows, D, eps): out = x / sqrt(mean(x^2) + eps) * weight. `out` may be x.
  KernelHandle<const void*, const void*, void*, Size, Size, float> rms_norm;

  /// (kv, weight, cache, slots, tokens, cache_slots, D, eps, inv_scale): dsa::latent_write into
  /// `cache_slots` entries of D bytes, with the normalized values multiplied by `inv_scale`.
  KernelHandle<const void*, const void*, void*, const std::int64_t*, Size, Size, Size, float, float>
      latent_write;

  /// Throws DeviceError if a kernel that is not optional is missing, as all are on a device that
  /// this build has no code for. A missing optional one leaves its handle null.
  static DsaLayerKernels resolve(Device device);

  /// The product by the best kernel that is not null: gemv for one row, gemv_batchm for 2 to 16, or
  /// else gemm. The first time in a process that gemv_batchm is missed, it warns on stderr.
  void dense_mm_bf16(const void* a, const void* b, void* c, Size m, Size n, Size k,
                     Stream stream = nullptr) const;

  /// Likewise: gemv_f32 for each of up to 16 rows, or else gemm_f32.
  void dense_mm_bf16_f32out(const void* a, const void* b, float* c, Size m, Size n, Size k,
                            Stream stream = nullptr) const;
};

}  // namespace spotweld
