// RoPE of q and k, after an RMSNorm if they have weights. FP32 throughout, with one rounding.
//
// A token's heads fall into groups, one for each norm: single heads, or all of q and all of k. A
// team takes a group, and each thread a unit of it (units.cuh), which stays in registers. If there
// are more units than threads, the rest are read twice, for the norm's sum and for the output.
//
// A block has one token, and stages its angles. In a small batch there are teams for all groups at
// once. In a large one they take the groups in rounds, which spreads the cost of that set-up.
//
// A few more blocks at the end of the grid report bad position ids. In the tokens' own blocks, that
// would cost a small batch 4%.
#include <algorithm>
#include <type_traits>

#include "core/inverse_root.hpp"
#include "gpu/rows/prefetch.cuh"
#include "rope/units.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct StagedParams {
  RopeParams rope;
  HeadUnits units;
  std::uint32_t first_group[RopeParams::kTensors] = {};  ///< Of each tensor.
  std::uint32_t groups = 0;
  FastDivmod token_blocks = {};
  PrefetchPlan prefetch = {};
};

/// The heads under one norm, in one token.
template <class T, template <class> class Where>
class Group {
  static constexpr bool kWhole = std::is_same_v<Where<T>, WholePack<T>>;
  using Int = typename Where<T>::Int;
  using Work = Unit<T, Where>;

 public:
  /// One past the last has no units.
  __device__ __forceinline__ Group(const StagedParams& params, Token token, std::uint32_t number)
      : params_(&params),
        token_(token),
        slot_((number >= params.first_group[1]) + (number >= params.first_group[2])),
        first_head_(number - params.first_group[slot_]) {
    const std::uint32_t heads = params.rope.across_heads ? tensor().heads : 1;
    units_ = number < params.groups ? heads * params.units.count.divisor() : 0;
  }

  __device__ const HeadTensor& tensor() const { return params_->rope.tensors[slot_]; }
  __device__ bool is_copied() const { return slot_ == RopeParams::kCopied; }
  __device__ bool has_unit() const { return threadIdx.x < units_; }

  __device__ Row in(const Work& unit) const { return tensor().in[index(unit)]; }
  __device__ Row out(const Work& unit) const { return tensor().out[index(unit)]; }

  /// The weight, from where the unit's head has its part.
  __device__ __forceinline__ Row weight(const Work& unit) const {
    Row row = tensor().weight;
    const Int skipped = unit.head * static_cast<std::uint32_t>(params_->rope.head_dim);
    row.data += skipped * static_cast<Int>(kWhole ? 1 : row.step) * element_bytes(row);
    return row;
  }

  /// Calls `run(unit, data)` for the thread's units after its first.
  template <class Run>
  __device__ __forceinline__ void for_each_later_unit(Run run) const {
#pragma unroll 1
    for (std::uint32_t i = threadIdx.x + blockDim.x; i < units_; i += blockDim.x) {
      const Work unit = Work::at(params_->units, i);
      run(unit, unit.fetch(in(unit)));
    }
  }

  /// Asks L2 for the unit's packs in a token this many later.
  __device__ __forceinline__ void prefetch(const Work& unit, std::uint32_t tokens) const {
    if (!kWhole) return;
    const std::byte* head =
        in(unit).data + std::int64_t{tokens} * static_cast<Int>(tensor().in.stride_bytes[1]);
    prefetch_l2(head + unit.first.column * sizeof(T));
    prefetch_l2(head + unit.second.column * sizeof(T));
  }

 private:
  __device__ RowIndexOf<Int> index(const Work& unit) const {
    return {first_head_ + unit.head, token_.place, token_.batch};
  }

  const StagedParams* params_;
  Token token_;
  int slot_;
  std::uint32_t first_head_;
  std::uint32_t units_;
};

/// A thread to a token, in the blocks after the tokens' own. As a call, its code lies out of their
/// way.
__device__ __noinline__ void report_bad_position_ids(const StagedParams& params) {
  const RopeParams& p = params.rope;
  const std::uint32_t block = blockIdx.x - p.tokens * params.token_blocks.divisor();
  const std::uint32_t number = (block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  pdl_wait();
  if (number >= p.tokens) return;
  const std::int64_t row = p.tables.row_of(p.token(number));
  p.faults.report(Fault::of_index(Fault::kPositionId, row, p.tables.rows));
}

/// With 64 registers this spills, which costs 10%.
template <class T, template <class> class Where, bool kNormalizes, bool kToE4m3>
__global__ __maxnreg__(72) void rope_kernel(const __grid_constant__ StagedParams params) {
  constexpr bool kWhole = std::is_same_v<Where<T>, WholePack<T>>;
  using Angles = std::conditional_t<kWhole, StagedAngles<T>, LookedUpAngles<T>>;
  using Work = Unit<T, Where>;
  using Data = typename Work::Data;
  const RopeParams& p = params.rope;
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  const auto [token_number, block] = params.token_blocks(blockIdx.x);
  if (token_number >= p.tokens) return report_bad_position_ids(params);
  const Token token = p.token(token_number);
  const Work mine = Work::at(params.units, threadIdx.x);
  std::uint32_t round = block * blockDim.y;  // The number of its first group.
  Group<T, Where> group(params, token, round + threadIdx.y);
  const bool early = prefetch.in_first_wave() && group.has_unit();
  if (early) group.prefetch(mine, 0);
  pdl_wait();

  // The position id, the first unit and its weights are all on their way before anything waits.
  const TokenAngles source = p.angles_of(token);
  Data data;
  if (group.has_unit()) data = mine.fetch(group.in(mine));
  extern __shared__ __align__(16) float staged[];  // The angles, and then the L1Warmer's words.
  if constexpr (kWhole && kNormalizes) {
    if (early && !group.is_copied()) {
      L1Warmer l1(reinterpret_cast<std::uint32_t*>(staged + 2 * p.pairs));
      l1.warm(group.weight(mine), mine.first);
      l1.warm(group.weight(mine), mine.second);
    }
  }
  const Angles angles(source, p.pairs, staged);
  if constexpr (kWhole && kNormalizes) cp_async_wait_all();

  const bool leads = prefetch.leads() && token.place + prefetch.distance() < p.sequence.divisor();
  TeamReducer team;
  while (true) {
    if (leads && group.has_unit()) group.prefetch(mine, prefetch.distance());
    float factor = 1;
    if constexpr (kNormalizes) {
      float squares = group.has_unit() ? mine.sum_of_squares(data) : 0;
      if (!group.is_copied()) {
        group.for_each_later_unit([&](const Work& unit, const Data& x) {
          if (leads) group.prefetch(unit, prefetch.distance());
          squares += unit.sum_of_squares(x);
        });
      }
      factor = inverse_root(team.sum(squares) * group.tensor().inverse_norm_width, p.eps);
    }
    const auto finish = [&](const Work& unit, Data x) {
      const auto write = [&](const Values<T>& a, const Values<T>& b) {
        if constexpr (kToE4m3) {
          const auto multiplier = a.all(group.tensor().multiplier);
          unit.store_e4m3(group.out(unit), a * multiplier, b * multiplier);
        } else {
          x = {Pack<T>::narrow(a), Pack<T>::narrow(b)};
        }
      };
      if (!group.is_copied() && (kNormalizes || unit.rotary)) {
        Values<T> a = x.packs[0].widen();
        Values<T> b = x.packs[1].widen();
        if constexpr (kNormalizes) {
          const auto offset = a.all(p.weight_offset);
          a = a * a.all(factor) * (load<T>(group.weight(unit), unit.first) + offset);
          b = b * b.all(factor) * (load<T>(group.weight(unit), unit.second) + offset);
        }
        if (unit.rotary) unit.turn(a, b, angles, p.interleaved);
        write(a, b);
      } else if constexpr (kToE4m3) {
        write(x.packs[0].widen(), x.packs[1].widen());
      }
      if constexpr (!kToE4m3) unit.store(group.out(unit), x);
    };
    if (group.has_unit()) finish(mine, data);
    group.for_each_later_unit(finish);

    round += params.token_blocks.divisor() * blockDim.y;
    if (round >= params.groups) return;
    group = {params, token, round + threadIdx.y};
    if (group.has_unit()) data = mine.fetch(group.in(mine));
  }
}

template <class T>
bool in_whole_packs(const RopeParams& p) {
  const auto whole = [](const HeadTensor& tensor) {
    return takes_whole_packs(tensor.in) && takes_whole_packs(tensor.out) &&
           tensor.weight.aligned_to(kPackBytes);
  };
  return p.head_dim % kPackSize<T> == 0 && p.pairs % kPackSize<T> == 0 &&
         p.pairs <= StagedAngles<T>::kMaxPairs &&
         std::all_of(std::begin(p.tensors), std::end(p.tensors), whole);
}

/// Numbers a token's groups, and gives them teams and blocks.
LaunchShape plan_teams(StagedParams& params, const Queue& queue) {
  const RopeParams& p = params.rope;
  for (int slot = 0; slot < RopeParams::kTensors; ++slot) {
    params.first_group[slot] = params.groups;
    params.groups += p.across_heads ? p.tensors[slot].heads > 0 : p.tensors[slot].heads;
  }
  // Three units for each thread amortize its set-up: in one group across heads, or else in rounds.
  constexpr int kUnits = 3;
  std::uint32_t units = params.units.count.divisor();
  if (p.across_heads)
    units = ceil_div(units * std::max({p.tensors[0].heads, p.tensors[1].heads, 1U}), kUnits);
  const int threads = RowTeam::legal_threads(units);

  // Only teams within a warp share a block or take rounds, as the others have few sums.
  int teams = 1;
  int rounds = 1;
  if (threads <= kWarpSize) {
    const bool small = std::int64_t{p.tokens} * params.groups * threads <= queue.sm_count() * 4096;
    teams =
        round_up(std::min<int>(params.groups, (small ? 128 : 64) / threads), kWarpSize / threads);
    rounds = small ? 1 : kUnits;
  }
  params.token_blocks = FastDivmod(ceil_div(params.groups, teams * rounds));
  return {.grid = dim3(p.tokens * params.token_blocks.divisor()), .block = dim3(threads, teams)};
}

template <class T, template <class> class Where>
void launch_as(const StagedParams& params, LaunchShape shape, const Queue& queue) {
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
    StagedParams params{p, HeadUnits(p, kPackSize<T>)};
    LaunchShape shape = plan_teams(params, queue);
    if (!in_whole_packs<T>(p)) return launch_as<T, AnyPack>(params, shape, queue);

    std::int64_t token_bytes = 0;
    for (const HeadTensor& tensor : p.tensors) token_bytes += tensor.heads * p.head_dim * sizeof(T);
    params.prefetch = PrefetchPlan(shape, queue);
    params.prefetch.lead_by(PrefetchPlan::kLeadBytes / token_bytes, p.tokens, shape.grid.x, 1);
    shape.shared_bytes = p.pairs * sizeof(Angle) + L1Warmer::shared_bytes(1, 2, shape.block);
    launch_as<T, WholePack>(params, shape, queue);
  });
}

}  // namespace spotweld
