// The norms on the CPU. One thread takes a row, and makes one or two passes for its moments and a
// last pass for the output.
//
// Between passes, the residual sum is cached in FP32 on the stack. Columns beyond the cache are
// recomputed from the inputs. An output may alias an input, so nothing is written before the last
// pass.
#include "norm/norm_math.hpp"
#include "quant/cpu/fp8_cpu.hpp"
#include "quant/cpu/store_cpu.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kCachedColumns = 8192;

template <class T>
__attribute__((flatten)) void norm_row(const NormParams& p, const RowIndex& index, bool dense) {
  const NormOperands<Row> row = operands_of(p, index);
  const Row residual_out = p.residual_out[index];
  const float input_scale = p.load_input_scale();
  const std::int64_t width = p.grid.width;
  const auto reader = [](Columns columns) {
    return [columns](const Row& operand) { return load<T>(operand, columns); };
  };
  const auto compute_sum = [&](Columns columns) {
    return residual_sum(p, row, input_scale, reader(columns));
  };
  if (!p.out.data) {
    return for_each_chunk(width, [&](Columns at) { store<T>(residual_out, at, compute_sum(at)); });
  }

  const auto moments_of = [&](auto deviations) {
    RowSum sum;
    RowSum squares;
    for_each_chunk(0, width, dense, [&](Columns columns) {
      const Floats d = deviations(columns).first(columns.count);
      sum.add(columns, d);
      squares.add(columns, d * d);
    });
    return Moments{sum.total(), squares.total()};
  };
  // The first pass only reads memory and the last mostly writes it. To keep memory busy, the first
  // prefetches the outputs, and the last prefetches the inputs of the next row.
  const Row destination = p.out.plain_and_contiguous() ? p.out.data[index] : Row{};
  Floats cache[kCachedColumns / kLanes];
  Moments moments = moments_of([&](Columns columns) {
    prefetch<T>(destination, columns);
    prefetch<T>(residual_out, columns);
    const Floats r = compute_sum(columns);
    if (columns.first < kCachedColumns) cache[columns.first / kLanes] = r;
    return r;
  });
  const auto cached_sum = [&](Columns columns) {
    return columns.first < kCachedColumns ? cache[columns.first / kLanes] : compute_sum(columns);
  };
  const Floats pivot = Floats::all(second_pass_pivot(p, moments));
  if (pivot[0] != 0) moments = moments_of([&](Columns at) { return cached_sum(at) - pivot; });
  const Standardizer standardize(p, moments);

  if (p.out.encoding == Encoding::kFp8) {
    // This lambda captures by value. Otherwise the addresses of these variables would escape, and
    // the other loops could not keep them in registers.
    const auto normalized = [=, &p, &cache](Columns columns) {
      prefetch<T>(row.x, columns, p.x.stride_bytes[0]);
      prefetch<T>(row.residual, columns, p.residual.stride_bytes[0]);
      const bool is_cached = columns.first < kCachedColumns && columns.first % kLanes == 0;
      const Floats r = is_cached ? cache[columns.first / kLanes]
                                 : residual_sum(p, row, input_scale, reader(columns));
      return modulate(p, row, standardize(r - pivot), reader(columns));
    };
    write_fp8(p.out, index, 0, width, ValueSource::of<T>(normalized));
    if (!residual_out) return;
    return for_each_chunk(width, [&](Columns at) { store<T>(residual_out, at, cached_sum(at)); });
  }
  const RowStore<T> out(p.out, index);
  for_each_chunk(0, width, dense, [&](Columns columns) {
    prefetch<T>(row.x, columns, p.x.stride_bytes[0]);
    prefetch<T>(row.residual, columns, p.residual.stride_bytes[0]);
    const Floats r = cached_sum(columns);
    if (residual_out) store<T>(residual_out, columns, r);
    out.put(columns, modulate(p, row, standardize(r - pivot), reader(columns)));
  });
}

}  // namespace

template <>
void norm_cpu<kThisIsa>(const NormParams& p) {
  bool dense = p.out.plain_and_contiguous() && p.residual_out.first.step == 1;
  p.for_each_matrix([&](const Rows& rows) { dense = dense && rows.first.step == 1; });
  p.for_each_vector([&](const Row& vector) { dense = dense && vector.step == 1; });
  with_dtype(p.x.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) { norm_row<T>(p, index, dense); });
  });
}

}  // namespace spotweld
