// The arguments of one call from Python, and their conversion from DLPack to the library's types.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <string_view>

#include "spotweld/quant.hpp"

namespace spotweld::ffi {

/// Python passes all of an operator's tensors first, and then its scalars. This hands out each kind
/// in order. An argument of the wrong type throws a TypeError.
class Arguments {
 public:
  Arguments(std::string_view op, const tvm::ffi::AnyView* first, int tensor_count)
      : op_(op), first_(first), tensors_(first), scalars_(first + tensor_count) {}

  /// `dtypes` says what the argument takes, for the error about a dtype that the library lacks.
  TensorView next_tensor(std::string_view name, std::string_view dtypes) {
    return view(name, next_dlpack(), dtypes);
  }

  std::optional<TensorView> next_optional_tensor(std::string_view name, std::string_view dtypes) {
    if (*tensors_ != nullptr) return next_tensor(name, dtypes);
    ++tensors_;
    return std::nullopt;
  }

  /// For a tensor whose name in errors depends on another argument.
  const DLTensor* next_dlpack() { return tensors_++->cast<DLTensor*>(); }

  template <class T>
  T next_scalar() {
    return scalars_++->cast<T>();
  }

  /// The scratch buffer comes after the scalars.
  std::optional<TensorView> scratch() {
    if (*scalars_ == nullptr) return std::nullopt;
    return view("scratch", scalars_->cast<DLTensor*>(), "uint8");
  }

  std::string_view op() const { return op_; }
  /// Changes what errors call the operator, for an export that serves several.
  void rename(std::string_view op) { op_ = op; }

  TensorView view(std::string_view name, const DLTensor* tensor, std::string_view dtypes) const;

  /// Python sends a Scheme as text: its members in order, as numbers with a space after each.
  Scheme scheme(const tvm::ffi::String& text) const;

  /// PyTorch's current stream on the device of the first tensor.
  Stream stream() const;

 private:
  std::string_view op_;
  const tvm::ffi::AnyView* first_;
  const tvm::ffi::AnyView* tensors_;
  const tvm::ffi::AnyView* scalars_;
};

}  // namespace spotweld::ffi
