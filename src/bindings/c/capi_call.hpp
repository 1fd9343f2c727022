// The conversions of the C functions that take tensor views. They refuse only what C++'s types
// cannot hold: null pointers, ranks, enum values and members that contradict each other.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <variant>

#include "bindings/c/capi.hpp"
#include "core/check.hpp"
#include "spotweld/dsa.hpp"
#include "spotweld/kv_cache.hpp"
#include "spotweld/quant.hpp"

namespace spotweld::capi {

/// What errors call a value: an argument, or a member of one, such as "out.scale".
struct Name {
  Name(const char* argument) : argument(argument) {}
  Name(const char* argument, const char* member) : argument(argument), member(member) {}

  const char* argument;
  const char* member = nullptr;
};

class Call {
 public:
  explicit Call(std::string_view op) : op_(op) {}

  template <class Value>
  Value& required(Name name, Value* pointer) const {
    if (pointer == nullptr) fail(name, "", "given", "null");
    return *pointer;
  }

  /// `last` is the enum's largest value. The numbers are the same in both languages.
  template <class Enum>
  Enum choice(Name name, std::string_view property, std::int32_t value, Enum last) const {
    if (value < 0 || value > static_cast<int>(last)) {
      fail(name, property, "from 0 to " + to_string(static_cast<int>(last)), to_string(value));
    }
    return static_cast<Enum>(value);
  }

  DType dtype(Name name, SpotweldDType dtype, std::string_view property = "") const;
  Dims shape(Name name, const SpotweldShape* shape) const;
  TensorView view(Name name, const SpotweldTensor* tensor) const;
  std::optional<TensorView> optional_view(Name name, const SpotweldTensor* tensor) const;

  Scheme scheme(Name name, const SpotweldScheme* scheme) const;
  QuantizedView quantized(const char* name, const SpotweldQuantized* tensor) const;
  QuantizedOutput quantized_output(const SpotweldOutput* out) const;
  Output output(const SpotweldOutput* out) const;
  KvCache kv_cache(const SpotweldKvCache* cache) const;
  dsa::LatentCache latent_cache(const SpotweldLatentCache* cache) const;

  /// The size of a tensor with no gaps.
  std::size_t bytes(const SpotweldShape* shape, SpotweldDType dtype) const;

  [[noreturn]] void fail(Name name, std::string_view property, std::string_view expected,
                         std::string_view actual) const;

 private:
  /// The tensor if there is one, and otherwise the number, where 0 stands for 1.
  std::variant<float, TensorView> cache_scale(Name name, SpotweldCacheScale scale) const;

  std::string_view op_;
};

/// What an optional struct stands for. All zeros are its defaults.
template <class Options>
Options or_defaults(const Options* options) {
  return options ? *options : Options{};
}

/// Calls `run(call)` for the C function of the operator `op`.
template <class Run>
SpotweldStatus calling(std::string_view op, Run run) noexcept {
  return guarded([&] { run(Call(op)); });
}

}  // namespace spotweld::capi
