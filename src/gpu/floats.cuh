// N floats in a thread's registers. The build turns contraction off, so the only fused
// multiply-adds are those written out, and two kernels with the same formula give the same bits.
#pragma once

#include <cuda_runtime.h>

namespace spotweld::gpu {

template <int N>
struct Floats {
  float lane[N];

  /// The floats whose element `i` is `make(i)`.
  template <class Make>
  __device__ __forceinline__ static Floats from(Make make) {
    Floats result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.lane[i] = make(i);
    return result;
  }

  __device__ static Floats all(float value) {
    return from([&](int) { return value; });
  }

  __device__ float operator[](int i) const { return lane[i]; }

  /// Zeroes the elements from `count` on.
  __device__ Floats first(int count) const {
    return from([&](int i) { return i < count ? lane[i] : 0.0F; });
  }

  /// Part number `index`, of those with M elements each.
  template <int M>
  __device__ Floats<M> part(int index) const {
    return Floats<M>::from([&](int i) { return lane[index * M + i]; });
  }

  __device__ float sum() const {
    if constexpr (N == 1) {
      return lane[0];
    } else {
      return Floats<N / 2>::from([&](int i) { return lane[i] + lane[i + N / 2]; }).sum();
    }
  }

  __device__ float sum_of_squares() const {
    float total = lane[0] * lane[0];
#pragma unroll
    for (int i = 1; i < N; ++i) total = fmaf(lane[i], lane[i], total);
    return total;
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
};

}  // namespace spotweld::gpu
