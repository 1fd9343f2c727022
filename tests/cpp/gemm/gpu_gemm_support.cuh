// What the GPU tests of the matmuls share.
#pragma once

#include <random>
#include <string>

#include "core/check.hpp"
#include "gemm/gemm_params.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {

/// Room for just two clusters gives each block several tiles, and its ring several rounds.
inline constexpr gpu::ClusterCapacity kCrowded = {0, 2, 2, 2, 2, 2, 2, 2, 2};

inline HostTensor whole_numbers(DType dtype, const Dims& shape, unsigned seed) {
  HostTensor tensor(dtype, shape);
  std::minstd_rand engine(seed);
  const std::int64_t count = tensor.view().numel();
  for (std::int64_t i = 0; i < count; ++i) tensor.set(i, static_cast<float>(engine() % 9) - 4);
  return tensor;
}

inline Matrix matrix_of(const DeviceTensor& tensor) {
  const Rows rows = unmerged_rows(tensor.view());
  return {rows.first, rows.stride_bytes[0]};
}

inline std::string describe(const GemmShape& shape) {
  return to_string(Dims{shape.m, shape.n, shape.k});
}

}  // namespace spotweld::testing
