// The entry point of `linear`, for callers inside the library that choose its kind of kernel.
#pragma once

#include <cstdint>
#include <string_view>

#include "gemm/gemm_params.hpp"

namespace spotweld {

enum class FewRows : std::uint8_t {
  kSkinny,  ///< Up to kMaxSkinnyRows rows go to the kernel that streams the weight.
  kTiled,   ///< They go to the tile kernel, as more rows do.
};

/// As `linear`, with `op` as the name in its errors.
void linear_as(std::string_view op, FewRows few_rows, const TensorView& x, const TensorView& weight,
               const Epilogue& epilogue, const TensorView& out, Stream stream);

/// For operands that have been validated, and an output that is not empty.
void linear(const LinearStack& stack, Device device, Stream stream);

}  // namespace spotweld
