// The two operands of a quantized matmul: whether they fit together, and how back ends see them.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.hpp"
#include "gemm/scaled_params.hpp"
#include "quant/encoded_rows.hpp"
#include "quant/operand.hpp"

namespace spotweld {

inline constexpr OperandNames kNamesOfA{"a.data", "a.scale", "a.global_scale"};
inline constexpr OperandNames kNamesOfB{"b.data", "b.scale", "b.global_scale"};

/// The shapes of `a` and `b` that an operator takes.
enum class OperandRanks : std::uint8_t {
  kRows,      ///< [..., K] and [N, K]
  kMatrices,  ///< [M, K] and [N, K]
  kExperts,   ///< [T, K] and [E, N, K]
};

/// A quantized tensor with its logical shape. The view must outlive it.
struct ScaledOperand {
  const QuantizedView& view;
  Dims shape;

  /// True if the scales are laid out matrix by matrix, so that a batch cannot be merged into one.
  bool has_scales_per_matrix() const;
  /// Describes one matrix of the batch. `rows` were bound to the view, and `codes` and `scales` are
  /// that matrix's share of them.
  ScaledMatrix matrix(const EncodedRows& rows, const Matrix& codes, const Matrix& scales) const;
  /// Describes a whole weight, with its experts if it has them.
  ScaledMatrix weight() const;
};

struct ScaledOperands {
  ScaledOperand a, b;

  /// Returns a view with the product's shape and no memory, to check other arguments against.
  TensorView product(DType dtype) const;
};

/// Validates the arguments "a" and "b".
ScaledOperands check_operands(Check& check, const QuantizedView& a, const QuantizedView& b,
                              OperandRanks ranks);

/// Throws unless back ends can count to `extent` in 32 bits, and round it up to a tile.
void check_extent(const Check& check, std::string_view name, std::int64_t extent);

}  // namespace spotweld
