// The tests behind Check and Argument, and the text of their errors.
#include "core/check.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>
#include <vector>

#include "core/fault.hpp"

namespace spotweld {
namespace {

/// The Check of the operator that the user called on this thread, while that call lasts.
constinit thread_local const Check* outermost_check = nullptr;

/// Formats the dtypes as "a, b or c", leaving out repeats.
std::string list_of(std::initializer_list<DType> dtypes) {
  std::vector<DType> distinct;
  for (const DType dtype : dtypes) {
    if (std::count(distinct.begin(), distinct.end(), dtype) == 0) distinct.push_back(dtype);
  }
  std::string text;
  for (const DType dtype : distinct) {
    if (!text.empty()) text += dtype == distinct.back() ? " or " : ", ";
    text += name_of(dtype);
  }
  return text;
}

bool broadcasts(const Dims& from, const Dims& to) {
  if (from.rank() > to.rank()) return false;
  for (int axis = -1; axis >= -from.rank(); --axis) {
    if (from[axis] != 1 && from[axis] != to[axis]) return false;
  }
  return true;
}

bool rows_broadcast(const Dims& from, const Dims& to) {
  return from.rank() > 0 && broadcasts(from, to) && from[-1] == to[-1];
}

}  // namespace

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.rank(); ++axis) {
    if (axis > 0) text += ", ";
    text += std::to_string(dims[axis]);
  }
  return text + "]";
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string error_message(std::string_view op, std::string_view subject, std::string_view expected,
                          std::string_view actual) {
  std::string message(op);
  message.append(": ").append(subject).append(" must be ").append(expected);
  return message.append(", got ").append(actual);
}

const Argument& Argument::dtype(std::initializer_list<DType> allowed) const {
  if (tensor_ && std::find(allowed.begin(), allowed.end(), tensor_->dtype) == allowed.end()) {
    fail("dtype", list_of(allowed), name_of(tensor_->dtype));
  }
  return *this;
}

const Argument& Argument::shape(const Dims& expected) const {
  if (tensor_ && tensor_->shape != expected) {
    fail("shape", to_string(expected), to_string(tensor_->shape));
  }
  return *this;
}

const Argument& Argument::rank(int expected, std::string_view form) const {
  if (tensor_ && tensor_->rank() != expected) fail("shape", form, to_string(tensor_->shape));
  return *this;
}

const Argument& Argument::broadcasts_to(const Dims& shape) const {
  if (tensor_ && !broadcasts(tensor_->shape, shape)) {
    fail("shape", to_string(shape) + " or broadcast to it", to_string(tensor_->shape));
  }
  return *this;
}

const Argument& Argument::floating() const {
  return dtype({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

const Argument& Argument::activation() const {
  if (tensor_ && tensor_->rank() == 0) fail("rank", "at least 1", "0");
  return floating();
}

const Argument& Argument::like(const TensorView& x) const {
  return dtype({x.dtype}).shape(x.shape);
}

const Argument& Argument::rows_for(const TensorView& x) const {
  if (tensor_ && !rows_broadcast(tensor_->shape, x.shape)) {
    fail("shape", to_string(x.shape) + " or broadcast to it in all but the last dimension",
         to_string(tensor_->shape));
  }
  return dtype({x.dtype, DType::kFloat32});
}

const Argument& Argument::vector_for(const TensorView& x) const {
  const std::int64_t width = x.shape[-1];
  if (tensor_ &&
      (tensor_->rank() == 0 || tensor_->shape[-1] != width || tensor_->numel() != width)) {
    fail("shape", to_string(Dims{width}), to_string(tensor_->shape));
  }
  return dtype({x.dtype, DType::kFloat32});
}

const Argument& Argument::scalar() const {
  if (tensor_ && tensor_->numel() != 1) fail("shape", "[1]", to_string(tensor_->shape));
  return dtype({DType::kFloat32});
}

void Argument::fail(std::string_view property, std::string_view expected,
                    std::string_view actual) const {
  Check(op_).fail(std::string(name_).append(" ").append(property), expected, actual);
}

Check::Check(std::string_view op) : op_(op) {
  if (outermost_check == nullptr) outermost_check = this;
  outermost_ = outermost_check;
}

Check::~Check() {
  if (outermost_ == this) outermost_check = nullptr;
}

Argument Check::input(std::string_view name, const TensorView& tensor, Access access) {
  return add(name, &tensor, access);
}

Argument Check::input(std::string_view name, const std::optional<TensorView>& tensor,
                      Access access) {
  return add(name, tensor ? &*tensor : nullptr, access);
}

Argument Check::output(std::string_view name, const TensorView& tensor,
                       const TensorView* own_input) {
  return add(name, &tensor, Access::kWrite, own_input);
}

Argument Check::output(std::string_view name, const std::optional<TensorView>& tensor) {
  return input(name, tensor, Access::kWrite);
}

void Check::finite(std::string_view name, double value) const {
  if (!std::isfinite(value)) fail(name, "finite", to_string(value));
}

void Check::finite_and_not_negative(std::string_view name, double value) const {
  if (!std::isfinite(value) || value < 0) fail(name, "finite and not negative", to_string(value));
}

void Check::finite_and_above(std::string_view name, double value, double bound) const {
  if (std::isfinite(value) && value > bound) return;
  fail(name, "finite and above " + to_string(bound), to_string(value));
}

int Check::axis(std::int64_t dim, const TensorView& x) const {
  const int rank = std::max(x.rank(), 1);
  if (dim < -rank || dim >= rank) {
    fail("dim", "from " + std::to_string(-rank) + " to " + std::to_string(rank - 1),
         std::to_string(dim));
  }
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

void Check::fail(std::string_view subject, std::string_view expected,
                 std::string_view actual) const {
  throw std::invalid_argument(error_message(op_, subject, expected, actual));
}

Argument Check::add(std::string_view name, const TensorView* tensor, Access access,
                    const TensorView* own_input) {
  const Argument argument(op_, name, tensor);
  if (tensor == nullptr) return argument;
  if (count_ == 0 && outermost_ == this && !tensor->device.is_cpu()) raise_device_fault();
  check_view(argument, *tensor);
  const Entry entry{name, tensor, access, footprint(*tensor)};
  if (access == Access::kWrite) check_overlap(argument, entry, own_input);
  entries_.at(count_++) = entry;
  return argument;
}

void Check::check_view(const Argument& argument, const TensorView& tensor) const {
  if (tensor.strides.rank() != tensor.rank()) {
    argument.fail("strides", "one for each dimension of " + to_string(tensor.shape),
                  to_string(tensor.strides));
  }
  if (std::any_of(tensor.shape.begin(), tensor.shape.end(), [](auto size) { return size < 0; })) {
    argument.fail("shape", "free of negative sizes", to_string(tensor.shape));
  }
  if (tensor.data == nullptr && tensor.numel() != 0) argument.fail("data", "allocated", "null");
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) != 0) {
    argument.fail("data", "aligned to its element size", "a misaligned address");
  }
  if (count_ > 0 && tensor.device != entries_[0].tensor->device) {
    argument.fail("device", to_string(entries_[0].tensor->device), to_string(tensor.device));
  }
}

void Check::check_overlap(const Argument& argument, const Entry& output,
                          const TensorView* own_input) const {
  if (may_overlap_itself(*output.tensor)) {
    argument.fail("strides", "such that no elements overlap", to_string(output.tensor->strides));
  }
  for (const Entry& other : std::span(entries_.data(), count_)) {
    if (!output.bytes.intersects(other.bytes)) continue;
    const bool replaceable =
        other.access == Access::kReadOrReplace || (own_input && other.tensor == own_input);
    if (replaceable && same_elements(*output.tensor, *other.tensor)) continue;
    if (may_overlap(*output.tensor, *other.tensor)) {
      const std::string expected = replaceable ? "the same as or apart from " : "apart from ";
      argument.fail("memory", expected + std::string(other.name), "an overlap");
    }
  }
}

}  // namespace spotweld
