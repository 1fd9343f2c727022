// The entry point of `rmsnorm`, for callers inside the library that go by another name.
#pragma once

#include <string_view>

#include "spotweld/norm.hpp"

namespace spotweld {

/// As `rmsnorm` with no weight offset, and with `op` as the name in its errors.
void rmsnorm_as(std::string_view op, const TensorView& x, const TensorView& weight, float eps,
                const Output& out, Stream stream);

}  // namespace spotweld
