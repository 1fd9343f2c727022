// For kernels in which no step spans a row: rows are cut into segments, and a team takes each.
// Neighbouring blocks have neighbouring segments, so the grid sweeps through memory in order.
#pragma once

#include <cstdint>

#include "core/fast_divmod.hpp"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

class Segments {
 public:
  static constexpr int kMaxThreads = RowTeam::kSharedBlockThreads;

  template <class Int>
  struct Place {
    Int row;
    Int segment;
  };

  Segments() = default;

  /// One segment in each row, for a kernel that does have a step that spans it.
  explicit Segments(const RowTeam& team) : team_(team) {}

  /// Equal segments of a row of `packs`, with `each` of them to a thread.
  Segments(std::int64_t packs, int each) {
    const std::int64_t share = ceil_div(packs, ceil_div(packs, each * kMaxThreads));
    team_ = RowTeam::covering(share, each, kMaxThreads, 1);
    in_row_ = FastDivmod(ceil_div(packs, each * team_.threads));
  }

  const RowTeam& team() const { return team_; }

  __device__ unsigned blocks_in_row() const { return in_row_.divisor() * gridDim.y; }

  LaunchShape shape(std::int64_t rows) const {
    LaunchShape shape = one_team_per_row(team_, rows);
    shape.grid.x *= in_row_.divisor();
    return shape;
  }

  /// What this thread's team has, or would have in another block. The row may be past the last.
  template <class Int>
  __device__ __forceinline__ Place<Int> locate(std::uint32_t block = blockIdx.x) const {
    const auto [group, segment] = in_row_(block);
    return {Int{group} * blockDim.y + threadIdx.y, segment};
  }

 private:
  RowTeam team_ = {};
  FastDivmod in_row_;
};

}  // namespace spotweld::gpu
