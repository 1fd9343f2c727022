// What the two tensor-core kernels of sparse MLA share: the split-KV schedule, the lookup of keys,
// the loading of Q, and the epilogue.
//
// A CTA has eight warps. Its work tile is one token, a group of its heads, and one or more
// consecutive splits of its keys. For each split it runs an online softmax in base 2. With a single
// split it writes the final output. With several, it writes each split's output and LSE to scratch,
// and merge_splits.cu combines them in a fixed order. A head's arithmetic therefore depends only on
// the kernel and the KvSplits, and not on which CTA gets which split.
//
// Both GEMMs take float16 operands and accumulate in FP32, even if Q is bfloat16. Float16 holds
// every E4M3 code exactly, and Q is scaled into its range by a power of two. P and the partial
// outputs are rounded to float16. The cache's scale is applied to S and to the final output, never
// to the codes.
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
/// The head dim is cut into chunks of 64 columns. The four lanes of a quad share one row of a
/// chunk, with 16 consecutive columns each, so that a lane loads its codes as one 16-byte vector.
inline constexpr int kChunkColumns = 64, kLaneColumns = kChunkColumns / 4;

/// Returns the first of this lane's columns in a chunk.
__device__ __forceinline__ int first_column(int chunk) {
  return chunk * kChunkColumns + gpu::lane_id() % 4 * kLaneColumns;
}

/// A lane's 16 columns of one row of a chunk, as pairs of float16.
struct HalfFragment {
  std::uint32_t pairs[kLaneColumns / 2];

  __device__ __forceinline__ static HalfFragment of_codes(uint4 codes) {
    const uint2 a = gpu::e4m3_as_halves(codes.x), b = gpu::e4m3_as_halves(codes.y);
    const uint2 c = gpu::e4m3_as_halves(codes.z), d = gpu::e4m3_as_halves(codes.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  /// Returns the four columns that this lane supplies to MMA number `index` along the head dim. Any
  /// assignment of columns to MMAs gives the dot product, as long as Q and K use the same one.
  __device__ __forceinline__ uint2 k_block(int index) const {
    return {pairs[2 * index], pairs[2 * index + 1]};
  }
};

/// A lane's fragment of the accumulator of O, for 16 heads and kChunks chunks. The i-th 16 x 8 MMA
/// tile of a chunk holds pair i of each lane's columns.
template <int kChunks>
using OutAccumulator = Floats<kChunks * 2 * kLaneColumns>;

/// A lane's columns of one head's query, over kChunks chunks.
template <int kChunks>
struct QueryFragment {
  HalfFragment chunks[kChunks];
  float score_scale;  ///< Turns a dot product of these values and codes into S, in log2 units.
};

/// A query whose loads are in flight, still in its own dtype. The conversion is a separate step, so
/// that the caller can do other work while they arrive.
template <class T, int kChunks>
class FetchedQuery {
 public:
  /// Starts the loads. Columns past the head dim, and heads that do not exist, read as zeros.
  __device__ __forceinline__ FetchedQuery(const SparseMlaParams& p, std::int64_t t,
                                          std::int64_t head, bool exists, int first_chunk)
      : scale_(p.scale * p.cache.load_scale() * kLog2E) {
    const auto* row = reinterpret_cast<const uint4*>(p.q[RowIndex{head, t, 0}].data);
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int column = first_column(first_chunk + i / 2);
      packs_[i] = {exists && column < p.cache.width ? row[column / 8 + i % 2] : uint4{}};
    }
  }

  /// Converts to float16, after scaling by the power of two that puts the quad's amax between 2^14
  /// and 2^15. `score_scale` undoes that. All lanes of the warp must call this.
  __device__ __forceinline__ QueryFragment<kChunks> to_halves() const {
    const auto pack_amax = Floats<2 * kChunks>::from([&](int i) { return packs_[i].amax(); });
    const float amax = gpu::lane_max(pack_amax.largest(), 4);
    const std::uint32_t exponent = max(bits_of(amax) >> 23, 32U);
    const auto shift = Floats<8>::all(from_bits((254 + 14 - exponent) << 23));
    QueryFragment<kChunks> query{.score_scale = from_bits((exponent - 14) << 23) * scale_};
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

/// The kernel parameters, with the assignment of splits to CTAs.
struct SplitKvParams : SparseMlaParams {
  unsigned cta_heads, head_groups;
  unsigned ctas_per_group;  ///< The CTAs that share the splits of one token and head group.
  /// The first `short_ctas` of them take `splits_per_cta` splits, and the rest take one more. The
  /// extra work goes to the last CTAs because the final split is usually just a short tail.
  unsigned splits_per_cta, short_ctas;

  /// CTA start-up costs about as much as one split, so this gives each CTA enough splits for the
  /// grid to fit in one wave of `wave_ctas`, up to the limit of KvSplits::kMaxKeys keys.
  static SplitKvParams of(const SparseMlaParams& p, int cta_heads, int wave_ctas) {
    const std::int64_t head_groups = ceil_div(p.heads, cta_heads);
    const std::int64_t min_ctas = ceil_div(p.splits.count, KvSplits::kMaxKeys / p.splits.keys_each);
    const std::int64_t ctas_per_group =
        std::clamp(wave_ctas / (p.page_table.num_tokens * head_groups), min_ctas, p.splits.count);
    return {p,
            static_cast<unsigned>(cta_heads),
            static_cast<unsigned>(head_groups),
            static_cast<unsigned>(ctas_per_group),
            static_cast<unsigned>(p.splits.count / ctas_per_group),
            static_cast<unsigned>(ctas_per_group - p.splits.count % ctas_per_group)};
  }

  SPOTWELD_INLINE unsigned num_ctas() const {
    return page_table.num_tokens * head_groups * ctas_per_group;
  }
  /// The shared memory that a CTA needs for the addresses of its keys.
  std::size_t key_list_bytes() const {
    return ceil_div(splits.count, ctas_per_group) * splits.keys_each * sizeof(std::byte*);
  }
};

/// The state of one head's online softmax within a split. Its LSE is row_max + log2(row_sum).
struct SoftmaxStats {
  float row_max = -0x1p126F;  ///< Finite, so that a fully masked tile gives no NaN.
  float row_sum = 0;
};

/// The work of one CTA. Its methods number heads, splits and keys from the CTA's own first one.
class WorkTile {
 public:
  /// `key_list` is shared memory of key_list_bytes().
  __device__ __forceinline__ WorkTile(const SplitKvParams& p, std::byte* key_list)
      : p_(p),
        entries_(reinterpret_cast<const std::byte**>(key_list)),
        token_(blockIdx.x / p.head_groups / p.ctas_per_group),
        first_head_(blockIdx.x % p.head_groups * p.cta_heads) {
    const unsigned cta = blockIdx.x / p.head_groups % p.ctas_per_group;
    first_split_ = cta * p.splits_per_cta + max(cta, p.short_ctas) - p.short_ctas;
    num_splits_ = p.splits_per_cta + (cta >= p.short_ctas);
  }

  __device__ int num_splits() const { return num_splits_; }
  /// The number of keys, leaving out masked ones at the end. look_up_keys() sets it.
  __device__ int keys() const { return keys_; }
  /// The range of keys in a split.
  __device__ int begin(int split) const { return split * p_.splits.keys_each; }
  __device__ int end(int split) const { return min(begin(split + 1), keys_); }

  template <class T, int kChunks>
  __device__ __forceinline__ FetchedQuery<T, kChunks> fetch_query(unsigned head, int chunk) const {
    return {p_, token_, first_head_ + head, exists(head), chunk};
  }

  /// Translates the CTA's top-k indices through the page table, and leaves the address of each
  /// key's entry in shared memory. All threads of the CTA must call this.
  __device__ __forceinline__ void look_up_keys() {
    constexpr int kInFlight = 2;
    __shared__ int ends[kWarps];
    const Token token = p_.page_table.token(token_);
    const std::int64_t first = std::int64_t{first_split_} * p_.splits.keys_each;
    const int count = min(p_.top_k - first, std::int64_t{begin(num_splits_)});
    const Row positions = p_.indices[token_];
    bool out_of_range = false;
    int end = 0;
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += kInFlight * kThreads) {
      std::int64_t selected[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int key = base + i * kThreads;
        selected[i] = key < count ? positions.index_at(first + key) : -1;
      }
      Key keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) keys[i] = p_.key_at(token, selected[i]);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int key = base + i * kThreads;
        const std::byte* entry = keys[i].entry.data;
        if (key < count) entries_[key] = entry;
        out_of_range |= isnan(keys[i].bias);
        if (entry != nullptr) end = key + 1;
      }
    }
    if (threadIdx.x == kThreads - 1) out_of_range |= p_.out_of_range(token);
    end = __reduce_max_sync(gpu::kFullMask, end);
    if (gpu::lane_id() == 0) ends[gpu::warp_id()] = end;
    out_of_range_ = __syncthreads_or(out_of_range);
    keys_ = __reduce_max_sync(gpu::kFullMask, ends[gpu::lane_id() % kWarps]);
    if (__builtin_expect(out_of_range_, 0) && threadIdx.x == 0) p_.page_table.report_fault(token_);
  }

  /// Prefetches the keys from `first` on into L2, because loading one tile ahead does not hide the
  /// latency of DRAM. A prefill skips this, as its keys are in L2 already. All threads take part.
  __device__ __forceinline__ void prefetch_from(int first) const {
    constexpr int kCacheLineBytes = 128, kLinesPerKey = 4;
    if (p_.page_table.num_tokens > kMaxSkinnyRows) return;
    const int offset = threadIdx.x % kLinesPerKey * kCacheLineBytes;
#pragma unroll 1
    for (int key = first + threadIdx.x / kLinesPerKey; key < keys_;
         key += kThreads / kLinesPerKey) {
      if (entries_[key] && offset < p_.cache.width) gpu::prefetch_l2(entries_[key] + offset);
    }
  }

  /// Returns the address of a key's entry, or null if the key is masked.
  __device__ const std::byte* entry(int key) const { return key < keys_ ? entries_[key] : nullptr; }

  /// Returns a bit for each of the 32 keys from `first` on, which is set unless the key is masked.
  /// All lanes of the warp must call this.
  __device__ __forceinline__ unsigned key_mask(int first) const {
    return __ballot_sync(gpu::kFullMask, entry(first + gpu::lane_id()) != nullptr);
  }

  /// Starts the load of the lane's codes in a chunk. A masked key, and columns past the head dim,
  /// read as zeros.
  __device__ __forceinline__ uint4 fetch(const std::byte* entry, int chunk) const {
    const bool inside = entry != nullptr && first_column(chunk) < p_.cache.width;
    return inside ? gpu::load_streamed(entry + first_column(chunk)) : uint4{};
  }

  /// Returns the factor that normalizes a head's accumulator at the end of a split. The factor is 0
  /// if every key was masked, and NaN if the token is out of range. If there are several splits,
  /// the thread that passes `writes_stats` also saves the head's row max and row sum for the merge.
  __device__ __forceinline__ float finish_split(int split, unsigned head, SoftmaxStats stats,
                                                bool writes_stats) const {
    if (out_of_range_) stats.row_sum = from_bits(kNanBits);
    if (writes_stats && is_split() && exists(head)) {
      static_cast<float2*>(p_.partial_stats)[partial_row(split, head)] = {stats.row_max,
                                                                          stats.row_sum};
    }
    if (stats.row_sum == 0) return 0;
    return (is_split() ? 1 : p_.cache.load_scale()) * gpu::reciprocal_approx(stats.row_sum);
  }

  /// Scales and stores the lane's columns of one head, to the output or to the split's partial
  /// output. `acc` covers the chunks from `chunk` on, and `row` says which of the lane's two rows
  /// the head is.
  template <class T, int N>
  __device__ __forceinline__ void store(int split, unsigned head, int chunk, const Floats<N>& acc,
                                        int row, float factor) const {
    if (!exists(head)) return;
    const int packs = p_.cache.width / 8, first = first_column(chunk) / 8;
    const auto store_as = [&]<class Half>(uint4* even, uint4* odd, int chunk_stride) {
#pragma unroll
      for (int i = 0; i < N / 16; ++i) {
        const auto values = Floats<8>::from(
            [&](int j) { return acc[16 * i + j / 2 * 4 + 2 * row + j % 2] * factor; });
        if (first + i / 2 * 8 < packs) {
          (i % 2 ? odd : even)[i / 2 * chunk_stride] = gpu::Pack<Half>::narrow(values).bits;
        }
      }
    };
    if (is_split()) {
      auto* result = static_cast<uint4*>(p_.partial_out) + partial_row(split, head) * packs;
      store_as.template operator()<__half>(result + partial_pack_index(first, packs),
                                           result + partial_pack_index(first + 1, packs), 4);
    } else {
      auto* result = p_.out[RowIndex{first_head_ + head, token_, 0}].as<uint4>() + first;
      store_as.template operator()<T>(result, result + 1, 8);
    }
  }

  /// Returns where a Pack is stored in a row of `partial_out`. The even Packs come first. A lane
  /// owns two adjacent Packs, so this order lets each store of a warp fill whole 32-byte sectors.
  __device__ static int partial_pack_index(unsigned pack, unsigned packs) {
    return pack % 2 * (packs / 2) + pack / 2;
  }

 private:
  __device__ bool is_split() const { return p_.splits.count > 1; }
  __device__ bool exists(unsigned head) const {
    return head < p_.cta_heads && first_head_ + head < p_.heads;
  }
  __device__ std::int64_t partial_row(int split, unsigned head) const {
    return (token_ * p_.heads + first_head_ + head) * p_.splits.count + first_split_ + split;
  }

  const SplitKvParams& p_;
  const std::byte** entries_;
  unsigned token_, first_head_, first_split_;
  int num_splits_;
  int keys_ = 0;
  bool out_of_range_ = false;
};

}  // namespace spotweld::dsa
