// merge_attention on the CPU. One thread takes a row. The arithmetic is FP32, and the output is
// rounded once.
#include "attention/merge/merge_params.hpp"
#include "simd/access.hpp"
#include "simd/parallel.hpp"

namespace spotweld::fmha {
namespace {

using namespace simd;

template <class T>
__attribute__((flatten)) void merge_row(const MergeParams& p, const RowIndex& index) {
  const RowMerge merge(*p.lse_a[index].as<float>(), *p.lse_b[index].as<float>());
  const Row a = p.out_a[index], b = p.out_b[index], out = p.out[index];
  for_each_chunk(p.grid.width, [&](Columns columns) {
    store<T>(out, columns, merge(load_as<T>(a, columns), load_as<T>(b, columns)));
  });
  *p.lse[index].as<float>() = merge.lse();
}

}  // namespace

template <>
void merge_attention_cpu<kThisIsa>(const MergeParams& p) {
  with_dtype(p.out.first.dtype, [&]<class T> {
    for_each_row(p.grid, [&](const RowIndex& index) { merge_row<T>(p, index); });
  });
}

}  // namespace spotweld::fmha
