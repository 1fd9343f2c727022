// The DSA kernel table: the projection, norm and latent-write kernels of a DSA layer, for an engine
// that works with raw pointers instead of tensor views. c/dsa_kernels.h is the same table in C.
//
// Pointers are to the device's memory. Matrices are row-major with no gaps, and are bfloat16 unless
// the pointer is to float. Each matmul computes C = A B^T, where A is [M, K] and B is [N, K]. It
// accumulates in FP32, and rounds once if C is bfloat16.
//
// Calls validate and throw as all operators do (see errors.hpp). A matmul's error messages call A
// `x`, B `weight` and C `out`.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// A kernel that is bound to one device, or null. Any number of threads may call it at once.
template <class... Arguments>
class KernelHandle {
 public:
  using EntryPoint = void (*)(Device, Arguments..., Stream);

  KernelHandle() = default;
  KernelHandle(EntryPoint entry_point, Device device)
      : entry_point_(entry_point), device_(device) {}

  explicit operator bool() const { return entry_point_ != nullptr; }
  Device device() const { return device_; }

  /// Runs the kernel on the stream. Throws std::invalid_argument if the handle is null.
  void operator()(Arguments... arguments, Stream stream = nullptr) const {
    if (!entry_point_) throw std::invalid_argument("KernelHandle: it must be resolved, got null");
    entry_point_(device_, arguments..., stream);
  }

 private:
  EntryPoint entry_point_ = nullptr;
  Device device_;
};

/// The kernels of one device. The table is trivially copyable, and stays valid for as long as the
/// library is loaded. You may clear or replace handles in your copy. Each handle takes the
/// arguments in its comment, and then a stream.
struct SPOTWELD_API DsaLayerKernels {
  using Size = std::uint32_t;

  /// The largest M that gemv_batchm takes.
  static constexpr Size kMaxBatchRows = 16;

  /// (A, B, C, M, N, K): the tiled matmul, for any M. Its rows may differ from gemv's in their last
  /// bits.
  KernelHandle<const void*, const void*, void*, Size, Size, Size> gemm;
  /// (A, B, C, M, N, K): gemm with a float32 C.
  KernelHandle<const void*, const void*, float*, Size, Size, Size> gemm_f32;

  /// (A, B, C, N, K): the matmul for M = 1.
  KernelHandle<const void*, const void*, void*, Size, Size> gemv;
  /// (A, B, C, N, K): gemv with a float32 C. This kernel is optional.
  KernelHandle<const void*, const void*, float*, Size, Size> gemv_f32;

  /// (A, B, C, M, N, K, out_stride): up to 16 rows in one pass over B. Row m of C starts at element
  /// m * out_stride, and out_stride must be at least N. Each row gets the same bits as from gemv if
  /// the rows are equally aligned, as they are when K is a multiple of 8. This kernel is optional.
  KernelHandle<const void*, const void*, void*, Size, Size, Size, Size> gemv_batchm;

  /// (x, weight, out, rows, D, eps): out = x / sqrt(mean(x^2) + eps) * weight, along each row of D
  /// values. `out` may be x.
  KernelHandle<const void*, const void*, void*, Size, Size, float> rms_norm;

  /// (kv, weight, cache, slots, tokens, cache_slots, D, eps, inv_scale): dsa::latent_write() into a
  /// cache of `cache_slots` entries of D bytes. `kv` is [tokens, D], and the normalized values are
  /// multiplied by `inv_scale` before they are rounded to E4M3.
  KernelHandle<const void*, const void*, void*, const std::int64_t*, Size, Size, Size, float, float>
      latent_write;

  /// Returns the table for a device. A missing optional kernel leaves its handle null, though every
  /// back end of this release has all seven. Throws DeviceError if a required kernel is missing, as
  /// all are on a device that this build has no code for.
  static DsaLayerKernels resolve(Device device);

  /// Computes C = A B^T with gemv for one row, gemv_batchm for 2 to 16 rows, and gemm for more. It
  /// falls back on gemm if the preferred handle is null. The first call in a process that has
  /// several rows and no gemv_batchm prints a warning on stderr.
  void dense_mm_bf16(const void* a, const void* b, void* c, Size m, Size n, Size k,
                     Stream stream = nullptr) const;

  /// Computes C = A B^T into float32. For up to 16 rows it calls gemv_f32 on each row. For more
  /// rows, or if gemv_f32 is null, it calls gemm_f32. To get several float32 rows from one pass
  /// over B, call linear() instead.
  void dense_mm_bf16_f32out(const void* a, const void* b, float* c, Size m, Size n, Size k,
                            Stream stream = nullptr) const;
};

}  // namespace spotweld
