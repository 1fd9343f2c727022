// What the GPU tests of the matmuls share.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "core/check.hpp"
#include "gemm/schedule/tiling.hpp"
#include "support/gpu_support.cuh"

namespace spotweld::testing {

/// Room for just two clusters gives each block several tiles, and its ring several rounds.
inline constexpr gemm::Hardware kCrowded = {2, {0, 2, 2, 2, 2, 2, 2, 2, 2}, 1 << 20, 100};

/// The candidate's tilings with the lowest tile, the highest, and one between.
inline std::vector<gemm::Tiling> some_tilings(const gemm::Candidate& candidate,
                                              const gemm::Problem& problem,
                                              const gemm::Hardware& hardware) {
  const auto all = gemm::tilings_of(candidate, problem, hardware);
  if (all.size() <= 3) return all;
  return {all.front(), all[all.size() / 2], all.back()};
}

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
