// An adjusted row that is spread over a cluster: the Tokens of AdjustedTask on the GPU.
#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "sampling/adjusted_row.hpp"
#include "sampling/logits_slice.cuh"
#include "sampling/token_sets.cuh"

namespace spotweld::gpu {

/// The Chunk of AdjustedRow::read(): the columns of one pack of floats.
struct PackChunk {
  static constexpr int kSize = kPackSize<float>;
  using Values = Floats<kSize>;

  unsigned first;
  int count;

  /// The elements' bits. Those of a 16-bit row fill the first two words.
  __device__ __forceinline__ Values fetch(const Row& row) const {
    if (row.dtype == DType::kFloat16 || row.dtype == DType::kBFloat16) {
      const uint2 bits = fetch_as<std::uint16_t, uint2>(row);
      return Pack<float>{{bits.x, bits.y, 0, 0}}.widen();
    }
    return Pack<float>{fetch_as<std::uint32_t, uint4>(row)}.widen();
  }

  __device__ __forceinline__ static Values widen(const Values& fetched, DType dtype) {
    const uint4 bits{bits_of(fetched[0]), bits_of(fetched[1]), 0, 0};
    if (dtype == DType::kFloat16) return Pack<__half>{bits}.widen().part<kSize>(0);
    if (dtype == DType::kBFloat16) return Pack<__nv_bfloat16>{bits}.widen().part<kSize>(0);
    return fetched;
  }

  template <class Make>
  __device__ __forceinline__ static Values map(const Values& x, Make make) {
    return Values::from([&](int i) { return make(i, x[i]); });
  }

 private:
  template <class Element, class Vector>
  __device__ __forceinline__ Vector fetch_as(const Row& row) const {
    const Element* start = row.as<Element>() + first * row.step;
    if (count == kSize && row.aligned_to(sizeof(Vector))) {
      return *reinterpret_cast<const Vector*>(start);
    }
    Element elements[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] = i < count ? start[i * row.step] : 0;
    Vector bits;
    memcpy(&bits, elements, sizeof bits);
    return bits;
  }
};

/// The Packs of a slice (logits_slice.cuh) whose values are computed from the CTA's AdjustedRow.
class AdjustedPacks {
 public:
  using Element = float;
  static constexpr bool kInMemory = false;

  __device__ __forceinline__ explicit AdjustedPacks(int width) : width_(width) {}

  /// The row lives in smem, because its operands' addresses would take most of the registers.
  __device__ __forceinline__ static AdjustedRow& row() {
    __shared__ alignas(AdjustedRow) char bytes[sizeof(AdjustedRow)];
    return *reinterpret_cast<AdjustedRow*>(bytes);
  }

  __device__ __forceinline__ int count() const { return ceil_div<unsigned>(width_, kSize); }
  __device__ __forceinline__ std::uint32_t column_at(int offset) const { return offset; }

  __device__ __forceinline__ PackChunk chunk_of(unsigned pack) const {
    return {pack * kSize, min(width_ - static_cast<int>(pack * kSize), kSize)};
  }

  __device__ __forceinline__ Pack<float> load(int pack) const { return read(chunk_of(pack)); }

  __device__ __forceinline__ float value_at(int offset) const {
    if (offset >= width_) return -kInfinity;
    const PackChunk::Values x = load(offset / kSize).widen();
    return offset & 2 ? (offset & 1 ? x[3] : x[2]) : (offset & 1 ? x[1] : x[0]);
  }

 private:
  static constexpr int kSize = PackChunk::kSize;

  __device__ __noinline__ static Pack<float> read(PackChunk chunk) {
    return Pack<float>::narrow(row().read(chunk));
  }

  int width_;
};

/// Every thread of the cluster constructs this before cluster_arrive_after_init(), and makes each
/// call. adjusted_task.hpp describes the methods.
template <class Slice>
class AdjustedTokens : public ClusterTokens<Slice> {
  using Base = ClusterTokens<Slice>;
  using Base::slice_, Base::cluster_max;

 public:
  using Base::Base;
  using Chunk = PackChunk;

  __device__ __forceinline__ static bool leads() { return blockIdx.y == 0 && threadIdx.x == 0; }

  template <class Edit>
  __device__ __forceinline__ float load(Edit edit) {
    __syncthreads();  // No thread is still reading the previous row.
    if (threadIdx.x == 0) edit(AdjustedPacks::row());
    __syncthreads();
    slice_.start_loading();
    return this->finish_loading();
  }

  __device__ __forceinline__ float value_at(int column) const {
    return slice_.packs().value_at(column);
  }

  __device__ __forceinline__ float top_k_threshold(std::uint32_t k, float lowest, float row_max) {
    return Base::top_k_threshold(k, lowest, this->smallest_warp_max(lowest), row_max);
  }

  __device__ __forceinline__ float largest_below(float limit) {
    float largest = -kInfinity;
    this->for_each(kLowestFinite, [&](const Token& token) {
      if (token.value < limit) largest = fmaxf(largest, token.value);
    });
    return from_ordered_key(cluster_max(ordered_key(largest)));
  }

  /// Each thread offers its best token, and only the winner looks for another.
  template <class Visit>
  __device__ __forceinline__ void for_each_best(int count, Visit visit) {
    std::uint64_t offer = ~std::uint64_t{0}, winner = offer;
#pragma unroll 1
    for (int rank = 0; rank < count; ++rank) {
      if (offer == winner && offer != 0) offer = thread_best_below(winner);
      winner = cluster_max(offer);
      visit(rank, token_of(winner));
    }
  }

  /// The values are computed again, so that adjacent lanes store adjacent packs.
  template <class Make>
  __device__ __forceinline__ void store(const Row& out, Make make) const {
    const AdjustedPacks& packs = slice_.packs();
#pragma unroll 1
    for (int pack = blockIdx.y * blockDim.x + threadIdx.x; pack < packs.count();
         pack += gridDim.y * blockDim.x) {
      const Chunk chunk = packs.chunk_of(pack);
      const Chunk::Values made = make(static_cast<int>(chunk.first), packs.load(pack).widen());
      if (out.dtype == DType::kFloat32 && chunk.count == Chunk::kSize &&
          out.aligned_to(kPackBytes)) {
        out.as<uint4>()[pack] = Pack<float>::narrow(made).bits;
        continue;
      }
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        if (i < chunk.count) set_value(out, chunk.first + i, made[i]);
      }
    }
  }

 private:
  /// Orders tokens by value, and puts the lower column above among equals. No token has key 0.
  __device__ __forceinline__ static std::uint64_t key_of(const Token& token) {
    return std::uint64_t{ordered_key(token.value)} << 32 | ~token.column;
  }
  __device__ __forceinline__ static Token token_of(std::uint64_t key) {
    return {key == 0 ? -kInfinity : from_ordered_key(key >> 32), ~static_cast<std::uint32_t>(key)};
  }

  /// The largest key below `limit` among this thread's tokens, or 0.
  __device__ __forceinline__ std::uint64_t thread_best_below(std::uint64_t limit) const {
    std::uint64_t best = 0;
    this->for_each(kLowestFinite, [&](const Token& token) {
      if (const std::uint64_t key = key_of(token); key < limit && key > best) best = key;
    });
    return best;
  }
};

}  // namespace spotweld::gpu
