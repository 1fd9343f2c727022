// What every TVM FFI export is written with: DLPack tensors become views, and C++ exceptions become
// Python's. The exports are private to the Python package.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "core/check.hpp"
#include "quant/encoded.hpp"
#include "spotweld/spotweld.hpp"

namespace spotweld::ffi {

/// TVM FFI's own TensorView would be copied several times on the way into each call.
using Tensor = DLTensor*;
using OptionalTensor = const tvm::ffi::Optional<DLTensor*>&;

/// A Scheme's members in order, as numbers with a space after each. None for a plain tensor.
using SchemeText = const tvm::ffi::Optional<tvm::ffi::String>&;

/// A result that may be quantized. Exports take these arguments in this order.
struct OutputArguments {
  OptionalTensor static_scale;
  OptionalTensor global_scale;
  Tensor data;
  OptionalTensor scale;
  OptionalTensor scratch;
  SchemeText scheme;
};

inline constexpr std::string_view kQuantizedPart = "that of a quantized part";

/// Converts the arguments of one call.
class Call {
 public:
  explicit Call(std::string_view op) : op_(op) {}

  /// `dtypes` is what an error says that the argument takes, if the library lacks the one it has.
  TensorView view(std::string_view name, Tensor tensor,
                  std::string_view dtypes = kUsualDTypes) const;
  std::optional<TensorView> view(std::string_view name, OptionalTensor tensor,
                                 std::string_view dtypes = kUsualDTypes) const;
  Scheme scheme(SchemeText given) const;
  Output output(const OutputArguments& arguments) const;
  QuantizedOutput quantized_output(const OutputArguments& arguments, const ScaleNames& names) const;

 private:
  static constexpr std::string_view kUsualDTypes = "float32, float16 or bfloat16";

  std::string_view op_;
};

/// PyTorch's current stream on the tensor's device.
Stream stream_of(Tensor tensor);

/// `kFunction`, with its errors raised as ValueError and RuntimeError.
template <auto kFunction>
struct Translated;

template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Translated<kFunction> {
  static Result call(Arguments... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const std::invalid_argument& error) {
      throw tvm::ffi::Error("ValueError", error.what(), "");
    } catch (const DeviceError& error) {
      throw tvm::ffi::Error("RuntimeError", error.what(), "");
    }
  }
};

}  // namespace spotweld::ffi

#define SPOTWELD_FFI_EXPORT(name) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, spotweld::ffi::Translated<spotweld::ffi::name>::call)
