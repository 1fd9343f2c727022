// The two factors of a quantized matmul: whether they fit together, and how back ends see them.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.hpp"
#include "gemm/scaled_params.hpp"
#include "quant/encoded.hpp"
#include "quant/operand.hpp"

namespace spotweld {

inline constexpr OperandNames kNamesOfA{"a.data", "a.scale", "a.global_scale"};
inline constexpr OperandNames kNamesOfB{"b.data", "b.scale", "b.global_scale"};

/// The ranks that an operator takes.
enum class Factors : std::uint8_t {
  kRows,      ///< [..., K] and [N, K]
  kMatrices,  ///< [M, K] and [N, K]
  kExperts,   ///< [T, K] and [E, N, K]
};

/// A quantized tensor with its logical shape. The view must outlive it.
struct ScaledOperand {
  const QuantizedView& view;
  Dims shape;

  /// Its scales tell the rows of one matrix from those of the next, so matrices cannot be merged.
  bool keeps_matrices() const;
  /// Describes one matrix, given those of the `rows` that were bound to the view.
  ScaledMatrix matrix(const EncodedRows& rows, const Matrix& codes, const Matrix& scales) const;
  /// Describes all of a weight, with its experts if it has them.
  ScaledMatrix weight() const;
};

struct ScaledOperands {
  ScaledOperand a, b;

  /// A view with no memory, of the product's shape.
  TensorView product(DType dtype) const;
};

/// Validates the arguments "a" and "b".
ScaledOperands check_operands(Check& check, const QuantizedView& a, const QuantizedView& b,
                              Factors factors);

/// Throws unless back ends can count to `extent` in 32 bits, and round it up to a tile.
void check_extent(const Check& check, std::string_view name, std::int64_t extent);

}  // namespace spotweld
