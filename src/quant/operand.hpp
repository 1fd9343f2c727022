// Validation of a quantized input under names that the operator chooses, for operators that have
// several such inputs. encoded_rows.cpp has the definitions.
#pragma once

#include <string_view>

#include "core/check.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// The names by which error messages refer to the tensors of a quantized argument.
struct OperandNames {
  std::string_view data;
  std::string_view scale;
  std::string_view global_scale;
};

/// True if the scales are in the layout of ScaleTiles. The rank tells, because swizzled scales have
/// more dimensions than the data.
bool is_swizzled(const QuantizedView& q);

/// Validates a quantized input of logical shape `shape`.
void check_operand(Check& check, const OperandNames& names, const QuantizedView& q,
                   const Dims& shape);

}  // namespace spotweld
