// Floats<N>, an array of N floats in one thread's registers, with elementwise arithmetic. It
// mirrors simd::Floats, so one formula serves both back ends.
//
// The build turns off the compiler's contraction of a * b + c. The only fused multiply-adds are the
// explicit ones, so two kernels that share a formula give the same bits.
#pragma once

#include <cuda_runtime.h>

#include "gpu/ptx.cuh"

namespace spotweld::gpu {

template <int N>
struct Floats {
  float data[N];

  /// Builds a Floats whose element `i` is `make(i)`.
  template <class Make>
  __device__ __forceinline__ static Floats from(Make make) {
    Floats result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.data[i] = make(i);
    return result;
  }

  __device__ static Floats all(float value) {
    return from([&](int) { return value; });
  }

  __device__ float operator[](int i) const { return data[i]; }

  /// Returns the M elements that begin at element `index * M`.
  template <int M>
  __device__ Floats<M> part(int index) const {
    return Floats<M>::from([&](int i) { return data[index * M + i]; });
  }

  /// Applies `function` to each element.
  template <class Function>
  __device__ __forceinline__ Floats map(Function function) const {
    return from([&](int i) { return function(data[i]); });
  }

  /// Returns the largest element, or NaN if any is NaN.
  __device__ float largest() const {
    if constexpr (N == 1) {
      return data[0];
    } else {
      return max_or_nan(part<N / 2>(0).largest(), part<N / 2>(1).largest());
    }
  }

  __device__ float sum() const {
    if constexpr (N == 1) {
      return data[0];
    } else {
      return Floats<N / 2>::from([&](int i) { return data[i] + data[i + N / 2]; }).sum();
    }
  }

  __device__ float sum_of_squares() const {
    float total = data[0] * data[0];
#pragma unroll
    for (int i = 1; i < N; ++i) total = fmaf(data[i], data[i], total);
    return total;
  }

  __device__ Floats operator-() const {
    return from([&](int i) { return -data[i]; });
  }
  __device__ friend Floats operator+(const Floats& a, const Floats& b) {
    return from([&](int i) { return a[i] + b[i]; });
  }
  __device__ friend Floats operator-(const Floats& a, const Floats& b) {
    return from([&](int i) { return a[i] - b[i]; });
  }
  __device__ friend Floats operator*(const Floats& a, const Floats& b) {
    return from([&](int i) { return a[i] * b[i]; });
  }
  __device__ friend Floats fma(const Floats& a, const Floats& b, const Floats& c) {
    return from([&](int i) { return fmaf(a[i], b[i], c[i]); });
  }

  // These mirror the CPU's functions in simd/math.hpp, which documents them.
  __device__ friend Floats exp2(const Floats& a) { return a.map(exp2_approx); }
  __device__ friend Floats reciprocal(const Floats& a) { return a.map(reciprocal_approx); }
  __device__ friend Floats positive_part(const Floats& a) {
    return from([&](int i) { return max_or_nan(a[i], 0); });
  }
  __device__ friend Floats magnitude_up_to(const Floats& a, float limit) {
    return from([&](int i) { return fminf(fabsf(a[i]), limit); });
  }
  __device__ friend Floats where_at_least(const Floats& a, float threshold, const Floats& values) {
    return from([&](int i) { return a[i] >= threshold ? values[i] : 0; });
  }
};

/// Deinterleaves `a` followed by `b`: the even elements go to `a` and the odd elements to `b`.
template <int N>
__device__ __forceinline__ void unzip(Floats<N>& a, Floats<N>& b) {
  const auto both = Floats<2 * N>::from([&](int i) { return i < N ? a[i] : b[i - N]; });
  a = Floats<N>::from([&](int i) { return both[2 * i]; });
  b = Floats<N>::from([&](int i) { return both[2 * i + 1]; });
}

/// Interleaves `a` and `b`, which is the inverse of unzip().
template <int N>
__device__ __forceinline__ void zip(Floats<N>& a, Floats<N>& b) {
  const auto both = Floats<2 * N>::from([&](int i) { return i % 2 ? b[i / 2] : a[i / 2]; });
  a = both.template part<N>(0);
  b = both.template part<N>(1);
}

}  // namespace spotweld::gpu
