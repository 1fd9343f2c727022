// What the entry points of the quantized matmuls hand to their back ends. All extents are below
// 2^31, so rows and columns are counted in 32 bits.
//
// A "code" is the stored bits of a quantized value or of a scale, and a "block" is the rectangle of
// values that share one scale.
#pragma once

#include <cstdint>

#include "core/fast_divmod.hpp"
#include "core/fault.hpp"
#include "gemm/gemm_params.hpp"
#include "quant/formats/fp8.hpp"
#include "quant/formats/scale_tiles.hpp"

namespace spotweld {

/// The block size of an axis that has a single scale. Every index divided by it is 0.
inline constexpr std::int64_t kWholeAxis = std::int64_t{1} << 31;

/// The columns under one scale of FP8_GROUP, and the side of FP8_BLOCK.
inline constexpr int kGroupColumns = 128;

/// A quantized operand of [rows, K], or one such matrix for each expert.
struct ScaledMatrix {
  Matrix codes;  ///< Addressed in bytes, with the scheme's dtype.
  /// One row for each row of blocks, in the scheme's scale dtype. If `tiled`, only its start is
  /// used.
  Matrix scales;
  FastDivmod block_rows, block_columns;
  bool tiled = false;  ///< The scales have the swizzled layout of MXFP8 and NVFP4.
  ScaleTiles tiles = {};
  const float* global_scale = nullptr;
  std::int64_t expert_code_bytes = 0, expert_scale_bytes = 0;

  SPOTWELD_INLINE DType dtype() const { return codes.first.dtype; }

  SPOTWELD_INLINE Row codes_of(std::uint32_t row, int expert = 0) const {
    Row result = codes[row];
    result.data += expert * expert_code_bytes;
    return result;
  }

  /// The scales of the blocks that a row passes through.
  SPOTWELD_INLINE Row scales_of(std::uint32_t row, int expert = 0) const {
    Row result = scales[tiled ? 0 : block_rows(row).quotient];
    result.data += expert * expert_scale_bytes + (tiled ? tiles.row_offset(row) : 0);
    return result;
  }

  /// The code at a column of codes_of(), in the low bits.
  SPOTWELD_INLINE std::uint32_t code(const Row& row, std::uint32_t column) const {
    if (dtype() != DType::kFloat4E2M1x2) return row.as<std::uint8_t>()[column * row.step];
    return row.as<std::uint8_t>()[column / 2 * row.step] >> (column % 2 * 4) & 0xF;
  }

  SPOTWELD_INLINE float decode(std::uint32_t code) const {
    return dtype() == DType::kFloat4E2M1x2 ? decode_e2m1(code) : decode_fp8(dtype(), code);
  }

  /// scale() for FP8 schemes, split into its load and its conversion, so that a kernel can do other
  /// work while the load is in flight.
  SPOTWELD_INLINE std::uint32_t scale_code(const Row& row, std::uint32_t column) const {
    return ScaleType{row.dtype}.load(row, block_columns(column).quotient);
  }
  SPOTWELD_INLINE float scale_of(std::uint32_t code) const {
    return ScaleType{scales.first.dtype}.decode(code);
  }

  /// The multiplier for the code at `column`. `row` comes from scales_of().
  SPOTWELD_INLINE float scale(const Row& row, std::uint32_t column) const {
    if (!tiled && row.dtype != DType::kFloat8E4M3) return scale_of(scale_code(row, column));
    const std::int64_t block = block_columns(column).quotient;
    const std::uint32_t code =
        row.as<std::uint8_t>()[tiled ? ScaleTiles::block_offset(block) : block * row.step];
    if (row.dtype == DType::kFloat8E8M0) return decode_e8m0(code);
    return global_scale ? decode_e4m3(code) / *global_scale : decode_e4m3(code);
  }
};

/// The routing of a grouped matmul: rows offsets[g] to offsets[g + 1] use expert expert_ids[g]. The
/// values come from the user's tensors unchecked, so every accessor clamps them.
struct Groups {
  static constexpr int kZeros = -1;      ///< The id whose rows are zeros.
  static constexpr int kBadExpert = -2;  ///< Any id that is out of range. Its rows are NaN.

  struct Group {
    int begin, end;  ///< Clamped so that 0 <= begin <= end <= rows.
    int expert;
  };

  Row offsets, expert_ids;  ///< Absent unless the matmul is grouped.
  int count = 0, experts = 0;

  SPOTWELD_INLINE explicit operator bool() const { return offsets.present; }

  SPOTWELD_INLINE Group at(int index, std::int64_t rows) const {
    const auto clamped = [rows](std::int64_t row, std::int64_t least) {
      return static_cast<int>(row < least ? least : row < rows ? row : rows);
    };
    const int begin = clamped(offsets.index_at(index), 0);
    const std::int64_t id = expert_ids.index_at(index);
    return {begin, clamped(offsets.index_at(index + 1), begin),
            id >= kZeros && id < experts ? static_cast<int>(id) : kBadExpert};
  }

  /// The rows in no group are those before the first group, and those after the last.
  SPOTWELD_INLINE Group before_first(std::int64_t rows) const {
    return {0, row_at(0, rows), kZeros};
  }
  SPOTWELD_INLINE Group after_last(std::int64_t rows) const {
    return {row_at(count, rows), static_cast<int>(rows), kZeros};
  }

  /// Checks offset number `index`, from 0 to `count`, and the id of the group that starts there.
  SPOTWELD_INLINE Fault fault_at(int index, std::int64_t rows) const {
    const std::int64_t offset = offsets.index_at(index);
    const int previous = row_at(index > 0 ? index - 1 : 0, rows);
    if (offset < 0 || offset > rows) {
      return {Fault::kOffset, 0, static_cast<std::uint32_t>(rows), offset};
    }
    if (offset < previous) {
      return {Fault::kFallingOffset, 0, static_cast<std::uint32_t>(previous), offset};
    }
    if (index == count) return {};
    return Fault::of_index(Fault::kExpert, expert_ids.index_at(index), experts);
  }

 private:
  /// Offset number `index`, clamped to the output.
  SPOTWELD_INLINE int row_at(int index, std::int64_t rows) const {
    const std::int64_t row = offsets.index_at(index);
    return static_cast<int>(row < 0 ? 0 : row < rows ? row : rows);
  }
};

/// What a grouped matmul needs for the work that belongs to no tile.
struct GroupOptions {
  bool zeroes_ungrouped = false;  ///< If false, the rows in no group are left alone.
  FaultSink faults = {};
};

/// An output of E4M3 or E5M2 codes, with a dynamic scale for every kGroupColumns of a row.
struct GroupQuantization {
  Matrix scales;  ///< Absent for a plain output.
  ScaleRule rule;
  bool reciprocal = false;
  /// The values are first rounded to this dtype, as a plain output would be.
  DType rounding = DType::kFloat32;

  SPOTWELD_INLINE explicit operator bool() const { return scales.first.present; }
};

/// out = epilogue(a @ b^T). The operands' blocks are equally wide, unless one has kWholeAxis. The
/// bias, the residual and a plain output may each be float32, float16 or bfloat16. A grouped matmul
/// has a plain output and no epilogue.
struct ScaledParams {
  GemmShape shape = {};
  ScaledMatrix a, b;
  /// With `quantization`, `epilogue.out` holds the codes, in the scheme's dtype.
  EpilogueParams epilogue;
  GroupQuantization quantization;
  Groups groups;
  GroupOptions group_options;
};

template <simd::Isa>
void scaled_mm_cpu(const ScaledParams& p);
void scaled_mm_cuda(const ScaledParams& p, const gpu::Queue& queue);

/// The naive matmuls compute each output as `sum = fma(a * a_scale, b * b_scale, sum)`, with k
/// ascending. They take a plain output and no epilogue.
template <simd::Isa>
void naive_scaled_mm_cpu(const ScaledParams& p);
void naive_scaled_mm_cuda(const ScaledParams& p, const gpu::Queue& queue);

}  // namespace spotweld
