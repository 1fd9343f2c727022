// The rules that the C++ and C forms of the DSA kernel table share: which kernels are required, and
// which kernel a dense matmul takes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/check.hpp"
#include "spotweld/dsa_kernels.hpp"

namespace spotweld::dsa {

/// Throws DeviceError if `found` lacks a required kernel.
void require_kernels(const DsaLayerKernels& found, Device device);

/// The operands of C = A B^T, where A is [m, k] and B is [n, k].
struct DenseProduct {
  const void* a;
  const void* b;
  void* c;
  DsaLayerKernels::Size m, n, k;

  bool few_rows() const { return m <= DsaLayerKernels::kMaxBatchRows; }
};

void warn_once_of_no_batch_kernel();

/// Validates a whole FP32-output matmul that will run row by row, so that a refused call has
/// written none of its rows.
void check_before_rows(Check& check, const DenseProduct& product, Device device);

/// Runs the matmul on the best kernel that the table has. `kernels` is the C++ or the C table, and
/// `call(kernel, arguments...)` must run one of its members or throw.
template <class Table, class Call>
void dense_mm_bf16(const Table& kernels, const DenseProduct& product, Call call) {
  const auto& [a, b, c, m, n, k] = product;
  if (m == 1 && kernels.gemv) return call(kernels.gemv, a, b, c, n, k);
  if (m > 1 && !kernels.gemv_batchm) {
    warn_once_of_no_batch_kernel();
  } else if (m > 1 && product.few_rows()) {
    return call(kernels.gemv_batchm, a, b, c, m, n, k, n);
  }
  call(kernels.gemm, a, b, c, m, n, k);
}

/// The FP32-output form of dense_mm_bf16(). It has no batched GEMV, so a few rows run one by one.
template <class Table, class Call>
void dense_mm_bf16_f32out(const Table& kernels, const DenseProduct& product, Device device,
                          Call call) {
  const auto& [a, b, c, m, n, k] = product;
  auto* out = static_cast<float*>(c);
  if (!kernels.gemv_f32 || !product.few_rows()) return call(kernels.gemm_f32, a, b, out, m, n, k);
  Check check("dense_mm_bf16_f32out");
  if (m > 1) check_before_rows(check, product, device);
  for (std::size_t row = 0; row < m; ++row) {
    call(kernels.gemv_f32, static_cast<const std::uint16_t*>(a) + row * k, b, out + row * n, n, k);
  }
}

}  // namespace spotweld::dsa
