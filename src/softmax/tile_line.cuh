// Moves one misaligned row of a column tile between global memory and a 128-byte line of smem.
//
// Eight adjacent lanes share the line, and each owns one pack of it. They move the aligned 16-byte
// chunks of the row with one access each, and the two ends 16 bits at a time. Nothing touches a
// byte outside the tile.
#pragma once

#include <cstdint>

#include "gpu/cp_async.cuh"
#include "gpu/rows/staged.cuh"

namespace spotweld::gpu {

/// Serves all rows that have the alignment of the first, so that its offsets are computed once.
class TileLine {
 public:
  static constexpr int kLanes = 8, kBytes = kLanes * kPackBytes;

  /// A lane's 16 bits of each end.
  struct Ends {
    std::uint32_t head, tail;
  };

  /// The tile covers `bytes` of each row, from offset `first` on.
  __device__ __forceinline__ TileLine(const Row& row, int first, int bytes)
      : first_(first),
        head_(
            min(static_cast<int>(-reinterpret_cast<std::uintptr_t>(row.data + first) % kPackBytes),
                bytes)),
        body_((bytes - head_) & -kPackBytes),
        tail_(bytes - head_ - body_) {}

  /// The order of use is fetch_body(), fetch_ends(), stage_ends(), cp_async_wait_all(),
  /// __syncwarp() and read(). The line is rotated meanwhile: it holds the body first and the head
  /// last.
  __device__ __forceinline__ void fetch_body(std::byte* line, const Row& row) const {
    cp_async_16_if(pack() < body_, line + pack(), row.data + (first_ + head_ + pack()));
  }

  /// A lane that has no part in an end reads the tile's first bits, which saves a branch.
  __device__ __forceinline__ Ends fetch_ends(const Row& row) const {
    const auto load = [&](int at, bool wanted) {
      return bits_at(row.data + (first_ + (wanted ? at : 0)));
    };
    return {load(unit(), unit() < head_), load(head_ + body_ + unit(), unit() < tail_)};
  }

  __device__ __forceinline__ void stage_ends(std::byte* line, const Ends& ends) const {
    if (unit() < head_) bits_at(line + kBytes - head_ + unit()) = ends.head;
    if (unit() < tail_) bits_at(line + body_ + unit()) = ends.tail;
  }

  /// Returns the lane's pack. Columns past the end of the row are undefined.
  __device__ __forceinline__ uint4 read(const std::byte* line) const {
    return read_around(line, pack() - head_);
  }

  /// Writes a line, which is not rotated, to `row`.
  __device__ __forceinline__ void write(const std::byte* line, const Row& row) const {
    std::byte* start = row.data + first_;
    const uint4 chunk = read_around(line, head_ + pack());
    if (pack() < body_) *reinterpret_cast<uint4*>(start + head_ + pack()) = chunk;
    const int in_tail = head_ + body_ + unit();
    if (unit() < head_) bits_at(start + unit()) = bits_at(line + unit());
    if (unit() < tail_) bits_at(start + in_tail) = bits_at(line + in_tail);
  }

 private:
  __device__ static int pack() { return threadIdx.x * kPackBytes; }
  __device__ static int unit() { return threadIdx.x * sizeof(std::uint16_t); }
  __device__ static std::uint16_t& bits_at(std::byte* at) {
    return *reinterpret_cast<std::uint16_t*>(at);
  }
  __device__ static std::uint16_t bits_at(const std::byte* at) {
    return *reinterpret_cast<const std::uint16_t*>(at);
  }

  /// Returns the 16 bytes from `offset` on, wrapping around the end of the line.
  __device__ __forceinline__ static uint4 read_around(const std::byte* line, int offset) {
    const auto pair = [&](int i) {
      return *reinterpret_cast<const uint2*>(line + ((offset + 8 * i) & (kBytes - 8)));
    };
    return shifted_pack<2>(pair(0), pair(1), pair(2), offset);
  }

  int first_;
  int head_, body_, tail_;  ///< The sizes of the row's three parts, in bytes.
};

}  // namespace spotweld::gpu
