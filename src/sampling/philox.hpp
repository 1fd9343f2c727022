// The sampler's random numbers: Philox4x32-10, from Salmon et al., "Parallel random numbers: as
// easy as 1, 2, 3" (2011). The generator is counter-based, so any thread can compute any number
// with no state.
#pragma once

#include <cstdint>

#include "core/formats.hpp"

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

/// The seed of a draw that follows PyTorch's CUDA generator, which is also Philox4x32-10. It is the
/// bits of the two floats that `torch.rand(2)` returns when the generator has this seed and offset.
inline std::int64_t seed_from_generator(std::uint64_t seed, std::uint64_t offset) {
  const auto uniform_bits = [&](std::uint32_t element) -> std::uint64_t {
    // The offset counts 32-bit words, of which a counter gives four.
    const auto word = static_cast<std::uint32_t>(RandomStream{seed, offset / 4, element}.bits(0));
    const float uniform = static_cast<float>(word) * 0x1p-32F + 0x1p-33F;
    return uniform == 1 ? 0 : bits_of(uniform);
  };
  return static_cast<std::int64_t>(uniform_bits(1) << 32 | uniform_bits(0));
}

}  // namespace spotweld
