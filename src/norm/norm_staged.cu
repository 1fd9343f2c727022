// The norm kernel for contiguous rows that are not aligned to 16 bytes. One team takes one row.
//
// Every row operand passes through smem, and norm_staged.cuh does the rest. Only the vectors are
// read from global memory where they are used. Instruction issue is the limit.
#include <algorithm>
#include <bit>

#include "core/fast_divmod.hpp"
#include "gpu/rows/prefetch.cuh"
#include "norm/norm_staged.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kMinStagedPacks = 2, kMaxStagedPacks = 4;

/// The inputs that may differ from row to row, in the order of NormParams::for_each_matrix().
enum Matrix : std::uint8_t { kX, kResidual, kGate, kScale, kShift, kMatrices };

/// Plain norms move too few bytes to hide the tests for the operands that they lack.
enum class StagedVariant : std::uint8_t { kRmsNorm, kLayerNorm, kGeneral, kQuantized };

constexpr bool is_plain_norm(StagedVariant variant) {
  return variant == StagedVariant::kRmsNorm || variant == StagedVariant::kLayerNorm;
}

/// A team's smem begins with the offset in it of each input's first column. The buffers follow.
constexpr unsigned kOffsetTableBytes = round_up<unsigned>(kMatrices * sizeof(int), kPackBytes);

struct StagedNormParams {
  struct Input {
    Rows rows;
    Matrix matrix;
    unsigned buffer;  ///< The offset within a team's smem.
  };

  NormParams norm;
  PrefetchPlan prefetch = {};
  Input inputs[kMatrices] = {};  ///< Those that are present.
  int input_count = 0;
  /// Divides the team into groups, each of which fetches one input at a time.
  FastDivmod copiers = {};
  int copier_groups = 0;
  unsigned residual_buffer = 0;
  unsigned team_smem_bytes = kOffsetTableBytes;
  /// The leading columns in which every vector has whole, aligned packs.
  unsigned aligned_columns = 0;
};

/// A copy of `p` in which everything that the variant implies is a constant.
template <class T, StagedVariant kVariant>
__device__ __forceinline__ NormParams with_staged_constants(NormParams p) {
  p.x.first = assume_present(assume_dtype<T>(p.x.first));
  p.residual.first = assume_dtype<T>(p.residual.first);
  if constexpr (kVariant == StagedVariant::kRmsNorm) p.bias = {};
  if constexpr (is_plain_norm(kVariant)) {
    p.statistic = kVariant == StagedVariant::kRmsNorm ? Statistic::kRootMeanSquare
                                                      : Statistic::kMeanAndVariance;
    p.residual = p.gate = p.scale = p.shift = p.residual_out = {};
    p.gate_bias = p.scale_bias = p.shift_bias = {};
    p.input_scale = nullptr;
  }
  if constexpr (kVariant != StagedVariant::kGeneral) p.out.data.first.present = true;
  return p;
}

struct StagedOperand {
  Matrix matrix;
  DType dtype;
};

/// The `read` callback of norm_math.hpp, for one pack.
template <class T>
struct StagedReader {
  const StagedNormParams& params;
  const std::byte* smem;
  AlignedPackCoord<T> where;

  __device__ __forceinline__ Values<T> operator()(const StagedOperand& input) const {
    const int offset = reinterpret_cast<const int*>(smem)[input.matrix];
    if (input.dtype == DType::kFloat32) return read_staged<T, float>(smem, offset, where.index);
    return read_staged<T>(smem, offset, where.index);
  }
  __device__ __forceinline__ Values<T> operator()(const Row& vector) const {
    if (where.column < params.aligned_columns) return load<T>(vector, where);
    return load_by_element(vector, where, params.norm.grid.width);
  }
};

/// The kernel's __maxnreg__. Fewer registers raise the occupancy, until the kernel spills.
constexpr int staged_register_limit(int packs, StagedVariant variant) {
  const bool is_wide = packs == kMaxStagedPacks;
  switch (variant) {
    case StagedVariant::kRmsNorm: return is_wide ? 56 : 40;
    case StagedVariant::kLayerNorm: return is_wide ? 64 : 40;
    case StagedVariant::kGeneral: return is_wide ? 72 : 56;
    default: return 48;
  }
}

template <class T, int kPacks, StagedVariant kVariant>
__global__ __maxnreg__(staged_register_limit(kPacks, kVariant)) void staged_norm_kernel(
    const __grid_constant__ StagedNormParams params) {
  const NormParams p = with_staged_constants<T, kVariant>(params.norm);
  const PrefetchPlan& prefetch = params.prefetch;
  pdl_launch_dependents();
  const auto row = team_row<std::uint32_t>();
  if (row >= static_cast<std::uint32_t>(p.grid.rows)) return;
  TeamReducer team;
  const CompactRowIndex index = p.grid.locate(row);
  const auto columns = CtaColumns::of<T>(p.grid.width, kPacks);
  extern __shared__ __align__(16) std::byte smem_rows[];
  std::byte* smem = smem_rows + threadIdx.y * params.team_smem_bytes;

  constexpr bool kOnlyX = is_plain_norm(kVariant);
  const auto stage = [&](const StagedNormParams::Input& input, const Copiers& copiers) {
    const int element_bytes = sizeof(T) == 4 || input.rows.first.dtype == DType::kFloat32 ? 4 : 2;
    const StagedInput staged(input.rows[index].data + columns.first * element_bytes,
                             columns.count * element_bytes);
    const bool shared = !kOnlyX && input.rows.broadcast();
    const bool prefetches = copiers.rank == copiers.count - 1 && !shared;
    if (prefetches && prefetch.in_first_wave()) staged.prefetch(0);
    pdl_wait();
    StagedInput::Ends ends;
    staged.fetch<kOnlyX ? kPacks : 0>(smem + input.buffer, copiers, ends, shared);
    if (prefetches && prefetch.looks_ahead()) {
      staged.prefetch(prefetch.distance() * input.rows.stride_bytes[0]);
    }
    if (copiers.rank == 0)
      reinterpret_cast<int*>(smem)[input.matrix] = input.buffer + staged.skew();
    staged.stage_ends(smem + input.buffer, copiers, ends);
  };
  if constexpr (kOnlyX) {
    stage({p.x, kX, kOffsetTableBytes}, Copiers::whole_team());
  } else {
    // The team splits up, so that only a few warps work out the addresses of each input.
    const auto [group, rank] = params.copiers(threadIdx.x);
#pragma unroll 1
    for (int i = group; i < params.input_count; i += params.copier_groups) {
      stage(params.inputs[i], Copiers(rank, params.copiers.divisor()));
    }
    pdl_wait();
  }
  const float input_scale = p.load_input_scale();
  cp_async_wait_all();
  team_sync();

  const NormOperands<StagedOperand> operands{{kX, kDTypeOf<T>},
                                             {kResidual, kDTypeOf<T>},
                                             {kGate, p.gate.first.dtype},
                                             {kScale, p.scale.first.dtype},
                                             {kShift, p.shift.first.dtype},
                                             p.weight,
                                             p.bias};
  const auto reader = [&](auto where) { return StagedReader<T>{params, smem, where}; };
  constexpr bool kQuantized = kVariant == StagedVariant::kQuantized;
  const StagedRow own{index, columns, smem + kOffsetTableBytes, smem + params.residual_buffer};
  normalize_staged<T, kPacks, kQuantized, kVariant == StagedVariant::kRmsNorm>(
      p, own, operands, reader, input_scale, team);
  if (p.residual_out) plain_output<T, kPacks>(p.residual_out, own).write(own.residual_buffer);
  if (p.out.data) normalized_output<T, kPacks, kQuantized>(p.out, own).write(own.x_buffer);
}

/// Lays out a team's smem. The prefetch plan is left for the launch to fill in.
StagedNormParams staged_params(const NormParams& p, const RowTeam& team) {
  const int pack_size = kPackBytes / size_of(p.x.first.dtype);
  const int cta_columns = std::max<int>(team.packs, kMinStagedPacks) * pack_size * team.threads;
  StagedNormParams params{p};
  int matrix = kX;
  p.for_each_matrix([&](const Rows& input) {
    const unsigned buffer = params.team_smem_bytes;
    if (input) params.inputs[params.input_count++] = {input, static_cast<Matrix>(matrix), buffer};
    if (matrix == kResidual) params.residual_buffer = buffer;
    const Rows& user = matrix == kResidual && p.residual_out ? p.residual_out : input;
    if (user) params.team_smem_bytes += staging_bytes(cta_columns * size_of(user.first.dtype));
    ++matrix;
  });

  const int warps = std::max(team.threads / kWarpSize / params.input_count, 1);
  const int copiers = std::min(warps * kWarpSize, team.threads);
  params.copiers = FastDivmod(copiers);
  params.copier_groups = team.threads / copiers;
  bool aligned = true;
  p.for_each_vector([&](const Row& vector) { aligned = aligned && vector.aligned_to(kPackBytes); });
  if (aligned) params.aligned_columns = p.grid.width / pack_size * pack_size;
  return params;
}

template <class T, int kPacks>
auto staged_norm_kernel_for(const NormParams& p) {
  using enum StagedVariant;
  if constexpr (sizeof(T) == 2 && kPacks == kMinStagedPacks) {
    if (p.out.encoding != Encoding::kPlain) return staged_norm_kernel<T, kPacks, kQuantized>;
  }
  if (!reads_only_x(p)) return staged_norm_kernel<T, kPacks, kGeneral>;
  return p.statistic == Statistic::kRootMeanSquare ? staged_norm_kernel<T, kPacks, kRmsNorm>
                                                   : staged_norm_kernel<T, kPacks, kLayerNorm>;
}

}  // namespace

bool try_staged_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  // Misaligned rows that are quantized and also wide or float32 are too rare to compile for.
  const bool has_store = p.out.encoding == Encoding::kPlain ||
                         (team.packs <= kMinStagedPacks && p.x.first.dtype != DType::kFloat32);
  if (team.packs > kMaxStagedPacks || !std::has_single_bit<std::uint64_t>(team.packs) ||
      !has_store || !can_stage(p, team)) {
    return false;
  }
  StagedNormParams params = staged_params(p, team);
  LaunchShape shape = one_team_per_row(team, p.grid.rows);
  shape.smem_bytes = params.team_smem_bytes * team.teams_per_cta();
  if (shape.smem_bytes > kMaxDynamicSmemBytes) return false;
  params.prefetch = PrefetchPlan(shape, queue);
  params.prefetch.set_distance_bytes(PrefetchPlan::kDistanceBytes,
                                     {&p.x, &p.residual, &p.gate, &p.scale, &p.shift}, p.grid,
                                     shape);
  with_dtype(p.x.first.dtype, [&]<class T> {
    with_packs<kMaxStagedPacks>(team.packs, [&]<int kWanted> {
      launch(staged_norm_kernel_for<T, std::max(kWanted, kMinStagedPacks)>(p), shape, queue,
             params);
    });
  });
  return true;
}

}  // namespace spotweld
