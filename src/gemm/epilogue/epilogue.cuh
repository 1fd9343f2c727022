// The epilogue that all the GPU matmuls share: out = activation(acc + bias) + residual, computed in
// FP32 and rounded once.
#pragma once

#include <cstdint>
#include <type_traits>

#include "activation/activation_functions.hpp"
#include "gemm/gemm_params.hpp"
#include "gpu/convert.cuh"

namespace spotweld::gemm {

using gpu::Floats;
using gpu::Pack;

/// Stands in for a 16-bit type where float16 or bfloat16 is chosen at run time, by a row's dtype.
struct EitherHalf;

/// Calls `run.operator()<Half>()`, where Half is T, or the type of `dtype` if T is EitherHalf.
template <class T, class Run>
__device__ __forceinline__ auto with_half_type([[maybe_unused]] DType dtype, Run run) {
  if constexpr (std::is_same_v<T, EitherHalf>) {
    if (dtype == DType::kFloat16) return run.template operator()<__half>();
    return run.template operator()<__nv_bfloat16>();
  } else {
    return run.template operator()<T>();
  }
}

/// Loads and stores N neighbouring columns of rows that hold T or float, at any stride and
/// alignment. Columns past `width` load as zero and are not stored.
///
/// gpu::load_pack() is not used here, as its function call would serialize the kernel's WGMMAs.
template <class T, int N>
class Columns {
 public:
  __device__ Columns(std::int64_t first, std::int64_t width)
      : first_(first), valid_(min(width - first, std::int64_t{N})) {}

  __device__ __forceinline__ Floats<N> load(const Row& row) const {
    if (row.dtype == DType::kFloat32) return load_as<float>(row);
    return with_half_type<T>(row.dtype, [&]<class Half> { return load_as<Half>(row); });
  }

  __device__ __forceinline__ void store(const Row& row, const Floats<N>& values) const {
    if (row.dtype == DType::kFloat32) return store_as<float>(row, values);
    with_half_type<T>(row.dtype, [&]<class Half> { store_as<Half>(row, values); });
  }

 private:
  __device__ bool is_vectorizable(const Row& row) const {
    return valid_ == N && row.aligned_to(gpu::kPackBytes);
  }

  template <class Element, int kPerPack = gpu::kPackSize<Element>>
  __device__ __forceinline__ Floats<N> load_as(const Row& row) const {
    if constexpr (N % kPerPack == 0) {
      if (is_vectorizable(row)) {
        Floats<kPerPack> widened[N / kPerPack];
        const auto* packs = reinterpret_cast<const uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kPerPack; ++i) widened[i] = Pack<Element>{packs[i]}.widen();
        return Floats<N>::from([&](int i) { return widened[i / kPerPack][i % kPerPack]; });
      }
    }
    const Element* start = row.as<Element>() + first_ * row.step;
    return Floats<N>::from(
        [&](int i) { return i < valid_ ? static_cast<float>(start[i * row.step]) : 0; });
  }

  template <class Element, int kPerPack = gpu::kPackSize<Element>>
  __device__ __forceinline__ void store_as(const Row& row, const Floats<N>& values) const {
    if constexpr (N % kPerPack == 0) {
      if (is_vectorizable(row)) {
        auto* packs = reinterpret_cast<uint4*>(row.as<Element>() + first_);
        for (int i = 0; i < N / kPerPack; ++i) {
          packs[i] = Pack<Element>::narrow(values.template part<kPerPack>(i)).bits;
        }
        return;
      }
    }
    Element* start = row.as<Element>() + first_ * row.step;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < valid_) start[i * row.step] = static_cast<Element>(values[i]);
    }
  }

  std::int64_t first_;
  int valid_;
};

/// The part of the output that may be written.
struct Region {
  std::int64_t first_row, end_row, end_column;

  __device__ bool contains(std::int64_t row, std::int64_t column) const {
    return first_row <= row && row < end_row && column < end_column;
  }
};

template <class T, int N, class Layout>
__device__ __forceinline__ Floats<N> apply_epilogue(const EpilogueParamsFor<Layout>& epilogue,
                                                    std::int64_t row, const Columns<T, N>& columns,
                                                    Floats<N> y) {
  if (epilogue.bias) y = y + columns.load(epilogue.bias);
  if (epilogue.activation != Activation::kNone) y = activate(epilogue.activation, y);
  if (epilogue.residual) y = y + columns.load(epilogue.residual[row]);
  return y;
}

struct NoFunctor {};

/// An Output is the last step of a matmul kernel. `output(region, row, column, y)` takes N
/// accumulator elements from `column` on, which is a multiple of N. It applies the epilogue, and
/// stores those inside the region. Neighbouring lanes call it together for kWidth columns of a row.
///
/// PlainOutput stores T or float, after a user's `functor(row, column, value)` if there is one.
template <class T, class Layout = Matrix, class Functor = NoFunctor>
struct PlainOutput {
  static constexpr int kWidth = 32;
  static constexpr bool kPlain = true;
  static constexpr bool kHasFunctor = !std::is_same_v<Functor, NoFunctor>;
  using Half = T;

  EpilogueParamsFor<Layout> epilogue;
  Functor functor = {};

  /// Applies the functor, which must never see an element outside the output.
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
    y = apply_epilogue(epilogue, row, columns, y);
    columns.store(epilogue.out[row],
                  Floats<N>::from([&](int i) { return map(region, row, column + i, y[i]); }));
  }
};

}  // namespace spotweld::gemm
