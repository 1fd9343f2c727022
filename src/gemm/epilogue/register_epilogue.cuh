// The epilogue in the accumulator's own register layout, which needs no transpose through smem.
#pragma once

#include <cstdint>

#include "gemm/epilogue/epilogue.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// True unless there is a residual that cannot be read as aligned pairs of 16-bit values.
inline bool suits_register_epilogue(const EpilogueParams& epilogue) {
  const Matrix& residual = epilogue.residual;
  return !residual || (size_of(residual.first.dtype) == 2 && residual.aligned_to(4));
}

/// Applies the epilogue to a warp's subtile of 16 rows by kColumns. The whole warp makes each call.
template <class T, int kColumns>
class RegisterEpilogue {
 public:
  using Values = Floats<kColumns / 2>;

  __device__ RegisterEpilogue(const EpilogueParams& epilogue, const GemmShape& shape)
      : epilogue_(epilogue), shape_(shape) {}

  /// Issues the loads of a subtile's bias and residual. The values stay unconverted, so that no
  /// instruction waits for them yet.
  __device__ __forceinline__ void fetch(int row, int column) {
    if (epilogue_.bias) fetch_bias(column);
    if (epilogue_.residual) fetch_residual(row, column);
  }

  /// Tells the compiler that the fetched values are dead, which frees their registers.
  __device__ __forceinline__ void discard() { fetched_ = {}; }

  /// Applies the epilogue to the subtile that was last fetched.
  __device__ __forceinline__ Values operator()(Values y) const {
    if (epilogue_.bias) y = y + fetched_bias();
    if (epilogue_.activation != Activation::kNone) y = activate(epilogue_.activation, y);
    if (epilogue_.residual) y = y + fetched_residual();
    return y;
  }

 private:
  /// Each lane loads every 32nd column.
  __device__ __forceinline__ void fetch_bias(int first) {
    const Row& bias = epilogue_.bias;
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      const std::int64_t at =
          min(first + 32 * i + int(gpu::lane_id()), int(shape_.n) - 1) * bias.step;
      fetched_.bias[i] = bias.dtype == DType::kFloat32 ? bias.as<std::uint32_t>()[at]
                                                       : bias.as<std::uint16_t>()[at];
    }
  }

  /// Shuffles the bias into the accumulator's layout.
  __device__ __forceinline__ Values fetched_bias() const {
    const auto loaded = Floats<kColumns / 32>::from([&](int i) {
      if (epilogue_.bias.dtype == DType::kFloat32) return from_bits(fetched_.bias[i]);
      return with_half_type<T>(epilogue_.bias.dtype, [&]<class Half> {
        return Pack<Half>{{fetched_.bias[i]}}.widen()[0];
      });
    });
    const auto pairs = Floats<kColumns / 4>::from([&](int i) {
      const unsigned column = i / 2 % 4 * 8 + gpu::lane_id() % 4 * 2 + i % 2;
      return __shfl_sync(gpu::kFullMask, loaded[i / 8], column);
    });
    return Values::from([&](int i) { return pairs[i / 4 * 2 + i % 2]; });
  }

  __device__ __forceinline__ void fetch_residual(int first_row, int first_column) {
    const int column = first_column + gpu::lane_id() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + 8 * half + int(gpu::lane_id()) / 4, int(shape_.m) - 1);
      const auto* start = epilogue_.residual[row].template as<std::uint16_t>() + column;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        if (column + 8 * i >= int(shape_.n)) continue;
        fetched_.residual[2 * i + half] = *reinterpret_cast<const std::uint32_t*>(start + 8 * i);
      }
    }
  }

  __device__ __forceinline__ Values fetched_residual() const {
    return with_half_type<T>(epilogue_.residual.first.dtype, [&]<class Half> {
      return Values::from(
          [&](int i) { return Pack<Half>{{fetched_.residual[i / 2]}}.widen()[i % 2]; });
    });
  }

  const EpilogueParams& epilogue_;
  const GemmShape& shape_;
  struct {
    std::uint32_t bias[kColumns / 32], residual[kColumns / 4];
  } fetched_ = {};
};

}  // namespace spotweld::gemm
