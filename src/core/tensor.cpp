// The out-of-line parts of the public DType, Dims and TensorView.
#include "spotweld/tensor.hpp"

#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>

namespace spotweld {
namespace {

int checked_rank(std::size_t rank) {
  if (rank <= Dims::kMaxRank) return static_cast<int>(rank);
  throw std::invalid_argument("Dims: rank must be at most " + std::to_string(Dims::kMaxRank) +
                              ", got " + std::to_string(rank));
}

}  // namespace

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kFloat8E4M3: return "float8_e4m3fn";
    case DType::kFloat8E8M0: return "float8_e8m0fnu";
    case DType::kFloat4E2M1x2: return "float4_e2m1fn_x2";
    case DType::kUInt8: return "uint8";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
    case DType::kBool: return "bool";
    case DType::kFloat8E4M3Fnuz: return "float8_e4m3fnuz";
    case DType::kFloat8E5M2: return "float8_e5m2";
  }
  return "an unknown dtype";
}

Dims::Dims(std::span<const std::int64_t> values) : rank_(checked_rank(values.size())) {
  std::copy(values.begin(), values.end(), values_.begin());
}

void Dims::push_back(std::int64_t value) {
  rank_ = checked_rank(rank_ + 1);
  values_[rank_ - 1] = value;
}

TensorView TensorView::contiguous(const void* data, DType dtype, Device device, const Dims& shape) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {const_cast<void*>(data), dtype, device, shape, strides};
}

std::int64_t TensorView::numel() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

}  // namespace spotweld
