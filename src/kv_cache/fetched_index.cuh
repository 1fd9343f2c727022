// Loads a slot without stalling the warp.
#pragma once

#include <cstdint>

#include "core/rows.hpp"

namespace spotweld::gpu {

/// An int32 or int64 whose load is in flight. Widening it at once would make the warp wait for it
/// before issuing the next loads.
class FetchedIndex {
 public:
  FetchedIndex() = default;
  __device__ explicit FetchedIndex(const Row& row)
      : wide_(row.dtype == DType::kInt64),
        low_(row.as<std::int32_t>()[0]),
        high_(row.as<std::int32_t>()[wide_]) {}

  __device__ std::int64_t value() const {
    return wide_ ? std::int64_t{high_} << 32 | static_cast<std::uint32_t>(low_) : low_;
  }

 private:
  bool wide_;
  std::int32_t low_, high_;
};

}  // namespace spotweld::gpu
