// Argument validation for the entry points. Every failure is a std::invalid_argument that reads
// "<operator>: <argument> <property> must be <expected>, got <actual>".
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

std::string error_message(std::string_view op, std::string_view subject, std::string_view expected,
                          std::string_view actual);

/// One tensor argument under test. The checks chain, and pass on an absent argument.
class Argument {
 public:
  Argument(std::string_view op, std::string_view name, const TensorView* tensor)
      : op_(op), name_(name), tensor_(tensor) {}

  const Argument& dtype(std::initializer_list<DType> allowed) const;
  const Argument& shape(const Dims& expected) const;
  /// A shape that broadcasts to `shape`.
  const Argument& broadcasts_to(const Dims& shape) const;

  /// Float32, float16 or bfloat16.
  const Argument& floating() const;
  /// The same, with a last dimension to work along.
  const Argument& activation() const;
  /// The shape and dtype of `x`.
  const Argument& like(const TensorView& x) const;
  /// Rows as wide as those of `x` that broadcast against it, in its dtype or float32.
  const Argument& rows_for(const TensorView& x) const;
  /// A single such row.
  const Argument& vector_for(const TensorView& x) const;
  /// One float32.
  const Argument& scalar() const;

  [[noreturn]] void fail(std::string_view property, std::string_view expected,
                         std::string_view actual) const;

 private:
  std::string_view op_;
  std::string_view name_;
  const TensorView* tensor_;
};

/// The arguments of one call. Name the inputs first, then the outputs: each tensor is checked for
/// being a valid view on the first one's device, and each output for overlap with all before it.
/// The views must outlive this object.
///
/// Naming the first tensor on a GPU also raises any fault of an earlier call (core/fault.hpp). An
/// operator that calls others keeps its Check alive meanwhile, so that none of them stops it
/// midway.
class Check {
 public:
  enum class Access : std::uint8_t {
    kRead,
    kReadOrReplace,  ///< An output may be this very tensor.
    kWrite,
  };

  explicit Check(std::string_view op);
  ~Check();
  Check(const Check&) = delete;
  Check& operator=(const Check&) = delete;

  /// The operator that the user called, of which this one may be a step.
  std::string_view users_op() const { return outermost_->op_; }

  Argument input(std::string_view name, const TensorView& tensor, Access access = Access::kRead);
  Argument input(std::string_view name, const std::optional<TensorView>& tensor,
                 Access access = Access::kRead);
  /// It may also be the very tensor `own_input`, which must be the object that input() was given.
  Argument output(std::string_view name, const TensorView& tensor,
                  const TensorView* own_input = nullptr);
  Argument output(std::string_view name, const std::optional<TensorView>& tensor);

  void finite(std::string_view name, double value) const;
  void finite_and_not_negative(std::string_view name, double value) const;
  void finite_and_above(std::string_view name, double value, double bound) const;

  /// The axis of `x` that the argument "dim" means, counted from the front.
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
