// The entry point of `linear`, for callers inside the library that choose its kind of kernel.
#pragma once

#include <cstdint>
#include <string_view>

#include "gemm/gemm_params.hpp"

namespace spotweld {

/// Which kernel takes a matmul of up to kMaxSkinnyRows rows.
enum class FewRows : std::uint8_t {
  kSkinny,  ///< The skinny kernel, which streams the weight.
  kTiled,   ///< The tiled kernel, which also takes larger matmuls.
};

/// Runs `linear`, with `op` as the operator's name in error messages.
void linear_as(std::string_view op, FewRows few_rows, const TensorView& x, const TensorView& weight,
               const Epilogue& epilogue, const TensorView& out, Stream stream);

/// Runs a batch of matmuls. The caller has validated the operands, and the output is not empty.
void linear(const LinearBatch& batch, Device device, Stream stream);

}  // namespace spotweld
