// Views of the caller's memory, and the devices and streams that operators run on. spotweld.hpp
// states the rules that all operators follow.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "spotweld/api.hpp"
#include "spotweld/dtype.hpp"

struct CUstream_st;

namespace spotweld {

/// A `cudaStream_t`, declared so that no CUDA header is needed. Null is CUDA's default stream.
/// Calls on the CPU ignore the stream, and finish before they return.
using Stream = CUstream_st*;

/// The CPU, or the GPU with a CUDA device index.
struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  constexpr bool is_cpu() const { return kind == Kind::kCpu; }
  bool operator==(const Device&) const = default;
};

/// A list of sizes or strides, outermost first, held by value.
class SPOTWELD_API Dims {
 public:
  static constexpr int kMaxRank = 16;

  Dims() = default;
  /// Throws std::invalid_argument for more than kMaxRank values, as push_back() does.
  explicit Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}

  int rank() const { return rank_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }

  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }

  void push_back(std::int64_t value);
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A strided array in memory that the caller owns. Strides count elements, and may be zero or
/// negative. `data` needs only the alignment of one element. An operator never writes through the
/// view of an input, although the pointer is not const.
struct SPOTWELD_API TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  Dims shape;
  Dims strides;

  /// Returns a row-major view with no gaps.
  static TensorView contiguous(const void* data, DType dtype, Device device, const Dims& shape);

  int rank() const { return shape.rank(); }
  std::int64_t numel() const;
};

}  // namespace spotweld
