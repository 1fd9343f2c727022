// The element types of tensors.
#pragma once

#include <cstdint>
#include <string_view>

#include "spotweld/api.hpp"

namespace spotweld {

/// An element type. The numeric values are the same in every release.
enum class DType : std::uint8_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kBFloat16 = 2,
  kFloat8E4M3 = 3,    ///< E4M3FN: largest value 448, no infinity.
  kFloat8E8M0 = 4,    ///< Byte b is 2^(b - 127); 255 is NaN.
  kFloat4E2M1x2 = 5,  ///< Two E2M1 values in a byte, the even one in the low nibble.
  kUInt8 = 6,
  kInt32 = 7,
  kInt64 = 8,
  kBool = 9,             ///< A byte, where anything but zero is true.
  kFloat8E4M3Fnuz = 10,  ///< Largest value 240; no infinity, no -0, and 0x80 is NaN.
  kFloat8E5M2 = 11,      ///< Largest finite value 57344.
};

/// Returns the size of one element in bytes.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    default: return 1;
  }
}

/// Returns PyTorch's name for the type, such as "bfloat16".
SPOTWELD_API std::string_view name_of(DType dtype);

}  // namespace spotweld
