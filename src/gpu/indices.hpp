#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/check.hpp"

namespace spotweld {

enum class Negative : std::uint8_t {
  kBad,
  kPadding,   ///< Any negative index stands for none, and passes.
  kMinusOne,  ///< Only -1 does.
};

/// An index tensor where the host can read it, if it is one that gets checked. On a GPU that needs
/// a synchronization, so it is done only if SPOTWELD_CHECK_INDICES is 1. Kernels must therefore
/// cope with any value.
class HostIndices {
 public:
  HostIndices(const std::optional<TensorView>& indices, Stream stream);
  HostIndices(const HostIndices&) = delete;
  HostIndices& operator=(const HostIndices&) = delete;

  std::optional<TensorView> view;

 private:
  std::vector<std::byte> copy_;
};

/// Throws unless every element of an int32 or int64 tensor is from 0 to `limit - 1`, if it is one
/// that gets checked.
void check_indices(const Check& check, std::string_view name, const TensorView& indices,
                   std::int64_t limit, Stream stream, Negative negative = Negative::kBad);

/// Likewise throws unless a vector of int32 or int64 stays from 0 to `rows`, and never falls.
void check_offsets(const Check& check, std::string_view name, const TensorView& offsets,
                   std::int64_t rows, Stream stream);

}  // namespace spotweld
