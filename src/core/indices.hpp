// Validates the values in a tensor of indices.
#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "core/fault.hpp"

namespace spotweld {

/// Applies Fault::of_index() to each element of an int32 or int64 CPU tensor, and throws the first
/// fault. It does nothing for a GPU tensor, which the kernel that reads it must test instead.
void check_indices(const Check& check, Fault::Kind kind, const TensorView& indices,
                   std::int64_t count);

}  // namespace spotweld
