// The kernels that write the operands of 8-bit attention, which fp8/layout.hpp describes. All
// arithmetic is FP32.
#include "attention/fp8/layout.hpp"
#include "attention/gather.cuh"
#include "attention/schedule.cuh"
#include "gpu/runtime/launch.cuh"

namespace spotweld::fmha {
namespace {

using namespace gpu;

constexpr int kQuantizerWarps = 8, kQuantizerThreads = kQuantizerWarps * kWarpSize;
constexpr int kQuantizerRows = kQuantizerWarps * kMmaRows;
/// The rows of Q are independent, and smaller CTAs overlap their loads with each other's
/// arithmetic.
constexpr int kQueryRows = 4 * kMmaRows, kQueryThreads = 4 * kWarpSize;

/// One of the two rows that a lane shares with its quad, as in an MMA's accumulator.
__device__ __forceinline__ int lane_row(int half) {
  return warp_id() * kMmaRows + lane_id() / 4 + 8 * half;
}

/// A null row, and the columns from `width` on, are zeros.
__device__ __forceinline__ uint4 pack_or_zeros(const std::byte* row, int pack, int width) {
  return row != nullptr && 8 * pack < width ? reinterpret_cast<const uint4*>(row)[pack] : uint4{};
}

/// The row of a key or a value, or null if no query can see it.
__device__ __forceinline__ const std::byte* visible_row(const Params& p, const Rows& rows,
                                                        const Sequence& s, int kv_head, int key) {
  return p.visible(s).contains(key) ? rows[RowIndex{kv_head, s.first_key + key, s.index}].data
                                    : nullptr;
}

/// Loads a warp's 16 rows, and multiplies them by fixed random signs and a Hadamard matrix. That
/// multiplies the product of any two rows by kDim. MMAs transform each 16 columns, and butterflies
/// within a lane do the rest. The columns come out in an order of their own, which Q and K share.
template <class T, int kDim>
__device__ __forceinline__ Floats<kDim / 2> load_rotated(const std::byte* upper_row,
                                                         const std::byte* lower_row, int width) {
  const unsigned quad = lane_id() / 4, quad_lane = lane_id() % 4;
  uint4 upper[kDim / 32], lower[kDim / 32];
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i) {
    upper[i] = pack_or_zeros(upper_row, 4 * i + quad_lane, width),
    lower[i] = pack_or_zeros(lower_row, 4 * i + quad_lane, width);
  }
  // Element (k, n) of a Hadamard matrix is -1 if k and n have an odd number of bits in common.
  constexpr unsigned kOnes = std::is_same_v<T, __half> ? 0x3C003C00 : 0x3F803F80,
                     kSigns = 0x80008000;
  const unsigned b = kOnes ^ (__popc(2 * quad_lane & quad) % 2 * kSigns) ^ quad << 31;
  const unsigned random = (quad_lane + 1) * 0x9E3779B9;
  Floats<kDim / 2> x = {};
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    const uint4 u = upper[step / 2], l = lower[step / 2];
    const uint4 a = step % 2 == 0 ? uint4{u.x, l.x, u.y, l.y} : uint4{u.z, l.z, u.w, l.w};
    const uint2 signed_b{b ^ (random << step & kSigns), b ^ (random * 0x85EBCA6B << step & kSigns)};
    mma<T>(x.data + 8 * step, a, signed_b);
    mma<T>(x.data + 8 * step + 4, a, {signed_b.x, signed_b.y ^ kSigns});
  }
#pragma unroll
  for (int distance = 8; distance < kDim / 2; distance *= 2) {
    x = x.from(
        [&](int i) { return i & distance ? x[i ^ distance] - x[i] : x[i] + x[i ^ distance]; });
  }
  return x;
}

/// The lane's elements of its row 0 or 1.
template <int N>
__device__ __forceinline__ Floats<N / 2> row_of_lane(const Floats<N>& x, int half) {
  return Floats<N / 2>::from([&](int i) { return x[i / 2 * 4 + 2 * half + i % 2]; });
}

/// The lane's share of the mean of the rotated keys, in the order of row_of_lane().
template <int kDim>
struct alignas(kPackBytes) LaneMean : Floats<kDim / 4> {};

template <int kDim>
__device__ __forceinline__ LaneMean<kDim>* key_mean(const Fp8Params& p, int sequence, int kv_head) {
  return reinterpret_cast<LaneMean<kDim>*>(p.operands.key_means) +
         (std::int64_t{sequence} * p.kv_heads + kv_head) * 4;
}

/// The largest magnitude, or NaN. A NaN in a query or a key thus reaches the output through a
/// scale.
template <int N>
__device__ __forceinline__ float amax_of(const Floats<N>& x) {
  return x.map([](float value) { return fabsf(value); }).largest();
}

/// The scale that maps `amax` to the largest code. It is never so small that its inverse overflows.
__device__ __forceinline__ float scale_for(float amax, float largest_code) {
  return max_or_nan(amax * (1 / largest_code), 0x1p-120F);
}

/// Quantizes the lane's share of a row, and calls `store(index, pack)` for each pack of codes.
template <int N, class Store>
__device__ __forceinline__ void store_int8(const Floats<N>& x, float scale, Store store) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves its two's complement in the low byte.
  const auto rounded = fma(x, x.all(reciprocal_approx(scale)), x.all(0x1.8p23F));
  const auto pair = [&](int i) {
    return __byte_perm(bits_of(rounded[i]), bits_of(rounded[i + 1]), 0x40);
  };
  const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
#pragma unroll
  for (int i = 0; i < N; i += 16)
    store(i / 4 + lane_id() % 4, uint4{word(i), word(i + 4), word(i + 8), word(i + 12)});
}

/// Raises `bits` to those of the warp's largest scale. The bits of magnitudes are in the same order
/// as their values, with NaN above them all.
__device__ __forceinline__ void raise_to_largest(unsigned& bits, float scale) {
  const unsigned largest = __reduce_max_sync(kFullMask, bits_of(scale));
  if (lane_id() == 0 && largest > __ldcg(&bits)) atomicMax(&bits, largest);
}

/// A CTA averages 128 evenly spaced keys of one sequence and head. Subtracting any vector is exact,
/// so a sample serves as well as the true mean.
template <class T, int kDim>
__global__ void __launch_bounds__(kQuantizerThreads)
    key_means_kernel(const __grid_constant__ Fp8Params p) {
  __shared__ Floats<kDim / 4> sums[kQuantizerWarps][4];
  pdl_wait();
  pdl_launch_dependents();
  const Sequence sequence = p.sequence(blockIdx.x / p.kv_heads);
  if (!is_prefill(sequence)) return;
  const int kv_head = blockIdx.x % p.kv_heads;
  const auto sample = [&](int half) {
    const auto [begin, end] = p.visible(sequence);
    return visible_row(
        p, p.kv.k, sequence, kv_head,
        begin + std::int64_t{end - begin} * (2 * lane_row(half) + 1) / (2 * kQuantizerRows));
  };
  const auto x = load_rotated<T, kDim>(sample(0), sample(1), p.qk_dim);
  const auto sum = (row_of_lane(x, 0) + row_of_lane(x, 1)).map([](float value) {
    return lane_sum</*kFirstDistance=*/4>(value, kWarpSize);
  });
  if (threadIdx.x < 2) p.largest_scales(sequence.index, kv_head)[threadIdx.x] = 0;
  if (lane_id() < 4) sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (threadIdx.x >= kDim) return;
  const int share = threadIdx.x / (kDim / 4), i = threadIdx.x % (kDim / 4);
  float total = 0;
  for (const auto& of_warp : sums) total += of_warp[share][i];
  key_mean<kDim>(p, sequence.index, kv_head)[share].data[i] = total / kQuantizerRows;
}

/// A CTA quantizes the queries of one work tile, each with its own scale.
template <class T, int kDim>
__global__ void __launch_bounds__(kQueryThreads)
    quantize_q_kernel(const __grid_constant__ Fp8Params p) {
  pdl_wait();
  pdl_launch_dependents();
  const WorkTile work = PrefillOrder<kQueryRows>().find(p, blockIdx.x);
  if (!work) return;
  const auto x = load_rotated<T, kDim>(work.address(p, p.q, lane_row(0)),
                                       work.address(p, p.q, lane_row(1)), p.qk_dim);
  const LaneMean<kDim>& mean = key_mean<kDim>(p, work.sequence.index, work.kv_head)[lane_id() % 4];
  float largest_scale = 0;
  Floats<2> offset = {};
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i)
    offset = fma({row_of_lane(x, 0)[i], row_of_lane(x, 1)[i]}, offset.all(mean[i]), offset);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = scale_for(lane_reduce(amax_of(row_of_lane(x, half)), 4, max_or_nan), 127);
    const QueryTerms terms{scale / kDim, lane_sum(offset[half], 4) / kDim};
    largest_scale = max_or_nan(largest_scale, terms.scale);
    if (!work.has_row(p, lane_row(half))) continue;
    const RowIndex row = work.locate(p, lane_row(half));
    store_int8(row_of_lane(x, half), scale, [&](int pack, uint4 codes) {
      p.operands.q[row].template as<uint4>()[pack] = codes;
    });
    if (lane_id() % 4 == 0) *p.operands.q_terms[row].template as<QueryTerms>() = terms;
  }
  raise_to_largest(p.largest_scales(work.sequence.index, work.kv_head)[0], largest_scale);
}

/// One pair of a K tile and a V tile, and the keys that it holds.
struct TilePair {
  Sequence sequence;
  int kv_head, first_key;
  std::byte* k_tile;
};

/// Returns the largest of the `amax` that the CTA's threads bring to their `slot`.
__device__ __forceinline__ float cta_amax(float amax, int slot, bool contributes) {
  __shared__ unsigned bits[4];
  if (threadIdx.x < 4) bits[threadIdx.x] = 0;
  __syncthreads();
  if (contributes) atomicMax(&bits[slot], bits_of(amax));
  __syncthreads();
  return from_bits(bits[slot]);
}

template <class T, class Layout>
__device__ __forceinline__ void quantize_keys(const Fp8Params& p, const TilePair& pair) {
  constexpr int kDim = Layout::kQkDim;
  const auto row = [&](int half) {
    return visible_row(p, p.kv.k, pair.sequence, pair.kv_head, pair.first_key + lane_row(half));
  };
  const std::byte* rows[] = {row(0), row(1)};
  auto x = load_rotated<T, kDim>(rows[0], rows[1], p.qk_dim);
  const LaneMean<kDim>& mean = key_mean<kDim>(p, pair.sequence.index, pair.kv_head)[lane_id() % 4];
  x = x.from(
      [&](int i) { return rows[row_of(i)] != nullptr ? x[i] - mean[i / 4 * 2 + i % 2] : 0; });
  const int group = lane_id() / 8;
  const float scale =
      scale_for(cta_amax(lane_reduce(amax_of(x), 8, max_or_nan), group, lane_id() % 8 == 0), 127);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store_int8(row_of_lane(x, half), scale, [&](int pack, uint4 codes) {
      *reinterpret_cast<uint4*>(
          pair.k_tile + SwizzledTile<Layout::kKeys, kDim>::offset(lane_row(half), pack)) = codes;
    });
  }
  if (warp_id() != 0) return;
  if (lane_id() % 8 == 0)
    reinterpret_cast<TileScales*>(pair.k_tile + Layout::kKCodeBytes)->keys[group] = scale;
  raise_to_largest(p.largest_scales(pair.sequence.index, pair.kv_head)[1], scale);
}

/// A warp owns an eighth of the columns, and a lane one word of each of their transposed rows. The
/// four keys of a word are those whose scores one consumer lane holds, so P needs no shuffle.
template <class T, class Layout>
__device__ __forceinline__ void quantize_values(const Fp8Params& p, const TilePair& pair) {
  constexpr int kPacks = Layout::kVDim / 8 / kQuantizerWarps;
  const int first_pack = warp_id() * kPacks,
            first_key = pair.first_key + lane_id() / 4 * 16 + lane_id() % 4 * 2;
  Pack<T> packs[4][kPacks];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const std::byte* row =
        visible_row(p, p.kv.v, pair.sequence, pair.kv_head, first_key + j / 2 * 8 + j % 2);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[j][i] = {pack_or_zeros(row, first_pack + i, p.v_dim)};
  }
  float amax = 0;
#pragma unroll
  for (int i = 0; i < 4 * kPacks; ++i) amax = fmaxf(amax, packs[i / kPacks][i % kPacks].amax());
  const float scale =
      scale_for(cta_amax(lane_reduce(amax, kWarpSize, max_or_nan), 0, lane_id() == 0), 448);

  const auto word = [&](int row) -> unsigned& {
    return *reinterpret_cast<unsigned*>(
        pair.k_tile + Layout::kKBytes +
        swizzled<Layout::kKeys>(row * Layout::kKeys + 4 * lane_id()));
  };
  const float inverse = reciprocal_approx(scale);
#pragma unroll
  for (int i = 0; i < 8 * kPacks; ++i) {
    const auto x = [&](int j) { return packs[j][i / 8].widen()[i % 8] * inverse; };
    word(8 * first_pack + i) = encode_e4m3_pair(x(0), x(1)) | encode_e4m3_pair(x(2), x(3)) << 16;
  }
  constexpr unsigned kFourOnes = 0x38383838;
  if (warp_id() == 0) word(Layout::kVDim) = kFourOnes;
  if (threadIdx.x == 0)
    reinterpret_cast<TileScales*>(pair.k_tile + Layout::kKCodeBytes)->values = scale;
}

/// A CTA writes one K tile, or one V tile if its index is odd. A sequence with no keys still has a
/// pair of tiles, of zeros.
template <class T, class Layout>
__global__ void __launch_bounds__(kQuantizerThreads)
    quantize_kv_kernel(const __grid_constant__ Fp8Params p) {
  pdl_wait();
  pdl_launch_dependents();
  const auto [sequence, piece] = SequenceSearch().find(p, blockIdx.x / 2, [&](const Sequence& s) {
    return is_prefill(s) ? ceil_div(max(s.keys, 1), Layout::kKeys) * p.kv_heads : 0;
  });
  if (sequence.queries == 0) return;
  const int kv_head = piece % p.kv_heads, first_key = piece / p.kv_heads * Layout::kKeys;
  const TilePair pair{sequence, kv_head, first_key,
                      Layout::tile(p, p.operands, sequence, kv_head, first_key)};
  blockIdx.x % 2 == 0 ? quantize_keys<T, Layout>(p, pair) : quantize_values<T, Layout>(p, pair);
}

}  // namespace

void quantize_operands(const Params& params, const Fp8Operands& operands, const Queue& queue) {
  const Fp8Params p{params, operands};
  const auto run = [&](auto kernel, unsigned ctas) {
    launch(kernel, {ctas, kQuantizerThreads}, queue, p);
  };
  with_half_dtype(p.q.first.dtype, [&]<class T> {
    with_fp8_layout(p, [&]<class Layout> {
      run(key_means_kernel<T, Layout::kQkDim>, p.num_sequences * p.kv_heads);
      launch(quantize_q_kernel<T, Layout::kQkDim>,
             {PrefillOrder<kQueryRows>::count(p), kQueryThreads}, queue, p);
      run(quantize_kv_kernel<T, Layout>, 2 * p.kv_heads * operands.tiles_per_head);
    });
  });
}

}  // namespace spotweld::fmha
