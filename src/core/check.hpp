// Argument validation for the operators' entry points. The bindings only forward their arguments,
// so C, C++ and Python users get the same errors. Every failure is a std::invalid_argument that
// reads "<operator>: <argument> <property> must be <expected>, got <actual>".
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/overlap.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

std::string to_string(const Dims& dims);
std::string to_string(Device device);
template <class Number>
requires std::is_arithmetic_v<Number> std::string to_string(Number value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

/// Returns "<op>: <subject> must be <expected>, got <actual>".
std::string error_message(std::string_view op, std::string_view subject, std::string_view expected,
                          std::string_view actual);

/// One tensor argument of a call. Each method throws unless the tensor meets a requirement, and
/// returns the argument so that requirements can be chained. An absent optional argument meets them
/// all.
class Argument {
 public:
  Argument(std::string_view op, std::string_view name, const TensorView* tensor)
      : op_(op), name_(name), tensor_(tensor) {}

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  const Argument& shape(const Dims& expected) const;
  /// Requires this many dimensions. `form` names them in the message.
  const Argument& rank(int expected, std::string_view form) const;
  /// Requires a shape that broadcasts to `shape`.
  const Argument& broadcasts_to(const Dims& shape) const;

  /// Requires float32, float16 or bfloat16.
  const Argument& floating() const;
  /// Requires one of those three dtypes and at least one dimension.
  const Argument& activation() const;
  /// Requires the shape and dtype of `x`.
  const Argument& like(const TensorView& x) const;
  /// Requires rows as wide as those of `x`, leading dimensions that broadcast to those of `x`, and
  /// either the dtype of `x` or float32.
  const Argument& rows_for(const TensorView& x) const;
  /// Requires a single row as wide as those of `x`, in the dtype of `x` or float32.
  const Argument& vector_for(const TensorView& x) const;
  /// Requires a single float32 element.
  const Argument& scalar() const;

  [[noreturn]] void fail(std::string_view property, std::string_view expected,
                         std::string_view actual) const;

 private:
  std::string_view op_;
  std::string_view name_;
  const TensorView* tensor_;
};

/// Validates the arguments of one call. Register the inputs first and then the outputs. Each tensor
/// must be a valid view on the same device as the first, and an output must not overlap any tensor
/// registered before it. The views must outlive this object.
///
/// If the first tensor is on a GPU, registering it also throws any fault that an earlier call's
/// kernels recorded (core/fault.hpp). Only the outermost Check on a thread does that. An operator
/// that calls other operators keeps its Check alive meanwhile, so an old fault cannot interrupt it
/// halfway.
class Check {
 public:
  enum class Access : std::uint8_t {
    kRead,
    kReadOrReplace,  ///< The operator can work in place: an output may be this same view.
    kWrite,
  };

  explicit Check(std::string_view op);
  ~Check();
  Check(const Check&) = delete;
  Check& operator=(const Check&) = delete;

  std::string_view op() const { return op_; }
  /// The name of the operator that the user called, which may in turn have called this one.
  std::string_view outermost_op() const { return outermost_->op_; }

  Argument input(std::string_view name, const TensorView& tensor, Access access = Access::kRead);
  Argument input(std::string_view name, const std::optional<TensorView>& tensor,
                 Access access = Access::kRead);
  /// Registers an output. If `own_input` is given, this output alone may be the same view as that
  /// input. The pointer must be to the very object that was passed to input().
  Argument output(std::string_view name, const TensorView& tensor,
                  const TensorView* own_input = nullptr);
  Argument output(std::string_view name, const std::optional<TensorView>& tensor);

  void finite(std::string_view name, double value) const;
  void finite_and_not_negative(std::string_view name, double value) const;
  void finite_and_above(std::string_view name, double value, double bound) const;

  /// Validates the argument "dim", which may be negative, and returns it as an axis of `x` counted
  /// from 0.
  int axis(std::int64_t dim, const TensorView& x) const;

  [[noreturn]] void fail(std::string_view subject, std::string_view expected,
                         std::string_view actual) const;

 private:
  struct Entry {
    std::string_view name;
    const TensorView* tensor;
    Access access;
    ByteRange bytes;
  };

  Argument add(std::string_view name, const TensorView* tensor, Access access,
               const TensorView* own_input = nullptr);
  void check_view(const Argument& argument, const TensorView& tensor) const;
  void check_overlap(const Argument& argument, const Entry& output,
                     const TensorView* own_input) const;

  std::string_view op_;
  const Check* outermost_;
  std::array<Entry, 24> entries_;
  std::size_t count_ = 0;
};

}  // namespace spotweld
