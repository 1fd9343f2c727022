// The epilogue in the accumulator's own register layout, which needs no transpose through smem.
#pragma once

#include <cstdint>

#include "gemm/epilogue/epilogue.cuh"
#include "gpu/fragment.cuh"
#include "gpu/warp.cuh"

namespace spotweld::gemm {

/// True unless there is a residual that cannot be read as aligned pairs of 16-bit values.
inline bool suits_register_epilogue(const EpilogueParams& epilogue) {
  const Matrix& residual = epilogue.residual;
  return !residual || (size_of(residual.first.dtype) == 2 && residual.aligned_to(4));
}

/// True if the output is 16-bit and TMA can write it, and RegisterEpilogue can read the residual.
inline bool suits_tma_store(const GemmShape& shape, const EpilogueParams& epilogue) {
  return size_of(epilogue.out.first.dtype) == 2 && shape.n % 8 == 0 &&
         gpu::suits_tma(epilogue.out, shape.m, shape.n) && suits_register_epilogue(epilogue);
}

/// Rounds a lane's accumulator elements to T, or to `dtype` if T is EitherHalf.
template <class T, int N>
__device__ __forceinline__ auto narrow_fragment(DType dtype, const Floats<N>& y) {
  return with_half_type<T>(dtype, [&]<class Half> { return gpu::to_operand_fragment<Half>(y); });
}

/// Prefetches `count` columns of a row of the residual into L2.
__device__ __forceinline__ void prefetch_columns(const Row& row, std::int64_t first, int count,
                                                 const GemmShape& shape) {
  if (row.step != 1) return;
  const int bytes = size_of(row.dtype);
  const std::int64_t end = min(first + count, shape.n) * bytes;
#pragma unroll 1
  for (std::int64_t byte = first * bytes; byte < end; byte += 128)
    gpu::prefetch_l2(row.data + byte);
}

/// Applies the epilogue to a warp's subtile of 16 rows by kColumns, or with kTransposed to one of
/// kColumns rows by 16 columns. The whole warp makes each call.
template <class T, int kColumns, bool kTransposed = false>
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
    y = add_bias(y);
    if (epilogue_.activation != Activation::kNone) y = activate(epilogue_.activation, y);
    return add_residual(y);
  }

  __device__ __forceinline__ Values add_bias(Values y) const {
    if (epilogue_.bias) y = y + fetched_bias();
    return y;
  }
  __device__ __forceinline__ Values add_residual(Values y) const {
    if (epilogue_.residual) y = y + fetched_residual();
    return y;
  }

 private:
  static constexpr int kBiases = kTransposed ? 2 : kColumns / 32;

  /// Each lane loads every 32nd column, or in a transposed subtile its own two.
  __device__ __forceinline__ void fetch_bias(int first) {
    const Row& bias = epilogue_.bias;
#pragma unroll
    for (int i = 0; i < kBiases; ++i) {
      const int offset = kTransposed ? 8 * i + gpu::lane_id() / 4 : 32 * i + gpu::lane_id();
      const std::int64_t at = min(first + offset, int(shape_.n) - 1) * bias.step;
      fetched_.bias[i] = bias.dtype == DType::kFloat32 ? bias.as<std::uint32_t>()[at]
                                                       : bias.as<std::uint16_t>()[at];
    }
  }

  /// Shuffles the bias into the accumulator's layout.
  __device__ __forceinline__ Values fetched_bias() const {
    const auto loaded = Floats<kBiases>::from([&](int i) {
      if (epilogue_.bias.dtype == DType::kFloat32) return from_bits(fetched_.bias[i]);
      return with_half_type<T>(epilogue_.bias.dtype, [&]<class Half> {
        return Pack<Half>{{fetched_.bias[i]}}.widen()[0];
      });
    });
    if constexpr (kTransposed) return Values::from([&](int i) { return loaded[gpu::row_of(i)]; });
    const auto pairs = Floats<kColumns / 4>::from([&](int i) {
      const unsigned column = i / 2 % 4 * 8 + gpu::lane_id() % 4 * 2 + i % 2;
      return __shfl_sync(gpu::kFullMask, loaded[i / 8], column);
    });
    return Values::from([&](int i) { return pairs[i / 4 * 2 + i % 2]; });
  }

  /// Loads 8 x 8 matrices of the residual, in the order in which the accumulator has them.
  __device__ __forceinline__ void fetch_residual(int first_row, int first_column) {
    constexpr int kDown = kTransposed ? kColumns / 8 : 2, kAcross = kColumns / 4 / kDown;
    const int column = first_column + gpu::lane_id() % 4 * 2;
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      const int row = min(first_row + 8 * down + int(gpu::lane_id()) / 4, int(shape_.m) - 1);
      const auto* start = epilogue_.residual[row].template as<std::uint16_t>() + column;
#pragma unroll
      for (int i = 0; i < kAcross; ++i) {
        if (column + 8 * i >= int(shape_.n)) continue;
        fetched_.residual[kTransposed ? 2 * down + i : 2 * i + down] =
            *reinterpret_cast<const std::uint32_t*>(start + 8 * i);
      }
    }
  }

  __device__ __forceinline__ Values fetched_residual() const {
    std::uint32_t pairs[kColumns / 4];
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = kTransposed ? gpu::movmatrix_trans(fetched_.residual[i]) : fetched_.residual[i];
    }
    return with_half_type<T>(epilogue_.residual.first.dtype, [&]<class Half> {
      return Values::from([&](int i) { return Pack<Half>{{pairs[i / 2]}}.widen()[i % 2]; });
    });
  }

  const EpilogueParams& epilogue_;
  const GemmShape& shape_;
  struct {
    std::uint32_t bias[kBiases], residual[kColumns / 4];
  } fetched_ = {};
};

}  // namespace spotweld::gemm
