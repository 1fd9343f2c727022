// RoPE of q and k, after an RMSNorm if they have weights, in one launch. It also copies v, if the
// call has one, or writes v and the rounded k to a paged cache.
//
//   x      = x / sqrt(mean(x^2) + eps) * (weight + weight_offset)
//   (a, b) = (a * cos - b * sin, b * cos + a * sin), for each rotary pair of x
//
// The arithmetic is FP32, and each output is rounded once, to the input dtype or to E4M3.
//
// A token's heads are divided into norm groups: one per head, or one per tensor if the norm spans
// all heads. One team takes a group, and each of its threads holds one HeadFragment in registers
// (head_fragment.cuh). If a group has more fragments than the team has threads, the others are read
// twice, for the sum of squares and for the output.
//
// A CTA works on a single token, whose angles it stages in smem if the heads are aligned. A small
// batch gets a team for every group, to minimize latency. In a large batch each team loops over
// several groups, which amortizes the staging.
//
// Extra CTAs at the end of the grid report bad position ids, slots and scales. Testing the position
// ids in the tokens' own CTAs would cost a small batch 4%.
#include <algorithm>
#include <type_traits>

#include "core/inverse_root.hpp"
#include "gpu/rows/prefetch.cuh"
#include "kv_cache/write.cuh"
#include "rope/head_fragment.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct KernelParams {
  RopeParams rope;
  HeadLayout layout;
  std::uint32_t first_group[RopeParams::kTensors] = {};  ///< Each tensor's first norm group.
  std::uint32_t groups = 0;                              ///< Norm groups per token.
  FastDivmod ctas_per_token = {};
  PrefetchPlan prefetch = {};
};

/// The parameters of a launch that writes a cache. Its v goes nowhere else.
struct CachingParams : KernelParams {
  KvWriteParams write;
};

template <class Params>
constexpr bool kWritesCache = std::is_same_v<Params, CachingParams>;

/// The heads of one token that share a norm.
template <class T, template <class> class Where>
class NormGroup {
  static constexpr bool kAligned = std::is_same_v<Where<T>, AlignedPackCoord<T>>;
  using Int = typename Where<T>::Int;
  using Fragment = HeadFragment<T, Where>;

 public:
  /// The token's group number `index`. A group past the last has no fragments.
  __device__ __forceinline__ NormGroup(const KernelParams& params, TokenCoord token,
                                       std::uint32_t index)
      : params_(&params),
        token_(token),
        tensor_index_((index >= params.first_group[1]) + (index >= params.first_group[2])),
        first_head_(index - params.first_group[tensor_index_]) {
    const std::uint32_t heads = params.rope.across_heads ? tensor().heads : 1;
    fragments_ = index < params.groups ? heads * params.layout.fragments_per_head.divisor() : 0;
  }

  __device__ const HeadTensor& tensor() const { return params_->rope.tensors[tensor_index_]; }
  __device__ bool is_q() const { return tensor_index_ == 0; }
  __device__ bool is_v() const { return tensor_index_ == RopeParams::kV; }
  __device__ bool has_fragment() const { return threadIdx.x < fragments_; }

  __device__ std::uint32_t head(const Fragment& fragment) const {
    return first_head_ + fragment.head;
  }
  __device__ Row in(const Fragment& fragment) const { return tensor().in[row_index(fragment)]; }
  __device__ Row out(const Fragment& fragment) const { return tensor().out[row_index(fragment)]; }

  /// The norm's weight, advanced to the columns of the fragment's head.
  __device__ __forceinline__ Row weight(const Fragment& fragment) const {
    Row row = tensor().weight;
    const Int skipped = fragment.head * static_cast<std::uint32_t>(params_->rope.head_dim);
    row.data += skipped * static_cast<Int>(kAligned ? 1 : row.step) * element_bytes(row);
    return row;
  }

  /// Loads each of this thread's fragments after the first, and calls `run(fragment, data)`.
  template <class Run>
  __device__ __forceinline__ void for_each_extra_fragment(Run run) const {
#pragma unroll 1
    for (std::uint32_t i = threadIdx.x + blockDim.x; i < fragments_; i += blockDim.x) {
      const Fragment fragment = Fragment::at(params_->layout, i);
      run(fragment, fragment.fetch(in(fragment)));
    }
  }

  /// Prefetches to L2 the same fragment of the token that is `tokens` later.
  __device__ __forceinline__ void prefetch(const Fragment& fragment, std::uint32_t tokens) const {
    if (!kAligned) return;
    const std::byte* head =
        in(fragment).data + std::int64_t{tokens} * static_cast<Int>(tensor().in.stride_bytes[1]);
    prefetch_l2(head + fragment.first.column * sizeof(T));
    prefetch_l2(head + fragment.second.column * sizeof(T));
  }

 private:
  __device__ RowIndexOf<Int> row_index(const Fragment& fragment) const {
    return {head(fragment), token_.seq_index, token_.batch};
  }

  const KernelParams* params_;
  TokenCoord token_;
  int tensor_index_;
  std::uint32_t first_head_;
  std::uint32_t fragments_;
};

/// Writes fragments of k and v to the slot of one token, and ignores those of q.
template <class T>
class CacheWriter {
  using Group = NormGroup<T, AlignedPackCoord>;
  using Fragment = HeadFragment<T, AlignedPackCoord>;

 public:
  __device__ CacheWriter(const CachingParams& params, TokenCoord token)
      : p_(params.write), token_(token) {}

  /// Starts to load the slot and the scale for the next put(). If the whole CTA loaded the slot
  /// once instead, ptxas would move it to a uniform register, and wait for it to do so.
  __device__ __forceinline__ void fetch(const Group& group, const Fragment& fragment) {
    if (group.is_q() || !group.has_fragment()) return;
    slot_ = FetchedIndex(p_.slot_of({0, token_.seq_index, token_.batch}));
    if (scales(group).scales) loaded_scale_ = scales(group)[group.head(fragment)];
  }

  __device__ __forceinline__ void put(const Group& group, const Fragment& fragment,
                                      const typename Fragment::Data& data) const {
    if (group.is_q() || !p_.contains(slot_.value())) return;
    const Rows& cache = group.is_v() ? p_.cache.v : p_.cache.k;
    const Row head = cache[p_.locate_in_cache(slot_.value(), group.head(fragment))];
    // Choosing between the two in fetch() would make it wait for the load.
    const float scale = scales(group).scales ? loaded_scale_ : scales(group).number;
    store_in_cache(head, fragment.first, data.packs[0], scale);
    store_in_cache(head, fragment.second, data.packs[1], scale);
  }

 private:
  __device__ const HeadScales& scales(const Group& group) const {
    return group.is_v() ? p_.cache.v_scale : p_.cache.k_scale;
  }

  const KvWriteParams& p_;
  TokenCoord token_;
  FetchedIndex slot_ = {};
  float loaded_scale_ = 0;
};

/// Takes the place of CacheWriter in a launch that has no cache.
struct NoCacheWriter {
  __device__ NoCacheWriter(const KernelParams&, TokenCoord) {}
  __device__ void fetch(const auto&, const auto&) {}
};

/// The body of the extra CTAs, with one thread for each token or KV head. It is not inlined, which
/// keeps its code out of the main path.
template <class Params>
__device__ __noinline__ void report_faults(const Params& params) {
  const RopeParams& p = params.rope;
  const std::uint32_t cta = blockIdx.x - p.tokens * params.ctas_per_token.divisor();
  const std::uint32_t index = (cta * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  pdl_wait();
  if constexpr (kWritesCache<Params>) report_bad_slot_or_scale(params.write, index);
  if (index >= p.tokens) return;
  const std::int64_t row = p.tables.row_of(p.token(index));
  p.faults.report(Fault::of_index(Fault::kPositionId, row, p.tables.rows));
}

/// With 64 registers the kernel would spill, which costs 10%. Writing a cache takes a few more.
template <class Params>
constexpr int kRopeRegisters = kWritesCache<Params> ? 80 : 72;

template <class T, template <class> class Where, bool kNormalizes, bool kToE4m3,
          class Params = KernelParams>
__global__ __maxnreg__(kRopeRegisters<Params>) void rope_kernel(
    const __grid_constant__ Params params) {
  constexpr bool kAligned = std::is_same_v<Where<T>, AlignedPackCoord<T>>;
  using Angles = std::conditional_t<kAligned, SmemAngles<T>, OnDemandAngles<T>>;
  using Fragment = HeadFragment<T, Where>;
  using Data = typename Fragment::Data;
  const RopeParams& p = params.rope;
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  const auto [token_index, cta] = params.ctas_per_token(blockIdx.x);
  if (token_index >= p.tokens) return report_faults(params);
  const TokenCoord token = p.token(token_index);
  const Fragment first_fragment = Fragment::at(params.layout, threadIdx.x);
  std::uint32_t cta_group = cta * blockDim.y;  // The first of the CTA's current groups.
  NormGroup<T, Where> group(params, token, cta_group + threadIdx.y);
  const bool first_wave = prefetch.in_first_wave() && group.has_fragment();
  if (first_wave) group.prefetch(first_fragment, 0);
  pdl_wait();

  // The loads of the slot, the position id, and the first fragment with its weights and its scale
  // are all issued before anything waits for one of them.
  std::conditional_t<kWritesCache<Params>, CacheWriter<T>, NoCacheWriter> cache(params, token);
  cache.fetch(group, first_fragment);
  const TokenAngles source = p.angles_of(token);
  Data data;
  if (group.has_fragment()) data = first_fragment.fetch(group.in(first_fragment));
  extern __shared__ __align__(16) float smem[];  // The angles, followed by the L1Warmer's words.
  if constexpr (kAligned && kNormalizes) {
    if (first_wave && !group.is_v()) {
      L1Warmer l1(reinterpret_cast<std::uint32_t*>(smem + 2 * p.pairs));
      l1.warm(group.weight(first_fragment), first_fragment.first);
      l1.warm(group.weight(first_fragment), first_fragment.second);
    }
  }
  const Angles angles(source, p.pairs, smem);
  if constexpr (kAligned && kNormalizes) cp_async_wait_all();

  const bool prefetches =
      prefetch.looks_ahead() && token.seq_index + prefetch.distance() < p.sequence.divisor();
  TeamReducer team;
  while (true) {
    if (prefetches && group.has_fragment()) group.prefetch(first_fragment, prefetch.distance());
    float inverse_rms = 1;
    if constexpr (kNormalizes) {
      float squares = group.has_fragment() ? first_fragment.sum_of_squares(data) : 0;
      if (!group.is_v()) {
        group.for_each_extra_fragment([&](const Fragment& fragment, const Data& x) {
          if (prefetches) group.prefetch(fragment, prefetch.distance());
          squares += fragment.sum_of_squares(x);
        });
      }
      inverse_rms = inverse_root(team.sum(squares) * group.tensor().inverse_norm_width, p.eps);
    }
    const auto finish = [&](const Fragment& fragment, Data x) {
      const auto write = [&](const Values<T>& a, const Values<T>& b) {
        if constexpr (kToE4m3) {
          const auto multiplier = a.all(group.tensor().multiplier);
          fragment.store_e4m3(group.out(fragment), a * multiplier, b * multiplier);
        } else {
          x = {Pack<T>::narrow(a), Pack<T>::narrow(b)};
        }
      };
      if (!group.is_v() && (kNormalizes || fragment.rotary)) {
        Values<T> a = x.packs[0].widen();
        Values<T> b = x.packs[1].widen();
        if constexpr (kNormalizes) {
          const auto offset = a.all(p.weight_offset);
          a = a * a.all(inverse_rms) * (load<T>(group.weight(fragment), fragment.first) + offset);
          b = b * b.all(inverse_rms) * (load<T>(group.weight(fragment), fragment.second) + offset);
        }
        if (fragment.rotary) fragment.apply_rotation(a, b, angles, p.interleaved);
        write(a, b);
      } else if constexpr (kToE4m3) {
        write(x.packs[0].widen(), x.packs[1].widen());
      }
      if constexpr (kWritesCache<Params>) {
        if (!group.is_v()) fragment.store(group.out(fragment), x);
        cache.put(group, fragment, x);
      } else if constexpr (!kToE4m3) {
        fragment.store(group.out(fragment), x);
      }
    };
    if (group.has_fragment()) finish(first_fragment, data);
    group.for_each_extra_fragment([&](const Fragment& fragment, const Data& x) {
      cache.fetch(group, fragment);
      finish(fragment, x);
    });

    cta_group += params.ctas_per_token.divisor() * blockDim.y;
    if (cta_group >= params.groups) return;
    group = {params, token, cta_group + threadIdx.y};
    cache.fetch(group, first_fragment);
    if (group.has_fragment()) data = first_fragment.fetch(group.in(first_fragment));
  }
}

/// True if the aligned kernel can run: every fragment is two aligned packs, and the angles fit in
/// smem.
template <class T>
bool is_aligned(const RopeParams& p) {
  const auto aligned = [](const HeadTensor& tensor) {
    return takes_aligned_packs(tensor.in) && takes_aligned_packs(tensor.out) &&
           tensor.weight.aligned_to(kPackBytes);
  };
  return p.head_dim % kPackSize<T> == 0 && p.pairs % kPackSize<T> == 0 &&
         p.pairs <= SmemAngles<T>::kMaxPairs &&
         std::all_of(std::begin(p.tensors), std::end(p.tensors), aligned);
}

/// Numbers a token's norm groups, and chooses the team size and the CTAs per token.
LaunchShape plan_teams(KernelParams& params, const Queue& queue) {
  const RopeParams& p = params.rope;
  for (int i = 0; i < RopeParams::kTensors; ++i) {
    params.first_group[i] = params.groups;
    params.groups += p.across_heads ? p.tensors[i].heads > 0 : p.tensors[i].heads;
  }
  // Three fragments per thread amortize its set-up. They come from one group if the norm spans all
  // heads, and otherwise from three successive groups.
  constexpr int kFragmentsPerThread = 3;
  std::uint32_t fragments = params.layout.fragments_per_head.divisor();
  if (p.across_heads) {
    fragments = ceil_div(fragments * std::max({p.tensors[0].heads, p.tensors[1].heads, 1U}),
                         kFragmentsPerThread);
  }
  const int threads = RowTeam::legal_threads(fragments);

  // Only teams that fit in a warp share a CTA or loop over groups, because TeamReducer allows a
  // larger team only three reductions.
  int teams = 1;
  int groups_per_team = 1;
  if (threads <= kWarpSize) {
    const bool small = std::int64_t{p.tokens} * params.groups * threads <= queue.sm_count() * 4096;
    teams =
        round_up(std::min<int>(params.groups, (small ? 128 : 64) / threads), kWarpSize / threads);
    groups_per_team = small ? 1 : kFragmentsPerThread;
  }
  params.ctas_per_token = FastDivmod(ceil_div(params.groups, teams * groups_per_team));
  return {.grid = dim3(p.tokens * params.ctas_per_token.divisor()), .block = dim3(threads, teams)};
}

/// Adds the prefetching and the smem that only the aligned kernel has.
template <class T>
void plan_aligned(KernelParams& params, LaunchShape& shape, const Queue& queue) {
  const RopeParams& p = params.rope;
  std::int64_t token_bytes = 0;
  for (const HeadTensor& tensor : p.tensors) token_bytes += tensor.heads * p.head_dim * sizeof(T);
  params.prefetch = PrefetchPlan(shape, queue);
  params.prefetch.set_distance(PrefetchPlan::kDistanceBytes / token_bytes, p.tokens, shape.grid.x,
                               1);
  shape.smem_bytes = p.pairs * sizeof(Angle) + L1Warmer::smem_bytes(1, 2, shape.block);
}

template <class T, template <class> class Where>
void launch_as(const KernelParams& params, LaunchShape shape, const Queue& queue) {
  if (params.rope.tables.position_ids) {
    shape.grid.x += ceil_div(params.rope.tokens, shape.block.x * shape.block.y);
  }
  const bool normalizes = params.rope.tensors[0].weight.present;
  auto kernel =
      normalizes ? rope_kernel<T, Where, true, false> : rope_kernel<T, Where, false, false>;
  if (params.rope.to_e4m3) {
    kernel = normalizes ? rope_kernel<T, Where, true, true> : rope_kernel<T, Where, false, true>;
  }
  launch(kernel, shape, queue, params);
}

}  // namespace

void rope_cuda(const RopeParams& p, const Queue& queue) {
  with_dtype(p.tensors[0].in.first.dtype, [&]<class T> {
    KernelParams params{p, HeadLayout(p, kPackSize<T>)};
    LaunchShape shape = plan_teams(params, queue);
    if (!is_aligned<T>(p)) return launch_as<T, AnyPackCoord>(params, shape, queue);
    plan_aligned<T>(params, shape, queue);
    launch_as<T, AlignedPackCoord>(params, shape, queue);
  });
}

/// Only the aligned kernel has a form that writes a cache, which keeps the instantiations few.
void rope_and_cache_cuda(const RopeParams& p, const KvWriteParams& write, const Queue& queue) {
  with_dtype(write.k.first.dtype, [&]<class T> {
    CachingParams params{{p, HeadLayout(p, kPackSize<T>)}, write};
    params.rope.tensors[RopeParams::kV] = {.in = write.v, .heads = write.kv_heads.divisor()};
    if (write.v_width != p.head_dim || !is_aligned<T>(params.rope) ||
        !writes_aligned_packs<T>(write)) {
      rope_cuda(p, queue);
      return write_kv_cache_cuda(write, queue);
    }
    LaunchShape shape = plan_teams(params, queue);
    plan_aligned<T>(params, shape, queue);
    shape.grid.x += reporting_ctas(write, shape.block);
    const auto kernel = p.tensors[0].weight
                            ? rope_kernel<T, AlignedPackCoord, true, false, CachingParams>
                            : rope_kernel<T, AlignedPackCoord, false, false, CachingParams>;
    launch(kernel, shape, queue, params);
  });
}

}  // namespace spotweld
