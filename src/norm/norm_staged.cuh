// What the two kernels for misaligned rows share: the work on one row, from the time when its
// inputs are in smem (gpu/rows/staged.cuh).
//
// The formula and the rounding are those of norm_registers.cuh. Each thread holds the same packs of
// r as it would there and sums them in the same order, so the results are bit-identical.
//
// The outputs leave through the buffers of x and the residual. A CTA writes only after it has read
// all its columns, so an output may alias an input.
#pragma once

#include "gpu/rows/staged.cuh"
#include "norm/norm_math.hpp"
#include "quant/cuda/store.cuh"

namespace spotweld::gpu {

/// True if every row is contiguous, and the output is one that normalize_staged() can write.
inline bool can_stage(const NormParams& p, const RowTeam& team) {
  bool can = p.grid.compact() && is_stageable(p.out.data) && is_stageable(p.residual_out) &&
             p.out.scale.compact() && p.out.static_scale.compact() &&
             (p.out.encoding != Encoding::kFp8 ||
              (p.out.fp8.rows == 1 && fits_fp8_store(p.out, p.x.first.dtype, team.threads)));
  p.for_each_matrix([&](const Rows& rows) { can = can && is_stageable(rows); });
  p.for_each_vector([&](const Row& vector) { can = can && vector.step == 1; });
  return can;
}

/// True for a plain RMSNorm or LayerNorm, whose output may be quantized.
inline bool reads_only_x(const NormParams& p) {
  return !p.residual && !p.gate && !p.scale && !p.shift && !p.input_scale && !p.residual_out;
}

/// Loads the columns at `where` one by one, from a contiguous row of T or float. Those past `width`
/// are zero. A call of load_unaligned(), however seldom it ran, would make these kernels spill.
template <class T>
__device__ __forceinline__ Values<T> load_by_element(const Row& row,
                                                     const AlignedPackCoord<T>& where, int width) {
  const auto load_from = [&](const auto* first) {
    const int count = width - where.column;
    return Values<T>::from([&](int i) { return i < count ? static_cast<float>(first[i]) : 0; });
  };
  if (sizeof(T) == 4 || row.dtype == DType::kFloat32) {
    return load_from(row.as<float>() + where.column);
  }
  return load_from(row.as<T>() + where.column);
}

/// The size of the codes of `columns` columns.
__device__ __forceinline__ int code_bytes(const EncodedRows& out, int columns) {
  return out.encoding == Encoding::kNvfp4 ? (columns + 1) >> 1 : columns;
}

/// One row's place in the grid and in smem.
struct StagedRow {
  CompactRowIndex index;
  CtaColumns columns;
  std::byte* x_buffer;
  std::byte* residual_buffer;
};

/// Quantizes the packs `y` into the buffer of x, and writes their scales.
template <class Store, class T, int kPacks>
__device__ __forceinline__ void quantize_staged(EncodedRows out, const StagedRow& row,
                                                const RowFragment<T, kPacks>& fragment,
                                                const Pack<T> (&y)[kPacks], auto& team) {
  out.data = {{row.x_buffer - code_bytes(out, row.columns.first)}};
  out.fp8.rows = 1;
  Store store(out, row.index);
  store.begin(fragment);
  fragment.for_each([&](auto where) { store.put(where, y[where.index]); });
  store.finish(fragment, team);
}

/// Normalizes a row, and leaves its outputs in their buffers, ready to be written. `reader(where)`
/// returns the `read` callback of norm_math.hpp for one pack of the `operands`. Their columns past
/// the end of the row are zero. kIsRms says that the statistic is known at compile time to be the
/// root mean square.
template <class T, int kPacks, bool kQuantized, bool kIsRms>
__device__ __forceinline__ void normalize_staged(const NormParams& p, const StagedRow& row,
                                                 const auto& operands, auto reader,
                                                 float input_scale, auto& team) {
  const RowFragment<T, kPacks> fragment(blockIdx.y, p.grid.width);
  const auto zero_past_end = [&](auto where, const Values<T>& values) {
    const int count = static_cast<int>(p.grid.width) - where.column;
    return Values<T>::from([&](int i) { return i < count ? values[i] : 0; });
  };
  const auto put = [](std::byte* buffer, auto where, const Pack<T>& pack) {
    *reinterpret_cast<uint4*>(buffer + staged_offset(where.index)) = pack.bits;
  };

  auto r = fragment.join(
      [&](auto where) { return residual_sum(p, operands, input_scale, reader(where)); });
  const auto team_moments = [&] {
    Moments moments = {};
    fragment.for_each(r, [&](auto where, const auto& d) {
      Moments own{kIsRms ? 0 : d.sum(), d.sum_of_squares()};
      materialize(own.squares);  // Behind a branch, the pack would be widened twice.
      if (where.inside) moments = moments + own;
    });
    if constexpr (kIsRms) {
      return Moments{0, team.sum(moments.squares)};
    } else {
      return team.sum(moments);
    }
  };
  Moments moments = team_moments();
  // The buffers are free once every thread has its r. A larger team's reduction has a barrier.
  __syncwarp();
  if (p.residual_out) {
    fragment.for_each(r, [&](auto where, const auto& values) {
      put(row.residual_buffer, where, Pack<T>::narrow(values));
    });
  }

  if (p.out.data) {
    if constexpr (!kIsRms) {
      if (const float pivot = second_pass_pivot(p, moments);
          p.statistic != Statistic::kRootMeanSquare && team.any_team(pivot != 0)) {
        r = fragment.join([&](auto where) {
          const Values<T> values = r.template part<kPackSize<T>>(where.index);
          return zero_past_end(where, values - values.all(pivot));
        });
        moments = team_moments();
      }
    }
    Pack<T> y[kPacks];
    fragment.for_each(Standardizer(p, moments)(r), [&](auto where, const auto& n) {
      Values<T> values = modulate(p, operands, n, reader(where));
      const bool is_partial = static_cast<unsigned>(p.grid.width) < where.column + kPackSize<T>;
      if (kQuantized && is_partial) values = zero_past_end(where, values);  // For the amax.
      y[where.index] = Pack<T>::narrow(values);
      if (!kQuantized) put(row.x_buffer, where, y[where.index]);
    });
    if constexpr (kQuantized) {
      if (p.out.encoding == Encoding::kFp8) {
        quantize_staged<Fp8Store<T, kPacks>>(p.out, row, fragment, y, team);
      } else {
        quantize_staged<BlockScaledStore<T, AlignedPackCoord>>(p.out, row, fragment, y, team);
      }
    }
  }
  team_sync();
}

/// A CTA's share of a row of an output of T.
template <class T, int kPacks>
__device__ __forceinline__ auto plain_output(const Rows& rows, const StagedRow& row) {
  return StagedOutput<sizeof(T), kPacks>(rows[row.index].data + row.columns.first * sizeof(T),
                                         row.columns.count * sizeof(T));
}

/// The same for the normalized output, which may be quantized.
template <class T, int kPacks, bool kQuantized>
__device__ __forceinline__ auto normalized_output(const EncodedRows& out, const StagedRow& row) {
  if constexpr (kQuantized) {
    return StagedOutput<1, kPacks / 2>(
        out.data[row.index].data + code_bytes(out, row.columns.first),
        code_bytes(out, row.columns.count));
  } else {
    return plain_output<T, kPacks>(out.data, row);
  }
}

}  // namespace spotweld::gpu
