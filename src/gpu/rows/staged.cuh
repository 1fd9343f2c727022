// Moves a misaligned contiguous row through shared memory, so that global memory sees aligned
// 16-byte accesses while each thread still owns the packs that it would own in an aligned row.
//
// A chunk is 16 aligned bytes of global memory. All threads move the chunks that lie wholly within
// a CTA's share of the row, and a few threads move the two ends. The shift between the
// two alignments happens in the reads from smem. Nothing touches a byte outside the row.
#pragma once

#include <cstdint>

#include "gpu/cp_async.cuh"
#include "gpu/rows/packs.cuh"
#include "gpu/rows/team.cuh"

namespace spotweld::gpu {

/// True if an operand's rows can be staged, or it is absent.
inline bool is_stageable(const Rows& rows) { return rows.compact() && rows.first.step == 1; }

/// Orders the smem accesses of a team's threads in this CTA.
__device__ __forceinline__ void team_sync() {
  blockDim.x <= kWarpSize ? __syncwarp() : __syncthreads();
}

/// The columns of a row that one CTA of a team takes.
struct CtaColumns {
  int first, count;

  /// Each CTA of the cluster has room for `packs` packs of T in each thread.
  template <class T>
  __device__ __forceinline__ static CtaColumns of(int width, int packs) {
    const int capacity = packs * kPackSize<T> * blockDim.x;
    const int first = blockIdx.y * capacity;
    return {first, min(max(width - first, 0), capacity)};
  }
};

/// The chunks that a row's last pack can span, if it has eight FP32 columns.
inline constexpr int kTailChunks = 3;

/// The size of the buffer through which up to `bytes` of a row pass.
constexpr int staging_bytes(int bytes) { return bytes + kTailChunks * kPackBytes; }

/// The offset of a thread's `index`-th pack from the start of its CTA's share.
__device__ __forceinline__ int staged_offset(int index) {
  return (index * blockDim.x + threadIdx.x) * kPackBytes;
}

/// Returns the 16 bytes that begin `offset` % 8 bytes into the concatenation of `a`, `b` and `c`.
/// The offset is a multiple of kStepBytes.
template <int kStepBytes>
__device__ __forceinline__ uint4 shifted_pack(uint2 a, uint2 b, uint2 c, int offset) {
  std::uint32_t words[] = {a.x, a.y, b.x, b.y, c.x, c.y};
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) {
    return kStepBytes == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * offset);
  };
  return {word(0), word(1), word(2), word(3)};
}

/// Returns the 16 bytes of smem that begin `offset` bytes after `aligned`. Three 8-byte reads need
/// fewer selects than two 16-byte ones, and have fewer bank conflicts than five words.
template <int kStepBytes>
__device__ __forceinline__ uint4 read_shifted(const std::byte* aligned, int offset) {
  const auto* pairs = reinterpret_cast<const uint2*>(aligned + (offset & -8));
  return shifted_pack<kStepBytes>(pairs[0], pairs[1], pairs[2], offset);
}

/// The threads that move one row. There are at least kEndCopiers.
struct Copiers {
  static constexpr int kEndCopiers = kPackBytes / sizeof(std::uint16_t);
  static_assert(kEndCopiers <= RowTeam::kMinThreads);

  int rank, count;

  __device__ static Copiers whole_team() { return Copiers(threadIdx.x, blockDim.x); }
  __device__ bool moves_ends() const { return rank < kEndCopiers; }

  /// Calls `run(offset)` for the thread's chunks among the first `bytes`. kMaxChunks is a bound on
  /// their number, or 0 if none is known.
  template <int kMaxChunks, class Run>
  __device__ __forceinline__ void for_each_chunk(int bytes, Run run) const {
    constexpr int kUnroll = kMaxChunks == 0 ? 4 : kMaxChunks;
    const int step = count * kPackBytes;
    int first = rank * kPackBytes;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (const int at = first + i * step; at < bytes) run(at);
      }
      first += kUnroll * step;
    } while (kMaxChunks == 0 && first < bytes);
  }
};

/// A CTA's share of an input row. The order of use is fetch(), stage_ends(), cp_async_wait_all(),
/// team_sync() and read_staged().
class StagedInput {
 public:
  /// A thread's 16 bits of the first and the last chunk, which cp.async cannot copy in part.
  struct Ends {
    std::uint32_t head = 0, tail = 0;
  };

  __device__ __forceinline__ StagedInput(const std::byte* start, int bytes)
      : begin_(reinterpret_cast<std::uintptr_t>(start) % kPackBytes),
        end_(begin_ + bytes),
        chunks_(start - begin_) {}

  /// The offset of the first column within the buffer.
  __device__ int skew() const { return begin_; }

  /// Moves on to another row, which must be a whole number of chunks away.
  __device__ void advance(std::int64_t bytes) { chunks_ += bytes; }

  /// Starts the copy of the chunks between the ends, and the loads of the `ends`. A row that many
  /// teams read should be `cached` in L1, or they would queue for its lines in L2.
  template <int kMaxChunks = 0>
  __device__ __forceinline__ void fetch(std::byte* buffer, const Copiers& copiers, Ends& ends,
                                        bool cached = false) const {
    const auto copy_body = [&](auto copy) {
      copiers.for_each_chunk<kMaxChunks>(last_chunk() - kPackBytes, [&](int at) {
        copy(buffer + kPackBytes + at, chunks_ + kPackBytes + static_cast<unsigned>(at));
      });
    };
    cached ? copy_body(cp_async_16_cached) : copy_body(cp_async_16);
    if (!copiers.moves_ends()) return;
    const int in_head = copiers.rank * sizeof(std::uint16_t), in_tail = last_chunk() + in_head;
    load_16_bits_if(begin_ <= in_head && in_head < end_, ends.head, chunks_ + in_head);
    load_16_bits_if(in_tail < end_, ends.tail, chunks_ + in_tail);
  }

  /// Stores the ends, and zeros after them for the rest of the row's last pack.
  __device__ __forceinline__ void stage_ends(std::byte* buffer, const Copiers& copiers,
                                             const Ends& ends) const {
    static_assert(Copiers::kEndCopiers * sizeof(std::uint32_t) == (kTailChunks - 1) * kPackBytes);
    if (!copiers.moves_ends()) return;
    std::byte* last = buffer + last_chunk();
    reinterpret_cast<std::uint16_t*>(buffer)[copiers.rank] = ends.head;
    reinterpret_cast<std::uint16_t*>(last)[copiers.rank] = ends.tail;
    reinterpret_cast<std::uint32_t*>(last + kPackBytes)[copiers.rank] = 0;
  }

  /// Prefetches into L2 the share that lies `distance_bytes` after this one. One thread calls this.
  __device__ __forceinline__ void prefetch(std::int64_t distance_bytes) const {
    const std::byte* start = chunks_ + begin_ + distance_bytes;
    const int head = -reinterpret_cast<std::uintptr_t>(start) % kPackBytes;
    const int bytes = (end_ - begin_ - head) & -kPackBytes;
    if (bytes > 0) prefetch_l2(start + head, bytes);
  }

 private:
  /// The offset of the first chunk after the head that the share does not fill.
  __device__ int last_chunk() const { return max(end_ & -kPackBytes, kPackBytes); }

  int begin_, end_;          ///< The share's offsets from `chunks_`.
  const std::byte* chunks_;  ///< The chunk in which the share begins.
};

/// Returns the columns of a thread's `index`-th pack of T, from a staged row of Element, which is T
/// or float. The row's first column is at `offset` in `smem`. Columns past its end are zero, but a
/// pack that is wholly past it is undefined.
template <class T, class Element = T>
__device__ __forceinline__ Values<T> read_staged(const std::byte* smem, int offset, int index) {
  if constexpr (sizeof(Element) == sizeof(T)) {
    return Pack<T>{read_shifted<sizeof(T)>(smem + staged_offset(index), offset)}.widen();
  } else {
    const auto* own =
        reinterpret_cast<const float4*>(smem + 2 * staged_offset(index) + (offset & -kPackBytes));
    const float4 a = own[0], b = own[1], c = own[2];
    float words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z};
#pragma unroll
    for (int i = 0; i < 9; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
    return Values<T>::from([&](int i) { return offset & 4 ? words[i + 1] : words[i]; });
  }
}

/// A CTA's share of an output row, which is aligned to kStepBytes and has at most kMaxChunks chunks
/// for each thread.
template <int kStepBytes, int kMaxChunks>
class StagedOutput {
 public:
  __device__ __forceinline__ StagedOutput(std::byte* start, int bytes)
      : start_(start),
        head_(min(static_cast<int>(-reinterpret_cast<std::uintptr_t>(start) % kPackBytes), bytes)),
        body_((bytes - head_) & -kPackBytes),
        ends_(bytes - body_) {}

  /// Moves on to another row, which must be a whole number of chunks away.
  __device__ void advance(std::int64_t bytes) { start_ += bytes; }

  /// The team copies the share from the start of `buffer`.
  __device__ __forceinline__ void write(const std::byte* buffer) const {
    Copiers::whole_team().for_each_chunk<kMaxChunks>(body_, [&](int at) {
      *reinterpret_cast<uint4*>(start_ + static_cast<unsigned>(head_ + at)) =
          read_shifted<kStepBytes>(buffer + at, head_);
    });
    // The last threads take the ends, because the first ones have those of the inputs.
#pragma unroll 1
    for (int i = blockDim.x - 1 - threadIdx.x; i < ends_; i += blockDim.x) {
      const int at = i < head_ ? i : i + body_;
      start_[at] = buffer[at];
    }
  }

 private:
  std::byte* start_;
  int head_, body_, ends_;  ///< The sizes of the first end, the whole chunks, and both ends.
};

}  // namespace spotweld::gpu
