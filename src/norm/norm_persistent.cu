// The norm kernel for many misaligned 16-bit rows of which only x and the residual differ.
//
// In norm_staged.cu such rows move too few bytes to pay for realigning the operands that they
// share, or for quantizing. Here a CTA takes many rows, and each thread keeps its columns of the
// shared operands in FP32. The CTA's rows are a multiple of 16 apart along the innermost grid axis,
// so they are all aligned alike, and the work that depends on the alignment is done only once.
//
// There are two stages of buffers. A row's inputs arrive while norm_staged.cuh normalizes the one
// before it.
#include <algorithm>

#include "core/fast_divmod.hpp"
#include "gpu/rows/cta_reducer.cuh"
#include "gpu/rows/prefetch.cuh"
#include "norm/norm_staged.cuh"

namespace spotweld {
namespace {

using namespace gpu;

constexpr int kPersistentPacks = 2;

/// A thread's columns of a shared operand.
using HeldValues = Floats<kPersistentPacks * 8>;

/// The operands that a kernel has registers for.
enum class Held : std::uint8_t { kWeight, kWeightAndBias, kModulation };

struct PersistentNormParams {
  NormParams norm;
  FastDivmod ctas_per_axis;  ///< The CTAs that share the innermost axis.
};

/// The kernel's __maxnreg__. With fewer registers it recomputes its offsets for every row.
constexpr int persistent_register_limit(Held held) { return held == Held::kModulation ? 96 : 80; }

/// A stage has a buffer for x and one for the residual. The smem holds two stages, and then the
/// shift's bias, if there is one.
constexpr int persistent_buffer_bytes(int threads) {
  return staging_bytes(kPersistentPacks * threads * kPackBytes);
}

/// A thread's columns of an operand that it has no registers for, in private slots in smem.
class HeldInSmem {
 public:
  static constexpr int kQuads = kPersistentPacks * 2;

  __device__ explicit HeldInSmem(std::byte* smem)
      : first_(reinterpret_cast<float4*>(smem) + threadIdx.x) {}

  __device__ __forceinline__ void put(const HeldValues& values) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      first_[i * blockDim.x] = {values[4 * i], values[4 * i + 1], values[4 * i + 2],
                                values[4 * i + 3]};
    }
  }

  __device__ __forceinline__ Floats<8> get(int pack) const {
    const float4 a = first_[2 * pack * blockDim.x], b = first_[(2 * pack + 1) * blockDim.x];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

 private:
  float4* first_;
};

/// A copy of `p` in which everything that the choice of kernel implies is a constant.
template <Held kHeld>
__device__ __forceinline__ NormParams with_held_constants(NormParams p) {
  p.out.data.first.present = true;
  p.out.fp8 = p.out.fp8.assume_default_format();
  p.statistic = kHeld == Held::kWeight ? Statistic::kRootMeanSquare : Statistic::kMeanAndVariance;
  if constexpr (kHeld == Held::kModulation) {
    p.weight = p.bias = {};
  } else {
    p.residual = p.gate = p.scale = p.shift = p.residual_out = {};
    p.gate_bias = p.scale_bias = p.shift_bias = {};
    p.input_scale = nullptr;
    if constexpr (kHeld == Held::kWeight) p.bias = {}, p.weight.present = true;
  }
  return p;
}

struct StagedSource {
  const std::byte* buffer;
  int skew;
};

/// The `read` callback of norm_math.hpp, for one pack.
template <class T>
struct HeldReader {
  HeldInSmem shift_bias;
  int index;

  __device__ __forceinline__ Values<T> operator()(const StagedSource& input) const {
    return read_staged<T>(input.buffer, input.skew, index);
  }
  __device__ __forceinline__ Values<T> operator()(const HeldValues& held) const {
    return held.part<kPackSize<T>>(index);
  }
  /// The other biases are already added to their operands. This one is added in a step of its own.
  __device__ __forceinline__ Values<T> operator()(const Row& /*shift_bias*/) const {
    return shift_bias.get(index);
  }
};

template <class T, Held kHeld, bool kQuantized>
__global__ __maxnreg__(persistent_register_limit(kHeld)) void persistent_norm_kernel(
    const __grid_constant__ PersistentNormParams params) {
  using Fragment = RowFragment<T, kPersistentPacks>;
  // These remove the code for clusters and for teams that share a CTA.
  __builtin_assume(gridDim.y == 1), __builtin_assume(blockIdx.y == 0);
  __builtin_assume(blockDim.y == 1), __builtin_assume(threadIdx.y == 0);
  __builtin_assume(blockDim.x > kWarpSize);
  NormParams p = with_held_constants<kHeld>(params.norm);
  pdl_launch_dependents();
  const auto axis_rows = static_cast<std::uint32_t>(p.grid.extent[0]);
  const auto [outer, part] = params.ctas_per_axis(blockIdx.x);
  const std::uint32_t step = params.ctas_per_axis.divisor();
  const Copiers copiers = Copiers::whole_team();
  extern __shared__ __align__(16) std::byte smem_stages[];
  const int buffer_bytes = persistent_buffer_bytes(blockDim.x);
  const auto width = static_cast<int>(p.grid.width);
  StagedRow row{
      p.grid.locate(outer * axis_rows + part), {0, width}, smem_stages, smem_stages + buffer_bytes};
  StagedInput x(p.x[row.index].data, width * sizeof(T));
  StagedInput residual(p.residual[row.index].data, width * sizeof(T));
  auto residual_out = plain_output<T, kPersistentPacks>(p.residual_out, row);
  auto out = normalized_output<T, kPersistentPacks, kQuantized>(p.out, row);
  const auto step_bytes = [&](const Rows& rows) { return step * rows.stride_bytes[0]; };
  const auto prefetch = [&](std::uint32_t steps) {
    if (threadIdx.x != blockDim.x / 2) return;
    x.prefetch(steps * step_bytes(p.x));
    if (p.residual) residual.prefetch(steps * step_bytes(p.residual));
  };
  StagedInput::Ends x_ends, residual_ends;
  const auto fetch = [&](std::uint32_t along, std::byte* stage) {
    x.fetch<kPersistentPacks>(stage, copiers, x_ends);
    if (p.residual) residual.fetch<kPersistentPacks>(stage + buffer_bytes, copiers, residual_ends);
    if (along + step < axis_rows) prefetch(1);
  };
  prefetch(0);
  if (part == 0) {  // The shared operands are loaded one after another, so none should miss L2.
    for (const Rows* rows : {&p.gate, &p.scale, &p.shift})
      team_prefetch_l2((*rows)[row.index], 0, width);
    p.for_each_vector([&](const Row& vector) { team_prefetch_l2(vector, 0, width); });
  }
  pdl_wait();

  fetch(row.index.along[0], smem_stages);
  const float input_scale = p.load_input_scale();
  const auto hold = [&](const Row& operand) {
    if (!operand) return HeldValues{};
    const auto load_all = [&](const Row& typed) {
      return Fragment(0, width).join(
          [&](auto where) { return load_by_element(typed, where, width); });
    };
    return operand.dtype == DType::kFloat32 ? load_all(assume_dtype<float>(operand))
                                            : load_all(assume_dtype<T>(operand));
  };
  // The steps of norm_math.hpp that do not depend on the row are done here, and then turned off.
  const HeldInSmem shift_bias(smem_stages + 4 * buffer_bytes);
  if (p.shift_bias) shift_bias.put(hold(p.shift_bias));
  auto gate = hold(p.gate[row.index]);
  if (p.gate_bias) gate = gate + hold(p.gate_bias);
  if (p.input_scale) gate = gate * gate.all(input_scale);
  auto scale = hold(p.scale[row.index]);
  if (p.scale_bias) scale = scale + hold(p.scale_bias);
  const auto shift = hold(p.shift[row.index]), bias = hold(p.bias);
  const auto weight = hold(p.weight) + HeldValues::all(p.weight_offset);
  p.gate_bias = p.scale_bias = {};
  p.input_scale = nullptr;
  p.weight_offset = NormParams::kNoOffset;

#pragma unroll 1
  for (int stage = 0; row.index.along[0] < axis_rows; row.index.along[0] += step) {
    row.x_buffer = smem_stages + stage;
    row.residual_buffer = row.x_buffer + buffer_bytes;
    stage ^= 2 * buffer_bytes;
    x.stage_ends(row.x_buffer, copiers, x_ends);
    if (p.residual) residual.stage_ends(row.residual_buffer, copiers, residual_ends);
    cp_async_wait_all();
    __syncthreads();  // The other stage is free too, because every thread has written its outputs.
    x.advance(step_bytes(p.x));
    residual.advance(step_bytes(p.residual));
    const std::uint32_t next = row.index.along[0] + step;
    if (next < axis_rows) fetch(next, smem_stages + stage);

    const StagedSource x_row{row.x_buffer, x.skew()},
        residual_row{row.residual_buffer, residual.skew()};
    const NormOperands<StagedSource, HeldValues, HeldValues> operands{
        x_row, residual_row, gate, scale, shift, weight, bias};
    const auto reader = [&](auto where) { return HeldReader<T>{shift_bias, where.index}; };
    std::conditional_t<kHeld == Held::kWeight, CtaReducer, TeamReducer> team;
    normalize_staged<T, kPersistentPacks, kQuantized, kHeld == Held::kWeight>(
        p, row, operands, reader, input_scale, team);
    if (p.residual_out) residual_out.write(row.residual_buffer);
    out.write(row.x_buffer);
    residual_out.advance(step_bytes(p.residual_out));
    out.advance(step_bytes(p.out.data));
  }
}

template <class T>
auto persistent_norm_kernel_for(Held held, bool quantized) {
  using enum Held;
  if (held == kWeight) return persistent_norm_kernel<T, kWeight, true>;
  if (held == kWeightAndBias) return persistent_norm_kernel<T, kWeightAndBias, true>;
  return quantized ? persistent_norm_kernel<T, kModulation, true>
                   : persistent_norm_kernel<T, kModulation, false>;
}

/// The CTAs that share one run of the innermost axis, or 0 if they would have too few rows each.
std::uint32_t ctas_per_axis(const RowGrid& grid, const RowTeam& team, Held held,
                            const Queue& queue) {
  constexpr int kSchedulers = 4, kRegistersPerScheduler = 16 * 1024;
  constexpr int kMinRowsPerCta = 3, kMinRowsForTwoWaves = 16;
  const int warps_per_sm =
      kRegistersPerScheduler / (persistent_register_limit(held) * kWarpSize) * kSchedulers;
  const int wave = queue.sm_count() * (warps_per_sm * kWarpSize / team.threads);
  // Modulated rows are limited by memory, and a second wave makes them up to a tenth faster.
  const int waves = held == Held::kModulation && grid.rows >= kMinRowsForTwoWaves * wave ? 2 : 1;
  const std::int64_t wanted = waves * wave / (grid.rows / grid.extent[0]);
  const std::int64_t ctas = std::max<std::int64_t>(wanted / kPackBytes, 1) * kPackBytes;
  return grid.extent[0] < kMinRowsPerCta * ctas ? 0 : ctas;
}

}  // namespace

bool try_persistent_norm(const NormParams& p, const RowTeam& team, const Queue& queue) {
  if (p.x.first.dtype == DType::kFloat32 || team.packs != kPersistentPacks ||
      !CtaReducer::takes(team) || !p.out.data || !can_stage(p, team) ||
      (p.out.encoding == Encoding::kFp8 && !p.out.fp8.default_format)) {
    return false;
  }
  const bool quantized = p.out.encoding != Encoding::kPlain;
  const bool shared = p.gate.broadcast() && p.scale.broadcast() && p.shift.broadcast();
  // The staged kernel already keeps memory busy on a plain norm.
  if (reads_only_x(p) ? !quantized : !shared || p.weight || p.bias) return false;
  const Held held = !reads_only_x(p)                            ? Held::kModulation
                    : p.statistic == Statistic::kRootMeanSquare ? Held::kWeight
                                                                : Held::kWeightAndBias;
  const std::uint32_t ctas = ctas_per_axis(p.grid, team, held, queue);
  const std::size_t smem_bytes = 4 * persistent_buffer_bytes(team.threads) +
                                 (p.shift_bias ? team.threads * sizeof(HeldValues) : 0);
  if (ctas == 0 || smem_bytes > kMaxDynamicSmemBytes) return false;
  const LaunchShape shape{dim3(p.grid.rows / p.grid.extent[0] * ctas), dim3(team.threads),
                          smem_bytes};
  with_half_dtype(p.x.first.dtype, [&]<class T> {
    launch(persistent_norm_kernel_for<T>(held, quantized), shape, queue, {p, FastDivmod(ctas)});
  });
  return true;
}

}  // namespace spotweld
