// The front door of `select_tokens`, for callers inside the library.
#pragma once

#include <cstdint>

#include "core/check.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// What the launch after it does. One that overlaps is let start later, when all before are done.
enum class Successor : std::uint8_t { kWaits, kOverlaps };

void select_tokens(const TensorView& scores, const TensorView& positions,
                   const Selection& selection, const TensorView& out, Successor successor,
                   Stream stream);

void check_selection(const Check& check, const Selection& selection);

}  // namespace spotweld::dsa
