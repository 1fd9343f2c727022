// A write and a gather of a latent cache, on HostTensors or DeviceTensors.
#pragma once

#include <vector>

#include "support/support.hpp"

namespace spotweld::testing {

/// The entry sizes for latents of a width.
inline std::vector<std::int64_t> entry_sizes(std::int64_t width) {
  if (width % 128 != 0) return {width, width + 64};
  return {width, width + 64, width + width / 32 + 128};
}

/// Five tokens for a cache of two pages of three, among them its first and last slots and padding.
template <class Tensor>
struct LatentProblem {
  static constexpr std::int64_t kTokens = 5;

  /// `place(host)` makes a Tensor. `last_slot` is the last token's.
  template <class Place>
  LatentProblem(DType dtype, std::int64_t width, std::int64_t entry, Place place, unsigned seed = 0,
                std::int64_t last_slot = -7)
      : inputs{place(HostTensor::random(dtype, {kTokens, width}, seed + 1)),
               place(HostTensor::random(dtype, {kTokens, 64}, seed + 2)),
               place(HostTensor::random(dtype, {width}, seed + 3)),
               place(HostTensor::of<std::int64_t>(DType::kInt64, {kTokens},
                                                  {5, -1, 0, 1 + seed % 4, last_slot})),
               place(HostTensor::of<float>(DType::kFloat32, {1},
                                           {0.03F + 0.01F * static_cast<float>(seed)}))},
        cache(place(HostTensor(DType::kUInt8, {2, 3, entry}))),
        out(place(HostTensor(dtype, {kTokens, entry > width ? width + 64 : width}))),
        width(width),
        entry(entry) {}

  dsa::LatentCache cache_view() const {
    if (entry > width + 64) return {cache.view()};
    return {cache.view(), inputs[4].view()};
  }

  void write(bool normalizes = true) const {
    const auto rope = entry > width ? std::optional(inputs[1].view()) : std::nullopt;
    const auto weight = normalizes ? std::optional(inputs[2].view()) : std::nullopt;
    dsa::latent_write({inputs[0].view(), rope}, weight, cache_view(), inputs[3].view(), 1e-5F);
  }

  void gather() const { dsa::latent_gather(cache_view(), inputs[3].view(), width, out.view()); }

  std::vector<Bytes> run(bool normalizes = true) const {
    write(normalizes);
    gather();
    return {cache.bytes(), out.bytes()};
  }

  std::vector<Tensor> inputs;  ///< kv, rope, weight, slots and scale.
  Tensor cache, out;
  std::int64_t width, entry;
};

inline HostTensor on_host(HostTensor tensor) { return tensor; }

}  // namespace spotweld::testing
