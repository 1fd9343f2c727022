#pragma once

#include "core/check.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

void check_selection(const Check& check, const Selection& selection);

}  // namespace spotweld::dsa
