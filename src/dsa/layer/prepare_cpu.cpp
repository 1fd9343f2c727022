// The DSA layer's prepare kernel on the CPU (see prepare_params.hpp). A task is one token.
#include "dsa/layer/prepare_params.hpp"
#include "simd/parallel.hpp"
#include "simd/row_sum.hpp"

namespace spotweld::dsa {

using namespace simd;

template <>
void prepare_cpu<kThisIsa>(const PrepareParams& p) {
  with_dtype(p.out.first.dtype, [&]<class T> {
    for_each_task(p.page_table.num_tokens, p.page_table.num_tokens * p.width, [&](std::int64_t t) {
      p.slots[t] = p.slot_of(t);
      const auto x = [&](Columns at) { return load_as<Float32>(p.x[t], at); };
      RowSum squares;
      for_each_chunk(p.width, [&](Columns at) { squares.add(at, x(at) * x(at)); });
      const Floats rstd = Floats::all(p.inverse_rms(squares.total()));
      for_each_chunk(p.width, [&](Columns at) {
        store<T>(p.out[t], at, x(at) * rstd * load_as<Float32>(p.weight, at));
      });
    });
  });
}

}  // namespace spotweld::dsa
