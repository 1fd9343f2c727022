// The activations on the CPU: out = function(x) * up in FP32, rounded once. Each thread takes
// segments of rows.
#include <cstdint>
#include <type_traits>

#include "activation/activation_functions.hpp"
#include "activation/activation_params.hpp"
#include "quant/cpu/fp8_cpu.hpp"
#include "quant/cpu/store_cpu.hpp"
#include "simd/math.hpp"
#include "simd/parallel.hpp"

namespace spotweld {
namespace {

using namespace simd;

/// exact_gelu of every value of a 16-bit dtype. A lookup gives the same bits as the formula, in a
/// third less time.
template <class T>
struct GeluTable {
  static constexpr int kCodes = 1 << 16;
  float values[kCodes];

  GeluTable() {
    for (int first = 0; first < kCodes; first += kLanes) {
      std::uint16_t codes[kLanes];
      for (int i = 0; i < kLanes; ++i) codes[i] = first + i;
      const Floats y =
          exact_gelu(load_as<T>({reinterpret_cast<std::byte*>(codes)}, {0, kLanes, true}));
      __builtin_memcpy(values + first, &y, sizeof y);
    }
  }
};

/// Processes columns [begin, end) of one row. `function(x, columns)` loads a chunk of x and returns
/// its activation.
template <class T, class Function>
__attribute__((flatten)) void activate_segment(const ActivationParams& p, const RowIndex& index,
                                               std::int64_t begin, std::int64_t end,
                                               Function function) {
  constexpr int kPrefetchBytes = 2048;
  const Row x = p.x[index];
  const Row up = p.up[index];
  const auto activated = [&](Columns columns) {
    prefetch<T>(x, columns, kPrefetchBytes);
    prefetch<T>(up, columns, kPrefetchBytes);
    const Floats y = function(x, columns);
    return up ? y * load_as<T>(up, columns) : y;
  };
  if (p.out.encoding == Encoding::kFp8) {
    return write_fp8(p.out, index, begin, end, ValueSource::of<T>(activated));
  }
  const Row destination = p.out.data[index];
  const RowStore<T> out(p.out, index, begin);
  const bool dense = x.step == 1 && (!up || up.step == 1) && p.out.plain_and_contiguous();
  for_each_chunk(begin, end, dense, [&](Columns columns) {
    if (dense) prefetch<T>(destination, columns, kPrefetchBytes);
    out.put(columns, activated(columns));
  });
}

template <class T>
void activate_all(const ActivationParams& p) {
  const auto run = [&](auto function) {
    const std::int64_t columns = p.out.segment_columns(kSegmentColumns);
    for_each_segment(p.grid, columns,
                     [&](const RowIndex& index, std::int64_t begin, std::int64_t end) {
                       activate_segment<T>(p, index, begin, end, function);
                     });
  };
  if constexpr (!std::is_same_v<T, Float32>) {
    if (p.function == Activation::kGelu) {
      static const GeluTable<T> kTable;
      return run(
          [](const Row& x, Columns at) { return look_up(kTable.values, load_as<Code>(x, at)); });
    }
  }
  run([function = p.function](const Row& x, Columns at) {
    return activate(function, load_as<T>(x, at));
  });
}

}  // namespace

template <>
void activation_cpu<kThisIsa>(const ActivationParams& p) {
  with_dtype(p.x.first.dtype, [&]<class T> { activate_all<T>(p); });
}

}  // namespace spotweld
