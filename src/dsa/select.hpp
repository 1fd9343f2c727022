// What `select_tokens` checks of a Selection, for callers inside the library.
#pragma once

#include "core/check.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

void check_selection(const Check& check, const Selection& selection);

}  // namespace spotweld::dsa
