// The norm on the CPU: a thread to a row, in a pass for each sum and one for the output. The
// residual sum waits between them in an FP32 buffer on the stack. Columns past the buffer compute
// it again, which is why nothing is written before the last pass: an output may be one of the
// inputs.
#include "norm/norm_steps.hpp"
#include "quant/cpu/fp8_cpu.hpp"
#include "quant/cpu/store_cpu.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kKeptColumns = 8192;

template <class T>
__attribute__((flatten)) void norm_row(const NormParams& p, const RowIndex& index, bool dense) {
  const NormOperands<Row> row = operands_of(p, index);
  const Row residual_out = p.residual_out[index];
  const float input_scale = p.load_input_scale();
  const std::int64_t width = p.grid.width;
  const auto reader = [](Columns columns) {
    return [columns](const Row& operand) { return load<T>(operand, columns); };
  };
  const auto compute = [&](Columns columns) {
    return residual_sum(p, row, input_scale, reader(columns));
  };
  if (!p.out.data) {
    return for_each_stretch(width, [&](Columns at) { store<T>(residual_out, at, compute(at)); });
  }

  const auto moments_of = [&](auto deviations) {
    RowSum sum;
    RowSum squares;
    for_each_stretch(0, width, dense, [&](Columns columns) {
      const Floats d = deviations(columns).first(columns.count);
      sum.add(columns, d);
      squares.add(columns, d * d);
    });
    return Moments{sum.total(), squares.total()};
  };
  // The first pass only reads and the last only writes, so each prefetches for the other.
  const Row destination = p.out.plain_and_contiguous() ? p.out.data[index] : Row{};
  Floats kept[kKeptColumns / kLanes];
  Moments moments = moments_of([&](Columns columns) {
    prefetch<T>(destination, columns);
    prefetch<T>(residual_out, columns);
    const Floats r = compute(columns);
    if (columns.first < kKeptColumns) kept[columns.first / kLanes] = r;
    return r;
  });
  const auto recall = [&](Columns columns) {
    return columns.first < kKeptColumns ? kept[columns.first / kLanes] : compute(columns);
  };
  const Floats pivot = Floats::all(second_pivot(p, moments));
  if (pivot[0] != 0) moments = moments_of([&](Columns at) { return recall(at) - pivot; });
  const Standardizer standardize(p, moments);

  if (p.out.encoding == Encoding::kFp8) {
    // These captures are copies, so that the other loops' variables can stay in registers.
    const auto normalized = [=, &p, &kept](Columns columns) {
      prefetch<T>(row.x, columns, p.x.stride_bytes[0]);
      prefetch<T>(row.residual, columns, p.residual.stride_bytes[0]);
      const bool is_kept = columns.first < kKeptColumns && columns.first % kLanes == 0;
      const Floats r = is_kept ? kept[columns.first / kLanes]
                               : residual_sum(p, row, input_scale, reader(columns));
      return modulate(p, row, standardize(r - pivot), reader(columns));
    };
    write_fp8(p.out, index, 0, width, ValueSource::of<T>(normalized));
    if (!residual_out) return;
    return for_each_stretch(width, [&](Columns at) { store<T>(residual_out, at, recall(at)); });
  }
  const RowStore<T> out(p.out, index);
  for_each_stretch(0, width, dense, [&](Columns columns) {
    prefetch<T>(row.x, columns, p.x.stride_bytes[0]);
    prefetch<T>(row.residual, columns, p.residual.stride_bytes[0]);
    const Floats r = recall(columns);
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
