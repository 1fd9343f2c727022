// The sampler's random numbers: Philox4x32-10, from Salmon et al., "Parallel random numbers: as
// easy as 1, 2, 3" (2011). The generator is counter-based, so any thread can compute any number
// with no state.
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

struct RandomStream {
  std::uint64_t seed;
  std::uint64_t offset;
  std::uint32_t subsequence;

  /// The first 64 bits of Philox's output for the key `seed` and the counter (offset, subsequence,
  /// index).
  SPOTWELD_INLINE std::uint64_t bits(std::uint32_t index) const {
    const auto low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
    const auto high = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
    std::uint32_t words[] = {low(offset), high(offset), subsequence, index};
    for (std::uint32_t round = 0; round < 10; ++round) {
      const std::uint64_t first = std::uint64_t{0xD2511F53} * words[0];
      const std::uint64_t second = std::uint64_t{0xCD9E8D57} * words[2];
      words[0] = high(second) ^ words[1] ^ (low(seed) + round * 0x9E3779B9);
      words[1] = low(second);
      words[2] = high(first) ^ words[3] ^ (high(seed) + round * 0xBB67AE85);
      words[3] = low(first);
    }
    return std::uint64_t{words[1]} << 32 | words[0];
  }
};

}  // namespace spotweld
