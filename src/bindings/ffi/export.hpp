// Exports functions to the Python package through TVM FFI. The exports are private to it.
//
// An operator's binding is the only place that lists its arguments:
//
//   void softmax(In<"x"> x, OptionalIn<"mask"> mask, Out<"out"> out, Int<"dim"> dim,
//                CurrentStream stream) {
//     spotweld::softmax(x, dim, mask, out, stream);
//   }
//   SPOTWELD_FFI_OPERATOR(softmax)
//
// Python's `dispatch.define("softmax")` reads that signature, and registers it with PyTorch. A call
// passes the tensors in the order of the parameters, and then the scalars in theirs.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include <stdexcept>
#include <type_traits>

#include "bindings/ffi/parameters.hpp"
#include "spotweld/spotweld.hpp"

namespace spotweld::ffi {

/// Runs `function`, and raises the library's exceptions as Python's.
template <class Function>
auto translate_errors(Function function) {
  try {
    return function();
  } catch (const std::invalid_argument& error) {
    throw tvm::ffi::Error("ValueError", error.what(), "");
  } catch (const DeviceError& error) {
    throw tvm::ffi::Error("RuntimeError", error.what(), "");
  }
}

template <auto kFunction>
struct ExportedFunction;

template <class Value, class... Parameters, Value (*kFunction)(Parameters...)>
struct ExportedFunction<kFunction> {
  static Value call(Parameters... arguments) {
    return translate_errors([&] { return kFunction(arguments...); });
  }
};

/// `kName` is what errors call the operator.
template <Text kName, auto kBinding>
class ExportedOperator {
 public:
  /// The name, the tensors, the scalars, and whether it takes scratch.
  static tvm::ffi::Array<tvm::ffi::Any> describe() {
    return {tvm::ffi::String(kName.chars), schema().tensors, schema().scalars,
            schema().takes_scratch};
  }

  static int call(const TVMFFIAny* given, int count, TVMFFIAny* result) {
    TVM_FFI_SAFE_CALL_BEGIN();
    const int tensors = static_cast<int>(schema().tensors.size());
    const int wanted = tensors + static_cast<int>(schema().scalars.size()) + schema().takes_scratch;
    if (count != wanted) {
      TVM_FFI_THROW(TypeError) << kName.chars << " takes " << wanted << " arguments, got " << count;
    }
    Arguments arguments(kName, reinterpret_cast<const tvm::ffi::AnyView*>(given), tensors);
    const auto invoke = [&] { return Signature<kBinding>::invoke(arguments); };
    if constexpr (std::is_void_v<decltype(invoke())>) {
      translate_errors(invoke);
    } else {
      *reinterpret_cast<tvm::ffi::Any*>(result) = translate_errors(invoke);
    }
    TVM_FFI_SAFE_CALL_END();
  }

 private:
  static const Schema& schema() {
    static const Schema described = [] {
      Schema schema;
      Signature<kBinding>::describe(schema);
      return schema;
    }();
    return described;
  }
};

}  // namespace spotweld::ffi

/// Exports an ordinary function, whose arguments TVM FFI converts.
#define SPOTWELD_FFI_FUNCTION(function) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(function, ExportedFunction<function>::call)

/// Exports an operator's binding under its own name, and its schema as `<binding>_schema`.
#define SPOTWELD_FFI_OPERATOR(binding) SPOTWELD_FFI_OPERATOR_NAMED(binding, #binding)

/// The same for a binding that serves a Python function of another name.
#define SPOTWELD_FFI_OPERATOR_NAMED(binding, name)                                               \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(binding##_schema, (ExportedOperator<name, binding>::describe))   \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##binding(void*, const TVMFFIAny* arguments,       \
                                                        std::int32_t count, TVMFFIAny* result) { \
    return ExportedOperator<name, binding>::call(arguments, count, result);                      \
  }
