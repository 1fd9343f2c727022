// What the DSA layer needs to know about select_tokens.
#pragma once

#include "core/check.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// For rows of at most this many scores, the GPU kernel loads the whole row before it knows how
/// many pools the token sees. Every column of such a row must therefore be initialized.
inline constexpr int kShortRowPools = 1024;

void check_selection(const Check& check, const Selection& selection);

}  // namespace spotweld::dsa
