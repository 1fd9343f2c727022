// What `select_tokens` checks of a Selection, for callers inside the library.
#pragma once

#include "core/check.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// With at most this many columns, the GPU reads a whole row of scores before it knows how many of
/// them the token sees. So all must have been written.
inline constexpr int kShortRowPools = 1024;

void check_selection(const Check& check, const Selection& selection);

}  // namespace spotweld::dsa
