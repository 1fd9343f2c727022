// The quantized matmuls on the CPU. Both operands are decoded to FP32 on their way into
// `blocked_matmul`, or into `skinny_matmul` for a few rows and an E4M3 weight.
#include <cstdint>

#include "gemm/cpu/blocked_cpu.hpp"
#include "gemm/cpu/epilogue_cpu.hpp"
#include "gemm/cpu/scaled_operand_cpu.hpp"
#include "gemm/cpu/skinny_cpu.hpp"
#include "gemm/cpu/skinny_weights_cpu.hpp"
#include "gemm/scaled_params.hpp"
#include "quant/cpu/fp8_cpu.hpp"

namespace spotweld {
namespace {

using namespace simd;
using Group = Groups::Group;
using Microkernel = VectorMicrokernel<1>;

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

bool is_skinny(const ScaledParams& p, std::int64_t rows) {
  return rows <= kMaxSkinnyRows && E4m3Weight::suits(p.b);
}

/// Writes some whole quantization groups of a row, from `product_at(columns)`.
template <class Product>
void write_quantized(const ScaledParams& p, const EncodedRows& out, std::int64_t row, Span columns,
                     Product product_at) {
  const auto values = [&](Columns chunk) {
    return apply_epilogue(p.epilogue, row, chunk, product_at(chunk));
  };
  with_dtype(p.quantization.rounding, [&]<class T> {
    write_fp8(out, {row, 0, 0}, columns.first, columns.end(), ValueSource::of<T>(values));
  });
}

/// Each task has whole quantization groups, so it holds all the values that its scales depend on.
void multiply_and_quantize(const ScaledParams& p) {
  const EncodedRows out = encoded_output(p);
  const DecodedOperand a{p.a, 0, 0}, b{p.b, 0, 0};
  if (!is_skinny(p, p.shape.m)) {
    return blocked_matmul<Microkernel>(p.shape, a, b, kGroupColumns, [&](const auto& tile) {
      for (std::int64_t row = tile.rows().first; row < tile.rows().end(); ++row) {
        write_quantized(p, out, row, tile.columns(),
                        [&](Columns chunk) { return tile.at(row, chunk); });
      }
    });
  }
  const E4m3Weight weight{p.b, 0};
  const std::int64_t elements = p.shape.n * (p.shape.k + p.shape.m);
  for_each_task(ceil_div(p.shape.n, kGroupColumns), elements, [&](std::int64_t task) {
    const Span columns = span_at(task * kGroupColumns, kGroupColumns, p.shape.n);
    Floats product[kMaxSkinnyRows][kGroupColumns / kLanes];
    const auto index_of = [&](Columns chunk) { return (chunk.first - columns.first) / kLanes; };
    for_each_chunk(columns.first, columns.end(), false, [&](Columns chunk) {
      const auto& tile = skinny_tile(p.shape, a, weight, chunk);
      for (int row = 0; row < p.shape.m; ++row) {
        product[row][index_of(chunk)] = tile.row(row).first(chunk.count);
      }
    });
    for (int row = 0; row < p.shape.m; ++row) {
      write_quantized(p, out, row, columns,
                      [&](Columns chunk) { return product[row][index_of(chunk)]; });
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
    const GemmShape shape{group.end - group.begin, p.shape.n, p.shape.k};
    const DecodedOperand a{p.a, group.begin, 0}, b{p.b, 0, group.expert};
    const auto emit = [&](std::int64_t row, Columns columns, const Floats& product) {
      store_product(p.epilogue, group.begin + row, columns, product);
    };
    if (is_skinny(p, shape.m)) return skinny_matmul(shape, a, E4m3Weight{p.b, group.expert}, emit);
    blocked_matmul<Microkernel>(shape, a, b, kLanes,
                                [&](const auto& tile) { tile.for_each(emit); });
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
