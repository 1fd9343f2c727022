// The checks of a quantized input, for operators that take more than one.
#pragma once

#include <string_view>

#include "core/check.hpp"
#include "spotweld/quant.hpp"

namespace spotweld {

/// What errors call the parts of a quantized argument.
struct OperandNames {
  std::string_view data;
  std::string_view scale;
  std::string_view global_scale;
};

/// Whether the scales of an input lie in ScaleTiles, which have more dimensions than the data.
bool is_swizzled(const QuantizedView& q);

/// Validates a quantized input of logical shape `shape`.
void check_operand(Check& check, const OperandNames& names, const QuantizedView& q,
                   const Dims& shape);

}  // namespace spotweld
