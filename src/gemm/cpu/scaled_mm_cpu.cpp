// The quantized matmuls on the CPU. Both operands are decoded to FP32 on their way into
// `blocked_matmul`, at every M, so a row has the same bits in any batch and in any group.
#include <cstdint>

#include "gemm/cpu/blocked_cpu.hpp"
#include "gemm/cpu/epilogue_cpu.hpp"
#include "gemm/cpu/scaled_operand_cpu.hpp"
#include "gemm/scaled_params.hpp"
#include "quant/cpu/fp8_cpu.hpp"

namespace spotweld {
namespace {

using namespace simd;
using Group = Groups::Group;

/// Writes `value_at(row, columns)` through the epilogue, for every chunk of a group's rows.
template <class Value>
void write_rows(const ScaledParams& p, Group group, std::int64_t cost_of_value, Value value_at) {
  const std::int64_t rows = group.end - group.begin, chunks = ceil_div(p.shape.n, kLanes);
  for_each_task(rows * chunks, rows * p.shape.n * cost_of_value, [&](std::int64_t task) {
    const std::int64_t row = group.begin + task / chunks;
    const Columns columns = chunk_at(task % chunks * kLanes, p.shape.n);
    store_product(p.epilogue, row, columns, value_at(row, columns));
  });
}

/// Calls `multiply(group)` for each group that has rows and an expert, and zeroes the groups with
/// no expert. A dense matmul counts as one group.
template <class Multiply>
void for_each_group(const ScaledParams& p, Multiply multiply) {
  if (!p.groups) return multiply(Group{0, static_cast<int>(p.shape.m), 0});
  const auto zero = [&](Group group) {
    write_rows(p, group, 1, [](std::int64_t, Columns) { return Floats::all(0); });
  };
  if (p.group_options.zeroes_ungrouped) {
    zero(p.groups.before_first(p.shape.m));
    zero(p.groups.after_last(p.shape.m));
  }
  for (int index = 0; index < p.groups.count; ++index) {
    const Group group = p.groups.at(index, p.shape.m);
    if (group.expert < 0) {
      zero(group);
    } else if (group.begin < group.end) {
      multiply(group);
    }
  }
}

/// Describes the quantized output in the form that write_fp8() takes.
SPOTWELD_INLINE EncodedRows encoded_output(const ScaledParams& p) {
  const Matrix &codes = p.epilogue.out, &scales = p.quantization.scales;
  EncodedRows out;
  out.encoding = Encoding::kFp8;
  out.data = {codes.first, {codes.stride_bytes}};
  out.scale = {scales.first, {scales.stride_bytes}};
  out.fp8.dtype = codes.first.dtype;
  out.fp8.reciprocal = p.quantization.reciprocal;
  out.fp8.columns = kGroupColumns;
  out.fp8.rule = p.quantization.rule;
  return out;
}

/// Each tile is one quantization group wide, so it holds all the values that its scales depend on.
void multiply_and_quantize(const ScaledParams& p) {
  static_assert(ProductTile::kMaxColumns == kGroupColumns);
  const EncodedRows out = encoded_output(p);
  const DecodedOperand a{p.a, 0, 0}, b{p.b, 0, 0};
  for_each_product_tile(p.shape, a, b, kGroupColumns, [&](const ProductTile& tile) {
    for (std::int64_t row = tile.rows().first; row < tile.rows().end(); ++row) {
      const auto values = [&](Columns columns) {
        return apply_epilogue(p.epilogue, row, columns, tile.at(row, columns));
      };
      with_dtype(p.quantization.rounding, [&]<class T> {
        write_fp8(out, {row, 0, 0}, tile.columns().first, tile.columns().end(),
                  ValueSource::of<T>(values));
      });
    }
  });
}

float naive_product(const ScaledParams& p, std::uint32_t row, std::uint32_t column, int expert) {
  const Row a = p.a.codes_of(row), a_scales = p.a.scales_of(row);
  const Row b = p.b.codes_of(column, expert), b_scales = p.b.scales_of(column, expert);
  float sum = 0;
  for (std::uint32_t k = 0; k < p.shape.k; ++k) {
    sum = __builtin_fmaf(p.a.decode(p.a.code(a, k)) * p.a.scale(a_scales, k),
                         p.b.decode(p.b.code(b, k)) * p.b.scale(b_scales, k), sum);
  }
  return sum;
}

}  // namespace

template <>
void scaled_mm_cpu<kThisIsa>(const ScaledParams& p) {
  if (p.quantization) return multiply_and_quantize(p);
  for_each_group(p, [&](Group group) {
    const DecodedOperand a{p.a, group.begin, 0}, b{p.b, 0, group.expert};
    blocked_matmul({group.end - group.begin, p.shape.n, p.shape.k}, a, b,
                   [&](std::int64_t row, Columns columns, const Floats& product) {
                     store_product(p.epilogue, group.begin + row, columns, product);
                   });
  });
}

template <>
void naive_scaled_mm_cpu<kThisIsa>(const ScaledParams& p) {
  for_each_group(p, [&](Group group) {
    write_rows(p, group, p.shape.k, [&](std::int64_t row, Columns columns) {
      float products[kLanes] = {};
      for (int i = 0; i < columns.count; ++i) {
        products[i] = naive_product(p, row, columns.first + i, group.expert);
      }
      return __builtin_bit_cast(Floats, products);
    });
  });
}

}  // namespace spotweld
