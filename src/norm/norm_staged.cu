// The norm kernel for contiguous rows that are not aligned to 16 bytes, with a plain output.
//
// The formula and the rounding are those of norm_registers.cuh. Each thread holds the same packs of
// r as it would there and sums them in the same order, so the results are bit-identical. But every
// row in the dtype of x passes through smem on its way in or out (gpu/rows/staged.cuh). The vectors
// and any FP32 modulation are read from global memory where they are used.
//
// The outputs reuse the buffers of x and the residual. A CTA writes only after it has read all its
// columns, so an output may alias an input.
//
// Instruction issue is the limit, so the work that a row needs only once is left to a few threads.
#include <algorithm>
#include <bit>

#include "gpu/rows/prefetch.cuh"
#include "gpu/rows/staged.cuh"
#include "norm/norm_math.hpp"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kMinStagedPacks = 2, kMaxStagedPacks = 4;

/// The inputs that may differ from row to row, in the order of NormParams::for_each_matrix().
enum Matrix : std::uint8_t { kX, kResidual, kGate, kScale, kShift, kMatrices };

struct StagedNormParams {
  NormParams norm;
  PrefetchPlan prefetch = {};
  unsigned smem_offset[kMatrices] = {};  ///< Where each input's buffer is, within a team's smem.
  unsigned team_smem_bytes = 0;
  /// The leading columns in which every operand that is not staged has whole, aligned packs.
  unsigned aligned_columns = 0;
};

/// True for a plain RMSNorm or LayerNorm. It moves too few bytes to hide the tests for the operands
/// that it lacks, so it has a kernel without them.
bool reads_only_x(const NormParams& p) {
  return !p.residual && !p.gate && !p.scale && !p.shift && !p.input_scale && !p.residual_out;
}

/// A copy of `p` in which everything that the choice of kernel implies is a constant.
template <class T, bool kOnlyX>
__device__ __forceinline__ NormParams with_staged_constants(NormParams p) {
  p.x.first = assume_present(assume_dtype<T>(p.x.first));
  p.residual.first = assume_dtype<T>(p.residual.first);
  if constexpr (kOnlyX) {
    p.residual = p.gate = p.scale = p.shift = p.residual_out = {};
    p.gate_bias = p.scale_bias = p.shift_bias = {};
    p.input_scale = nullptr;
    p.out.data.first.present = true;
  }
  return p;
}

/// A row of one input: staged if it has the dtype of x, and otherwise FP32 in global memory.
template <class T, int kPacks>
struct Input {
  Row row;
  StagedRow<T, kPacks> staged;

  __device__ bool is_float32() const { return sizeof(T) == 2 && row.dtype == DType::kFloat32; }
};

/// The `read` callback of norm_math.hpp, for one pack.
template <class T, int kPacks>
struct PackReader {
  const StagedNormParams& params;
  AlignedPackCoord<T> where;

  __device__ __forceinline__ Values<T> operator()(const Row& row) const {
    if (where.column < params.aligned_columns) return load<T>(row, where);
    return sizeof(T) == 4 || row.dtype == DType::kFloat32 ? by_element(row.as<float>())
                                                          : by_element(row.as<T>());
  }
  __device__ __forceinline__ Values<T> operator()(const Input<T, kPacks>& input) const {
    if (input.is_float32()) return (*this)(assume_dtype<float>(input.row));
    return input.staged.get(where.index).widen();
  }

  /// A call of load_unaligned() here, however seldom it ran, would make the kernel spill.
  template <class Element>
  __device__ __forceinline__ Values<T> by_element(const Element* row) const {
    const int count = params.norm.grid.width - where.column;
    const Element* first = row + where.column;
    return Values<T>::from([&](int i) { return i < count ? static_cast<float>(first[i]) : 0; });
  }
};

/// Prefetches this CTA's share of a later row into L2. It also prefetches its own row in the first
/// wave, and always for FP32 modulation, which is loaded only at its use. One thread calls this.
template <class T, int kPacks>
__device__ __forceinline__ void prefetch_rows(const NormParams& p, const PrefetchPlan& plan,
                                              const CompactRowIndex& index) {
  p.for_each_matrix([&](const Rows& rows) {
    if (rows.broadcast()) return;
    const auto request = [&](const Row& row) {
      const RowShare share = RowShare::of<T, kPacks>(row, element_bytes(row), p.grid.width);
      if (share.body_bytes != 0) prefetch_l2(share.body(), share.body_bytes);
    };
    if (plan.in_first_wave() || rows.first.dtype != kDTypeOf<T>) request(rows[index]);
    if (plan.looks_ahead()) request(plan.row_ahead(rows[index], rows));
  });
}

/// The kernel's __maxnreg__. Fewer registers raise the occupancy, until the kernel spills.
constexpr int staged_register_limit(int packs, bool only_x) {
  if (packs == kMinStagedPacks) return only_x ? 48 : 72;
  return only_x ? 64 : RowTeam::kMaxRegisters;
}

template <class T, int kPacks, bool kOnlyX>
__global__ __maxnreg__(staged_register_limit(kPacks, kOnlyX)) void staged_norm_kernel(
    const __grid_constant__ StagedNormParams params) {
  using Staged = StagedRow<T, kPacks>;
  const NormParams p = with_staged_constants<T, kOnlyX>(params.norm);
  pdl_launch_dependents();
  const auto row = team_row<std::uint32_t>();
  if (row >= static_cast<std::uint32_t>(p.grid.rows)) return;
  TeamReducer team;
  const CompactRowIndex index = p.grid.locate(row);
  if (threadIdx.x == blockDim.x - 1) prefetch_rows<T, kPacks>(p, params.prefetch, index);

  extern __shared__ __align__(16) std::byte smem_rows[];
  const auto staged_in = [&](Matrix buffer, const Rows& rows) {
    return Staged(rows[index], p.grid.width,
                  smem_rows + threadIdx.y * params.team_smem_bytes + params.smem_offset[buffer]);
  };
  const auto input_of = [&](Matrix buffer, const Rows& rows) {
    return Input<T, kPacks>{rows[index], staged_in(buffer, rows)};
  };
  NormOperands<Input<T, kPacks>> inputs{input_of(kX, p.x),
                                        input_of(kResidual, p.residual),
                                        input_of(kGate, p.gate),
                                        input_of(kScale, p.scale),
                                        input_of(kShift, p.shift),
                                        p.weight,
                                        p.bias};
  const auto for_each_input = [&](auto run) {
    const auto visit = [&](auto&... input) {
      (..., (input.row && !input.is_float32() ? run(input.staged) : void()));
    };
    visit(inputs.x, inputs.residual, inputs.gate, inputs.scale, inputs.shift);
  };
  pdl_wait();

  for_each_input([](Staged& input) { input.fetch_body(); });
  const float input_scale = p.load_input_scale();
  if (Staged::moves_ends()) {
    for_each_input([](Staged& input) { input.fetch_ends(); });
    for_each_input([](Staged& input) { input.stage_ends(); });
  }
  cp_async_wait_all();
  team_sync();

  const RowFragment<T, kPacks> fragment(blockIdx.y, p.grid.width);
  const auto reader = [&](auto where) { return PackReader<T, kPacks>{params, where}; };
  auto r = fragment.join(
      [&](auto where) { return residual_sum(p, inputs, input_scale, reader(where)); });
  const auto team_moments = [&] {
    Moments moments = {};
    fragment.for_each(r, [&](auto where, const auto& d) {
      if (where.inside) moments = moments + Moments{d.sum(), d.sum_of_squares()};
    });
    return team.sum(moments);
  };
  const bool is_rms = p.statistic == Statistic::kRootMeanSquare;
  Moments moments = team_moments();
  // The buffers of x and the residual are free once every thread has its r. A team that is larger
  // than a warp has just passed a barrier in its reduction.
  __syncwarp();
  const Staged residual_out = staged_in(kResidual, p.residual_out);
  const Staged out = staged_in(kX, p.out.data);
  if (p.residual_out) {
    fragment.for_each(r, [&](auto where, const auto& values) {
      residual_out.put(where.index, Pack<T>::narrow(values));
    });
  }

  if (p.out.data) {
    if (const float pivot = second_pass_pivot(p, moments); !is_rms && team.any_team(pivot != 0)) {
      r = fragment.join([&](auto where) {
        const Values<T> values = r.template part<kPackSize<T>>(where.index);
        return AnyPackCoord<T>(where.column, p.grid.width).inside_or(values - values.all(pivot), 0);
      });
      moments = team_moments();
    }
    fragment.for_each(Standardizer(p, moments)(r), [&](auto where, const auto& n) {
      out.put(where.index, Pack<T>::narrow(modulate(p, inputs, n, reader(where))));
    });
  }
  team_sync();
  if (p.residual_out) residual_out.write_body();
  if (p.out.data) out.write_body();
  if (Staged::moves_ends()) {
    if (p.residual_out) residual_out.write_ends();
    if (p.out.data) out.write_ends();
  }
}

/// Lays out a team's buffers. The prefetch plan is left for the launch to fill in.
StagedNormParams staged_params(const NormParams& p, const RowTeam& team) {
  const DType dtype = p.x.first.dtype;
  const unsigned buffer_bytes =
      staging_bytes(std::max<int>(team.packs, kMinStagedPacks), team.threads);
  StagedNormParams params{p};
  bool aligned = true;
  int matrix = kX;
  p.for_each_matrix([&](const Rows& rows) {
    const bool is_staged = rows && rows.first.dtype == dtype;
    aligned = aligned && (is_staged || rows.aligned_to(kPackBytes));
    params.smem_offset[matrix] = params.team_smem_bytes;
    const bool has_buffer = is_staged || (matrix == kResidual && p.residual_out);
    if (has_buffer) params.team_smem_bytes += buffer_bytes;
    ++matrix;
  });
  p.for_each_vector([&](const Row& vector) { aligned = aligned && vector.aligned_to(kPackBytes); });
  const int pack_size = kPackBytes / size_of(dtype);
  if (aligned) params.aligned_columns = p.grid.width / pack_size * pack_size;
  return params;
}

/// Chooses the prefetch distance. Unlike the register kernel, this one gains from a prefetch even
/// when five inputs stream from memory.
PrefetchPlan plan_staged_prefetch(const NormParams& p, const LaunchShape& shape,
                                  const Queue& queue) {
  int streams = 0;
  p.for_each_matrix([&](const Rows& rows) { streams += !rows.broadcast(); });
  PrefetchPlan plan(shape, queue);
  plan.set_distance_bytes(PrefetchPlan::kDistanceBytes / (streams == 1 ? 1 : 2),
                          {&p.x, &p.residual, &p.gate, &p.scale, &p.shift}, p.grid, shape);
  return plan;
}

}  // namespace

bool fits_staged_norm(const NormParams& p, const RowTeam& team) {
  const auto contiguous = [](const Rows& rows) { return rows.compact() && rows.first.step == 1; };
  bool fits = team.packs <= kMaxStagedPacks && std::has_single_bit<std::uint64_t>(team.packs) &&
              p.grid.compact() && p.out.encoding == Encoding::kPlain && contiguous(p.out.data) &&
              contiguous(p.residual_out);
  p.for_each_matrix([&](const Rows& rows) { fits = fits && contiguous(rows); });
  p.for_each_vector([&](const Row& vector) { fits = fits && vector.step == 1; });
  return fits &&
         staged_params(p, team).team_smem_bytes * team.teams_per_cta() <= kMaxDynamicSmemBytes;
}

void staged_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  StagedNormParams params = staged_params(p, team);
  LaunchShape shape = one_team_per_row(team, p.grid.rows);
  shape.smem_bytes = params.team_smem_bytes * team.teams_per_cta();
  params.prefetch = plan_staged_prefetch(p, shape, queue);
  with_dtype(p.x.first.dtype, [&]<class T> {
    with_packs<kMaxStagedPacks>(team.packs, [&]<int kWanted> {
      constexpr int kPacks = std::max(kWanted, kMinStagedPacks);
      launch(reads_only_x(p) ? staged_norm_kernel<T, kPacks, true>
                             : staged_norm_kernel<T, kPacks, false>,
             shape, queue, params);
    });
  });
}

}  // namespace spotweld
