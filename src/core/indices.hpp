#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "core/fault.hpp"

namespace spotweld {

/// Throws for the first element of an int32 or int64 tensor that Fault::of_index() refuses, if the
/// tensor is on the CPU. On a GPU the kernel that reads it must make the same test.
void check_indices(const Check& check, Fault::Kind kind, const TensorView& indices,
                   std::int64_t count);

}  // namespace spotweld
