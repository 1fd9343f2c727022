// The work division for elementwise kernels, which need no reduction over a whole row. Each row is
// cut into equal segments, and one RowTeam takes each segment. Consecutive CTAs take consecutive
// segments, so the grid sweeps through memory in order.
#pragma once

#include <cstdint>

#include "core/fast_divmod.hpp"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// How the rows of one launch are cut up. The host builds it, and the kernel calls locate().
class Segments {
 public:
  static constexpr int kMaxThreads = RowTeam::kSharedCtaThreads;

  template <class Int>
  struct Place {
    Int row;
    Int segment;
  };

  Segments() = default;

  /// Makes each row a single segment, for a kernel that does reduce over the whole row.
  explicit Segments(const RowTeam& team) : team_(team) {}

  /// Cuts a row of `packs` into equal segments that each fit a team of up to kMaxThreads.
  Segments(std::int64_t packs, int packs_per_thread) {
    const std::int64_t segment_packs =
        ceil_div(packs, ceil_div(packs, packs_per_thread * kMaxThreads));
    team_ = RowTeam::covering(segment_packs, packs_per_thread, kMaxThreads, 1);
    segments_per_row_ = FastDivmod(ceil_div(packs, packs_per_thread * team_.threads));
  }

  const RowTeam& team() const { return team_; }

  __device__ unsigned ctas_per_row() const { return segments_per_row_.divisor() * gridDim.y; }

  LaunchShape shape(std::int64_t rows) const {
    LaunchShape shape = one_team_per_row(team_, rows);
    shape.grid.x *= segments_per_row_.divisor();
    return shape;
  }

  /// Returns the row and segment of this thread's team, or of the matching team in another `cta`.
  /// The row may be past the last one, so the caller must check it.
  template <class Int>
  __device__ __forceinline__ Place<Int> locate(std::uint32_t cta = blockIdx.x) const {
    const auto [row_group, segment] = segments_per_row_(cta);
    return {Int{row_group} * blockDim.y + threadIdx.y, segment};
  }

 private:
  RowTeam team_ = {};
  FastDivmod segments_per_row_;
};

}  // namespace spotweld::gpu
