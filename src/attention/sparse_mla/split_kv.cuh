// What sparse_attention's two tensor-core kernels share.
//
// A block of eight warps has a span: some heads of a token, and one or more parts of its keys. It
// works in float16, which holds each code exactly. A head's arithmetic depends on nothing but the
// kernel and how the keys are split. Several parts leave their results in float16, and
// merge_splits.cu adds those in order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/sparse_mla/sparse_mla_params.hpp"
#include "gpu/fp8_halves.cuh"
#include "gpu/warp.cuh"
#include "spotweld/gemm.hpp"

namespace spotweld::dsa {

using gpu::Floats;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
/// A row is cut into chunks, and four neighbouring lanes share one.
inline constexpr int kChunkColumns = 64, kLaneColumns = kChunkColumns / 4;

__device__ __forceinline__ int first_column(int chunk) {
  return chunk * kChunkColumns + gpu::lane_id() % 4 * kLaneColumns;
}

/// A lane's columns of a chunk, as pairs of float16.
struct Halves {
  std::uint32_t pairs[kLaneColumns / 2];

  __device__ __forceinline__ static Halves of_codes(uint4 codes) {
    const uint2 a = gpu::e4m3_as_halves(codes.x), b = gpu::e4m3_as_halves(codes.y);
    const uint2 c = gpu::e4m3_as_halves(codes.z), d = gpu::e4m3_as_halves(codes.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  /// The four columns that are its share of an mma's depth.
  __device__ __forceinline__ uint2 four(int index) const {
    return {pairs[2 * index], pairs[2 * index + 1]};
  }
};

/// An accumulator of 16 heads by some chunks. Tile `i` of a chunk has each lane's pair `i`.
template <int kChunks>
using ChunkSums = Floats<kChunks * 2 * kLaneColumns>;

/// A lane's columns of some chunks of a head's query.
template <int kChunks>
struct Query {
  Halves chunks[kChunks];
  float factor;  ///< Takes a dot product with them to a score, as a power of two.
};

/// The same on its way from memory.
template <class T, int kChunks>
class FetchedQuery {
 public:
  /// What does not exist is zeros.
  __device__ __forceinline__ FetchedQuery(const AttentionParams& p, std::int64_t t,
                                          std::int64_t head, bool exists, int first_chunk)
      : scale_(p.scale * p.cache.load_scale() * kLog2E) {
    const auto* row = reinterpret_cast<const uint4*>(p.q[RowIndex{head, t, 0}].data);
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int column = first_column(first_chunk + i / 2);
      packs_[i] = {exists && column < p.cache.width ? row[column / 8 + i % 2] : uint4{}};
    }
  }

  /// A power of two brings it into float16's range. The whole warp calls this together.
  __device__ __forceinline__ Query<kChunks> to_halves() const {
    const auto mine =
        Floats<2 * kChunks>::from([&](int i) { return packs_[i].largest_magnitude(); });
    const float amax =
        gpu::lane_reduce(mine.largest(), 4, [](float a, float b) { return fmaxf(a, b); });
    const std::uint32_t exponent = max(bits_of(amax) >> 23, 32U);
    const auto shift = Floats<8>::all(from_bits((254 + 14 - exponent) << 23));
    Query<kChunks> query{.factor = from_bits((exponent - 14) << 23) * scale_};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 a = gpu::Pack<__half>::narrow(packs_[2 * i].widen() * shift).bits;
      const uint4 b = gpu::Pack<__half>::narrow(packs_[2 * i + 1].widen() * shift).bits;
      query.chunks[i] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
    return query;
  }

 private:
  gpu::Pack<T> packs_[2 * kChunks];
  float scale_;
};

struct SpanParams : AttentionParams {
  unsigned block_heads, groups;
  unsigned spans;  ///< So many blocks share a group's parts.
  /// The first spans have parts_each. The rest have one more, and end with the short tail.
  unsigned parts_each, shorter_spans;

  /// Starting a block costs as much as a part, so they take enough to make one wave of `room`.
  static SpanParams of(const AttentionParams& p, int block_heads, int room) {
    const std::int64_t groups = ceil_div(p.heads, block_heads);
    const std::int64_t fewest = ceil_div(p.split.parts, KeySplit::kMaxKeys / p.split.keys);
    const std::int64_t spans = std::clamp(room / (p.tokens.count * groups), fewest, p.split.parts);
    return {p,
            static_cast<unsigned>(block_heads),
            static_cast<unsigned>(groups),
            static_cast<unsigned>(spans),
            static_cast<unsigned>(p.split.parts / spans),
            static_cast<unsigned>(spans - p.split.parts % spans)};
  }

  SPOTWELD_INLINE unsigned blocks() const { return tokens.count * groups * spans; }
  std::size_t list_bytes() const {
    return ceil_div(split.parts, spans) * split.keys * sizeof(std::byte*);
  }
};

/// The softmax of a head over a part.
struct PartTotal {
  float peak = -0x1p126F;  // Finite, so that a tile of skipped keys gives no NaN.
  float mass = 0;
};

/// A block's work. It numbers its own keys and parts from 0.
class Span {
 public:
  /// `list` is shared memory of list_bytes().
  __device__ __forceinline__ Span(const SpanParams& p, std::byte* list)
      : p_(p),
        entries_(reinterpret_cast<const std::byte**>(list)),
        token_(blockIdx.x / p.groups / p.spans),
        first_head_(blockIdx.x % p.groups * p.block_heads) {
    const unsigned span = blockIdx.x / p.groups % p.spans;
    first_part_ = span * p.parts_each + max(span, p.shorter_spans) - p.shorter_spans;
    parts_ = p.parts_each + (span >= p.shorter_spans);
  }

  __device__ int parts() const { return parts_; }
  /// Less any that are skipped at the end.
  __device__ int keys() const { return keys_; }
  __device__ int begin(int part) const { return part * p_.split.keys; }
  __device__ int end(int part) const { return min(begin(part + 1), keys_); }

  template <class T, int kChunks>
  __device__ __forceinline__ FetchedQuery<T, kChunks> fetch_query(unsigned head, int chunk) const {
    return {p_, token_, first_head_ + head, exists(head), chunk};
  }

  /// The whole block looks up its keys.
  __device__ __forceinline__ void list_keys() {
    constexpr int kInFlight = 2;
    __shared__ int ends[kWarps];
    const Token token = p_.tokens[token_];
    const std::int64_t first = std::int64_t{first_part_} * p_.split.keys;
    const int count = min(p_.keys - first, std::int64_t{begin(parts_)});
    const Row positions = p_.indices[token_];
    bool is_lost = false;
    int end = 0;
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += kInFlight * kThreads) {
      std::int64_t named[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int number = base + i * kThreads;
        named[i] = number < count ? positions.index_at(first + number) : -1;
      }
      Key keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) keys[i] = p_.key_at(token, named[i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int number = base + i * kThreads;
        const std::byte* entry = keys[i].entry.data;
        if (number < count) entries_[number] = entry;
        is_lost |= isnan(keys[i].bias);
        if (entry != nullptr) end = number + 1;
      }
    }
    if (threadIdx.x == kThreads - 1) is_lost |= p_.is_lost(token);
    end = __reduce_max_sync(gpu::kFullMask, end);
    if (gpu::lane_id() == 0) ends[gpu::warp_id()] = end;
    is_lost_ = __syncthreads_or(is_lost);
    keys_ = __reduce_max_sync(gpu::kFullMask, ends[gpu::lane_id() % kWarps]);
    if (__builtin_expect(is_lost_, 0) && threadIdx.x == 0) p_.tokens.report(token_);
  }

  /// The whole block asks L2 for the keys from `first` on, as fetching one tile ahead does not
  /// cover a trip to memory. Many tokens are a prompt's, whose keys are there already.
  __device__ __forceinline__ void prefetch_from(int first) const {
    constexpr int kLineBytes = 128, kLines = 4;
    if (p_.tokens.count > kMaxSkinnyRows) return;
    const int offset = threadIdx.x % kLines * kLineBytes;
#pragma unroll 1
    for (int key = first + threadIdx.x / kLines; key < keys_; key += kThreads / kLines) {
      if (entries_[key] && offset < p_.cache.width) gpu::prefetch_l2(entries_[key] + offset);
    }
  }

  /// Null for a key that is skipped.
  __device__ const std::byte* entry(int key) const { return key < keys_ ? entries_[key] : nullptr; }

  /// A bit for each of the 32 keys from `first` on that is not. The whole warp calls this together.
  __device__ __forceinline__ unsigned listed(int first) const {
    return __ballot_sync(gpu::kFullMask, entry(first + gpu::lane_id()) != nullptr);
  }

  /// Starts the load of the lane's codes of a chunk. What does not exist is zeros.
  __device__ __forceinline__ uint4 fetch(const std::byte* entry, int chunk) const {
    const bool inside = entry != nullptr && first_column(chunk) < p_.cache.width;
    return inside ? gpu::load_streamed(entry + first_column(chunk)) : uint4{};
  }

  /// Records a head's total if `records`, and returns the factor for its sums.
  __device__ __forceinline__ float finish(int part, unsigned head, PartTotal total,
                                          bool records) const {
    if (is_lost_) total.mass = from_bits(kNanBits);
    if (records && is_split() && exists(head)) {
      static_cast<float2*>(p_.partial_masses)[partial(part, head)] = {total.peak, total.mass};
    }
    if (total.mass == 0) return 0;
    return (is_split() ? 1 : p_.cache.load_scale()) * gpu::reciprocal_approx(total.mass);
  }

  /// The lane's columns of a head, which is its `row` of the sums of the chunks from `chunk` on.
  template <class T, int N>
  __device__ __forceinline__ void store(int part, unsigned head, int chunk, const Floats<N>& sums,
                                        int row, float factor) const {
    if (!exists(head)) return;
    const int packs = p_.cache.width / 8, first = first_column(chunk) / 8;
    const auto store_as = [&]<class Half>(uint4* even, uint4* odd, int chunk_stride) {
#pragma unroll
      for (int i = 0; i < N / 16; ++i) {
        const auto values = Floats<8>::from(
            [&](int j) { return sums[16 * i + j / 2 * 4 + 2 * row + j % 2] * factor; });
        if (first + i / 2 * 8 < packs) {
          (i % 2 ? odd : even)[i / 2 * chunk_stride] = gpu::Pack<Half>::narrow(values).bits;
        }
      }
    };
    if (is_split()) {
      auto* result = static_cast<uint4*>(p_.partial_outputs) + partial(part, head) * packs;
      store_as.template operator()<__half>(result + place_of_partial(first, packs),
                                           result + place_of_partial(first + 1, packs), 4);
    } else {
      auto* result = p_.out[RowIndex{first_head_ + head, token_, 0}].as<uint4>() + first;
      store_as.template operator()<T>(result, result + 1, 8);
    }
  }

  /// A part's result has its even packs first, so that each store of a warp fills whole sectors.
  __device__ static int place_of_partial(unsigned pack, unsigned packs) {
    return pack % 2 * (packs / 2) + pack / 2;
  }

 private:
  __device__ bool is_split() const { return p_.split.parts > 1; }
  __device__ bool exists(unsigned head) const {
    return head < p_.block_heads && first_head_ + head < p_.heads;
  }
  __device__ std::int64_t partial(int part, unsigned head) const {
    return (token_ * p_.heads + first_head_ + head) * p_.split.parts + first_part_ + part;
  }

  const SpanParams& p_;
  const std::byte** entries_;
  unsigned token_, first_head_, first_part_;
  int parts_;
  int keys_ = 0;
  bool is_lost_ = false;
};

}  // namespace spotweld::dsa
