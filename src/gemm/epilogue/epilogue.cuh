// The end of every matmul kernel: out = activation(product + bias) + residual, rounded once.
#pragma once

#include <cstdint>
#include <type_traits>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "gpu/convert.cuh"

namespace spotweld::gemm {

using gpu::Floats;
using gpu::Pack;

/// In place of a 16-bit type T: either of them, as each row's dtype says.
struct EitherHalf;

/// Calls `run.operator()<Half>()` with the type that T means for a row of this dtype.
template <class T, class Run>
__device__ __forceinline__ auto as_half([[maybe_unused]] DType dtype, Run run) {
  if constexpr (std::is_same_v<T, EitherHalf>) {
    if (dtype == DType::kFloat16) return run.template operator()<__half>();
    return run.template operator()<__nv_bfloat16>();
  } else {
    return run.template operator()<T>();
  }
}

/// N neighbouring columns of rows that hold T or float. Those past the width are left alone.
///
/// It makes no calls, unlike gpu::AnyPack: one would serialize all the wgmmas of its kernel.
template <class T, int N>
class Columns {
 public:
  __device__ Columns(std::int64_t first, std::int64_t width)
      : first_(first), inside_(min(width - first, std::int64_t{N})) {}

  __device__ __forceinline__ Floats<N> load(const Row& row) const {
    if (row.dtype == DType::kFloat32) return load_as<float>(row);
    return as_half<T>(row.dtype, [&]<class Half> { return load_as<Half>(row); });
  }

  __device__ __forceinline__ void store(const Row& row, const Floats<N>& values) const {
    if (row.dtype == DType::kFloat32) return store_as<float>(row, values);
    as_half<T>(row.dtype, [&]<class Half> { store_as<Half>(row, values); });
  }

 private:
  __device__ bool are_packs(const Row& row) const {
    return inside_ == N && row.aligned_to(gpu::kPackBytes);
  }

  template <class Element, int kEach = gpu::kPackSize<Element>>
  __device__ __forceinline__ Floats<N> load_as(const Row& row) const {
    if constexpr (N % kEach == 0) {
      if (are_packs(row)) {
        Floats<kEach> parts[N / kEach];
        const auto* packs = reinterpret_cast<const uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kEach; ++i) parts[i] = Pack<Element>{packs[i]}.widen();
        return Floats<N>::from([&](int i) { return parts[i / kEach][i % kEach]; });
      }
    }
    const Element* start = row.as<Element>() + first_ * row.step;
    return Floats<N>::from(
        [&](int i) { return i < inside_ ? static_cast<float>(start[i * row.step]) : 0; });
  }

  template <class Element, int kEach = gpu::kPackSize<Element>>
  __device__ __forceinline__ void store_as(const Row& row, const Floats<N>& values) const {
    if constexpr (N % kEach == 0) {
      if (are_packs(row)) {
        auto* packs = reinterpret_cast<uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kEach; ++i) {
          packs[i] = Pack<Element>::narrow(values.template part<kEach>(i)).bits;
        }
        return;
      }
    }
    Element* start = row.as<Element>() + first_ * row.step;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < inside_) start[i * row.step] = static_cast<Element>(values[i]);
    }
  }

  std::int64_t first_;
  int inside_;
};

/// The part of the output that may be written.
struct Region {
  std::int64_t first_row, end_row, end_column;

  __device__ bool contains(std::int64_t row, std::int64_t column) const {
    return first_row <= row && row < end_row && column < end_column;
  }
};

template <class T, int N, class Layout>
__device__ __forceinline__ Floats<N> apply(const EpilogueOn<Layout>& epilogue, std::int64_t row,
                                           const Columns<T, N>& columns, Floats<N> y) {
  if (epilogue.bias) y = y + columns.load(epilogue.bias);
  if (epilogue.activation != Activation::kNone) y = activate(epilogue.activation, y);
  if (epilogue.residual) y = y + columns.load(epilogue.residual[row]);
  return y;
}

struct NoFunctor {};

/// An Output finishes N products from `column` on, a multiple of N, as far as they are inside a
/// region. Neighbouring lanes bring it kWidth columns of a row together.
///
/// This one writes T or float, after a user's `functor(row, column, value)` if there is one.
template <class T, class Layout = Matrix, class Functor = NoFunctor>
struct PlainOutput {
  static constexpr int kWidth = 32;
  static constexpr bool kPlain = true;
  static constexpr bool kHasFunctor = !std::is_same_v<Functor, NoFunctor>;
  using Half = T;

  EpilogueOn<Layout> epilogue;
  Functor functor = {};

  /// Calls the functor only for elements that exist.
  __device__ __forceinline__ float map(const Region& region, std::int64_t row, std::int64_t column,
                                       float value) const {
    if constexpr (kHasFunctor) {
      if (region.contains(row, column)) return functor(row, column, value);
    }
    return value;
  }

  template <int N>
  __device__ __forceinline__ void operator()(const Region& region, std::int64_t row,
                                             std::int64_t column, Floats<N> y) const {
    if (!region.contains(row, column)) return;
    const Columns<T, N> columns(column, region.end_column);
    y = apply(epilogue, row, columns, y);
    columns.store(epilogue.out[row],
                  Floats<N>::from([&](int i) { return map(region, row, column + i, y[i]); }));
  }
};

}  // namespace spotweld::gemm
