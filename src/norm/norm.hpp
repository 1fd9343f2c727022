// An internal entry point to rmsnorm, for operators that expose it under another name.
#pragma once

#include <string_view>

#include "spotweld/norm.hpp"

namespace spotweld {

/// Runs rmsnorm with no weight offset. Error messages name the operator `op`.
void rmsnorm_as(std::string_view op, const TensorView& x, const TensorView& weight, float eps,
                const Output& out, Stream stream);

}  // namespace spotweld
