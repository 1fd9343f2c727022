// Divides the scratch memory that a caller provides into temporary tensors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/check.hpp"
#include "core/common.hpp"

namespace spotweld {

/// A bump allocator of contiguous tensors. Given no memory, it only counts bytes, so the same code
/// can both answer a size query and lay out the scratch.
class Scratch {
 public:
  static constexpr int kAlignment = 16;

  explicit Scratch(Device device, void* memory = nullptr)
      : device_(device), memory_(static_cast<std::byte*>(memory)) {}

  TensorView take(DType dtype, const Dims& shape) {
    constexpr int kCacheLineBytes = 128;
    const TensorView tensor =
        TensorView::contiguous(memory_ ? memory_ + bytes_ : nullptr, dtype, device_, shape);
    bytes_ += round_up(tensor.numel() * size_of(dtype), kCacheLineBytes);
    return tensor;
  }

  std::int64_t bytes() const { return bytes_; }

 private:
  Device device_;
  std::byte* memory_;
  std::int64_t bytes_ = 0;
};

/// Registers the argument "scratch" with `check` as an output of at least `bytes` bytes.
inline void check_scratch(Check& check, const TensorView& scratch, std::int64_t bytes) {
  const Argument argument = check.output("scratch", scratch).dtype({DType::kUInt8});
  if (scratch.rank() != 1 || scratch.shape[0] < bytes) {
    argument.fail("shape", "at least " + to_string(Dims{bytes}), to_string(scratch.shape));
  }
  if (bytes == 0) return;
  if (scratch.strides[0] != 1) argument.fail("strides", "[1]", to_string(scratch.strides));
  if (reinterpret_cast<std::uintptr_t>(scratch.data) % Scratch::kAlignment != 0) {
    argument.fail("data", "aligned to 16 bytes", "a misaligned address");
  }
}

}  // namespace spotweld
