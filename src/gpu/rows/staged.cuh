// Moves a misaligned contiguous row through shared memory, so that global memory sees aligned
// 16-byte accesses while each thread still owns the packs that it would own in an aligned row.
//
// A CTA's share of a row has a body of whole aligned packs, and two ends of under 16 bytes each.
// All threads move the body, and the team's first threads each move one element of both ends. The
// shift between the two alignments happens in the reads from smem. Nothing touches a byte outside
// the row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/rows/packs.cuh"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// Orders the smem accesses of a team's threads in this CTA.
__device__ __forceinline__ void team_sync() {
  blockDim.x <= kWarpSize ? __syncwarp() : __syncthreads();
}

/// The bytes of a contiguous row that one CTA takes, if its threads have kPacks packs of T each.
struct RowShare {
  std::byte* start;
  unsigned bytes;
  unsigned body_begin;  ///< The first offset from `start` that is aligned. It may be past `bytes`.
  unsigned body_bytes;

  template <class T, int kPacks>
  __device__ __forceinline__ static RowShare of(const Row& row, unsigned element_bytes, int width) {
    const int capacity = kPacks * kPackSize<T> * blockDim.x;
    const unsigned skipped = blockIdx.y * capacity;
    std::byte* start = row.data + skipped * element_bytes;
    const int bytes = min(max(width - static_cast<int>(skipped), 0), capacity) * element_bytes;
    const int body_begin = -reinterpret_cast<std::uintptr_t>(start) % kPackBytes;
    return {start, static_cast<unsigned>(bytes), static_cast<unsigned>(body_begin),
            static_cast<unsigned>(max(bytes - body_begin, 0) & -kPackBytes)};
  }

  __device__ std::byte* body() const { return start + body_begin; }
};

/// The size of a StagedRow's buffer, which has room for an end on each side of the body.
constexpr unsigned staging_bytes(int packs, int threads) {
  return (packs * threads + 2) * kPackBytes;
}

/// One team's share of one row, and the buffer in smem that it passes through. The order of use is:
///
///   to read    fetch_body(), fetch_ends(), stage_ends(), cp_async_wait_all(), team_sync(), get()
///   to write   put() for each pack, team_sync(), write_body(), write_ends()
///
/// Only the threads for which moves_ends() holds make the calls for the ends. A kernel should make
/// those of all its rows in one branch, which most warps then skip.
template <class T, int kPacks>
class StagedRow {
 public:
  __device__ __forceinline__ StagedRow(const Row& row, int width, std::byte* buffer)
      : share_(RowShare::of<T, kPacks>(row, sizeof(T), width)), smem_(buffer + kPackBytes) {}

  __device__ static bool moves_ends() { return threadIdx.x < kPackSize<T>; }

  __device__ __forceinline__ void fetch_body() const {
    for_each_body_pack([&](unsigned at) { cp_async_16(smem_ + at, share_.body() + at); });
  }

  /// This is separate from stage_ends() so that the ends of several rows are in flight together.
  __device__ __forceinline__ void fetch_ends() {
    for_each_end([&](int end, unsigned at) { ends_[end] = element(share_.start + at); });
  }

  /// Also zeroes the columns of the last pack that are past the end of the row.
  __device__ __forceinline__ void stage_ends() const {
    std::byte* first_column = smem_ - share_.body_begin;
    for_each_end([&](int end, unsigned at) { element(first_column + at) = ends_[end]; });
    element(first_column + share_.bytes + threadIdx.x * sizeof(T)) = 0;
  }

  /// Returns one of the thread's packs. One that is wholly past the end of the row is undefined.
  __device__ __forceinline__ Pack<T> get(int index) const {
    return {read_shifted(offset_of(index), -share_.body_begin)};
  }

  __device__ __forceinline__ void put(int index, const Pack<T>& pack) const {
    *reinterpret_cast<uint4*>(smem_ + offset_of(index)) = pack.bits;
  }

  __device__ __forceinline__ void write_body() const {
    for_each_body_pack([&](unsigned at) {
      *reinterpret_cast<uint4*>(share_.body() + at) = read_shifted(at, share_.body_begin);
    });
  }

  __device__ __forceinline__ void write_ends() const {
    for_each_end([&](int, unsigned at) { element(share_.start + at) = element(smem_ + at); });
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
  static_assert(kPackSize<T> <= RowTeam::kMinThreads, "An end needs a thread for each element.");

  __device__ static Bits& element(std::byte* at) { return *reinterpret_cast<Bits*>(at); }
  __device__ static unsigned offset_of(int index) {
    return (index * blockDim.x + threadIdx.x) * kPackBytes;
  }

  /// Calls `run(offset)` for each of the thread's packs of the body, with its offset in the body.
  template <class Run>
  __device__ __forceinline__ void for_each_body_pack(Run run) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (offset_of(i) < share_.body_bytes) run(offset_of(i));
    }
  }

  /// Calls `run(end, offset)` for the thread's element of each end, with its offset in the share.
  template <class Run>
  __device__ __forceinline__ void for_each_end(Run run) const {
    const unsigned in_first = threadIdx.x * sizeof(T);
    const unsigned in_last = share_.body_begin + share_.body_bytes + in_first;
    if (in_first < min(share_.body_begin, share_.bytes)) run(0, in_first);
    if (in_last < share_.bytes) run(1, in_last);
  }

  /// Returns the 16 bytes that begin `shift` bytes after the pack at `offset`. Three 8-byte reads
  /// need fewer selects than two 16-byte ones, and have fewer bank conflicts than five words.
  __device__ __forceinline__ uint4 read_shifted(unsigned offset, int shift) const {
    const auto* pairs = reinterpret_cast<const uint2*>(smem_ + offset + (shift & -8));
    const uint2 a = pairs[0], b = pairs[1], c = pairs[2];
    std::uint32_t words[] = {a.x, a.y, b.x, b.y, c.x, c.y};
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) {
      return sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * shift);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  RowShare share_;
  std::byte* smem_;  ///< Where an input's body is, or an output's first column.
  Bits ends_[2];
};

}  // namespace spotweld::gpu
