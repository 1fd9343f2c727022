// The norm on the CPU: a thread to a row, in three passes (mean, deviations, output). The residual
// sum waits between them in an FP32 buffer on the stack. Columns past the buffer compute it again,
// which is why nothing is written before the last pass: an output may be one of the inputs.
#include "norm/norm_steps.hpp"
#include "quant/store_cpu.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

constexpr int kKeptColumns = 8192;

/// Sums a row in FP32 lanes, and empties them into a double often enough to bound the error.
class RowSum {
 public:
  SPOTWELD_INLINE void add(Columns columns, const Floats& values) {
    lanes_ = lanes_ + values;
    if ((columns.first + kLanes) % kFlushColumns != 0) return;
    flushed_ += lanes_.sum();
    lanes_ = Floats::all(0);
  }

  SPOTWELD_INLINE float total() const { return static_cast<float>(flushed_ + lanes_.sum()); }

 private:
  static constexpr int kFlushColumns = 1024;
  Floats lanes_ = Floats::all(0);
  double flushed_ = 0;
};

template <class T>
__attribute__((flatten)) void norm_row(const NormParams& p, const RowIndex& index) {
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

  Floats kept[kKeptColumns / kLanes];
  RowSum sum;
  for_each_stretch(width, [&](Columns columns) {
    const Floats r = compute(columns);
    if (columns.first < kKeptColumns) kept[columns.first / kLanes] = r;
    sum.add(columns, r.first(columns.count));
  });
  const auto recall = [&](Columns columns) {
    return columns.first < kKeptColumns ? kept[columns.first / kLanes] : compute(columns);
  };
  const Floats mean = Floats::all(sum.total() * p.inverse_width);

  RowSum sum_d;
  RowSum sum_dd;
  for_each_stretch(width, [&](Columns columns) {
    const Floats d = (recall(columns) - mean).first(columns.count);
    sum_d.add(columns, d);
    sum_dd.add(columns, d * d);
  });
  const Standardizer standardize(p, sum_d.total(), sum_dd.total());

  const RowStore<T> out(p.out, index);
  for_each_stretch(width, [&](Columns columns) {
    const Floats r = recall(columns);
    if (residual_out) store<T>(residual_out, columns, r);
    out.put(columns, modulate(p, row, standardize(r - mean), reader(columns)));
  });
}

}  // namespace

template <>
void norm_cpu<kThisIsa>(const NormParams& p) {
  with_dtype(p.x.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) { norm_row<T>(p, index); });
  });
}

}  // namespace spotweld
