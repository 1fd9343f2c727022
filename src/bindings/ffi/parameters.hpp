// The parameter types of an operator's binding. export.hpp shows how they are used.
//
// Each type reads its value from the call's Arguments, converts to the library's own type, and adds
// its name and kind to the operator's schema. Those that hold views are references, because a view
// is costly to copy.
#pragma once

#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "bindings/ffi/arguments.hpp"
#include "core/check.hpp"

namespace spotweld::ffi {

/// A string that can be a template argument.
template <std::size_t kSize>
struct Text {
  char chars[kSize] = {};

  constexpr Text() = default;
  constexpr Text(const char (&text)[kSize]) { std::copy_n(text, kSize, chars); }
  constexpr operator std::string_view() const { return {chars, kSize - 1}; }

  template <std::size_t kOther>
  constexpr auto operator+(const char (&other)[kOther]) const {
    Text<kSize + kOther - 1> joined;
    std::copy_n(other, kOther, std::copy_n(chars, kSize - 1, joined.chars));
    return joined;
  }
};

inline constexpr Text kFloats = "float32, float16 or bfloat16";
inline constexpr Text kIndices = "int32 or int64";
inline constexpr Text kQuantizedPart = "that of a quantized part";

/// An operator's arguments, as "Tensor x", "Tensor!? out" or "float eps". A "!" marks a tensor that
/// is written, and a "?" an argument that may be None. Python's `dispatch.define` reads them.
struct Schema {
  tvm::ffi::Array<tvm::ffi::String> tensors, scalars;
  bool takes_scratch = false;

  void tensor(std::string_view type, std::string_view name) { add(tensors, type, name); }
  void scalar(std::string_view type, std::string_view name) { add(scalars, type, name); }

 private:
  static void add(auto& list, std::string_view type, std::string_view name) {
    list.push_back(std::string(type).append(" ").append(name));
  }
};

template <Text kType, Text kName, Text kDTypes>
struct TensorParameter : TensorView {
  explicit TensorParameter(Arguments& call) : TensorView(call.next_tensor(kName, kDTypes)) {}
  static void describe(Schema& schema) { schema.tensor(kType, kName); }
};

template <Text kType, Text kName, Text kDTypes>
struct OptionalTensorParameter : std::optional<TensorView> {
  explicit OptionalTensorParameter(Arguments& call)
      : optional(call.next_optional_tensor(kName, kDTypes)) {}
  static void describe(Schema& schema) { schema.tensor(kType, kName); }
};

/// `Sent` is the type in which Python sends a `Value`.
template <Text kType, Text kName, class Value, class Sent = Value>
struct ScalarParameter {
  Value value;

  explicit ScalarParameter(Arguments& call) : value(static_cast<Value>(call.next_scalar<Sent>())) {}
  static void describe(Schema& schema) { schema.scalar(kType, kName); }
  operator Value() const { return value; }
};

/// `kDTypes` is only for the error about a dtype that the library lacks. Entry points check the
/// rest.
template <Text kName, Text kDTypes = kFloats>
using In = const TensorParameter<"Tensor", kName, kDTypes>&;
template <Text kName, Text kDTypes = kFloats>
using Out = const TensorParameter<"Tensor!", kName, kDTypes>&;
template <Text kName, Text kDTypes = kFloats>
using OptionalIn = const OptionalTensorParameter<"Tensor?", kName, kDTypes>&;
template <Text kName, Text kDTypes = kFloats>
using OptionalOut = const OptionalTensorParameter<"Tensor!?", kName, kDTypes>&;

template <Text kName>
using Bool = ScalarParameter<"bool", kName, bool>;
template <Text kName>
using Int = ScalarParameter<"int", kName, std::int64_t>;
template <Text kName>
using Float = ScalarParameter<"float", kName, float, double>;
template <Text kName>
using Double = ScalarParameter<"float", kName, double>;
template <Text kName, class Value>
using Enum = ScalarParameter<"int", kName, Value, std::int64_t>;

template <Text kName>
struct OptionalFloat : std::optional<float> {
  explicit OptionalFloat(Arguments& call) {
    const auto sent = call.next_scalar<tvm::ffi::Optional<double>>();
    if (sent.has_value()) emplace(static_cast<float>(sent.value()));
  }
  static void describe(Schema& schema) { schema.scalar("float?", kName); }
};

template <Text kName>
struct SchemeIn : Scheme {
  explicit SchemeIn(Arguments& call) : Scheme(call.scheme(call.next_scalar<tvm::ffi::String>())) {}
  static void describe(Schema& schema) { schema.scalar("str", kName); }
};

/// An output that is quantized if Python sends a scheme. Python's `outputs.result` makes its parts.
struct ResultParameter : Output {
  explicit ResultParameter(Arguments& call) : Output(read(call)) {}

  static void describe(Schema& schema) {
    schema.tensor("Tensor?", "quant_scale");
    schema.tensor("Tensor?", "quant_global_scale");
    schema.tensor("Tensor!", "out");
    schema.tensor("Tensor!?", "out.scale");
    schema.tensor("Tensor!?", "out.scratch");
    schema.scalar("str?", "scheme");
  }

 private:
  static Output read(Arguments& call) {
    const auto scheme = call.next_scalar<tvm::ffi::Optional<tvm::ffi::String>>();
    const auto static_scale = call.next_optional_tensor("quant_scale", kQuantizedPart);
    const auto global_scale = call.next_optional_tensor("quant_global_scale", kFloats);
    const DLTensor* data = call.next_dlpack();
    const auto scale = call.next_optional_tensor("out.scale", kQuantizedPart);
    const auto scratch = call.next_optional_tensor("out.scratch", kFloats);
    if (!scheme.has_value()) return call.view("out", data, kFloats);
    if (!scale) Check(call.op()).fail("out.scale", "a tensor", "none");
    return QuantizedOutput{{call.view("out.data", data, kQuantizedPart), *scale,
                            call.scheme(scheme.value()), global_scale},
                           static_scale,
                           scratch};
  }
};

using Result = const ResultParameter&;

/// The last parameter of a binding that needs scratch memory. The binding returns the number of
/// bytes, and runs the operator only if this is present. Python calls it once without, to ask.
struct ScratchOrQuery : std::optional<TensorView> {
  explicit ScratchOrQuery(Arguments& call) : optional(call.scratch()) {}
  static void describe(Schema& schema) { schema.takes_scratch = true; }
};

/// Takes no argument from Python.
struct CurrentStream {
  Stream value;

  explicit CurrentStream(Arguments& call) : value(call.stream()) {}
  static void describe(Schema& /*schema*/) {}
  operator Stream() const { return value; }
};

/// Reads and describes all the parameters of `kFunction`.
template <auto kFunction>
struct Signature;

template <class Value, class... Parameters, Value (*kFunction)(Parameters...)>
struct Signature<kFunction> {
  using Returned = Value;

  static void describe(Schema& schema) { (std::decay_t<Parameters>::describe(schema), ...); }

  static Value invoke(Arguments& call) {
    // The arguments of a function call are evaluated in any order, but those in braces are not.
    return std::apply(kFunction, std::tuple<Parameters&&...>{std::decay_t<Parameters>(call)...});
  }
};

/// A parameter that is made of several. `kMake` takes them, and returns a struct of the library.
template <auto kMake>
struct CompositeParameter : Signature<kMake>::Returned {
  explicit CompositeParameter(Arguments& call)
      : Signature<kMake>::Returned(Signature<kMake>::invoke(call)) {}
  static void describe(Schema& schema) { Signature<kMake>::describe(schema); }
};

template <auto kMake>
using Composite = const CompositeParameter<kMake>&;

template <Text kName>
QuantizedView quantized_view(In<kName + ".data", kQuantizedPart> data,
                             In<kName + ".scale", kQuantizedPart> scale,
                             OptionalIn<kName + ".global_scale"> global_scale,
                             SchemeIn<kName + ".scheme"> scheme) {
  return {data, scale, scheme, global_scale};
}

template <Text kName>
using QuantizedIn = Composite<quantized_view<kName>>;

}  // namespace spotweld::ffi
