#include "bindings/ffi/arguments.hpp"

#include <omp.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <charconv>
#include <span>
#include <string>

#include "core/check.hpp"

namespace spotweld::ffi {
namespace {

struct KnownDType {
  DLDataType dlpack;
  DType dtype;
};

constexpr KnownDType kKnownDTypes[] = {
    {{kDLBfloat, 16, 1}, DType::kBFloat16},
    {{kDLFloat, 32, 1}, DType::kFloat32},
    {{kDLFloat, 16, 1}, DType::kFloat16},
    {{kDLFloat8_e4m3fn, 8, 1}, DType::kFloat8E4M3},
    {{kDLFloat8_e8m0fnu, 8, 1}, DType::kFloat8E8M0},
    {{kDLFloat4_e2m1fn, 4, 2}, DType::kFloat4E2M1x2},
    {{kDLFloat8_e4m3fnuz, 8, 1}, DType::kFloat8E4M3Fnuz},
    {{kDLFloat8_e5m2, 8, 1}, DType::kFloat8E5M2},
    {{kDLUInt, 8, 1}, DType::kUInt8},
    {{kDLInt, 32, 1}, DType::kInt32},
    {{kDLInt, 64, 1}, DType::kInt64},
    {{kDLBool, 8, 1}, DType::kBool},
};

DType dtype_of(const Argument& argument, DLDataType dlpack, std::string_view expected) {
  for (const KnownDType& known : kKnownDTypes) {
    if (known.dlpack == dlpack) return known.dtype;
  }
  if (dlpack.code == kDLComplex) {  // TVM FFI has no name for these.
    argument.fail("dtype", expected, "complex" + std::to_string(dlpack.bits));
  }
  argument.fail("dtype", expected, std::string(tvm::ffi::DLDataTypeToString(dlpack)));
}

/// A new thread starts with OpenMP's default thread count. PyTorch corrects it in the thread's
/// first parallel loop, but one of our operators may run before that.
void adopt_pytorch_thread_count() {
  thread_local bool adopted = false;
  if (adopted) return;
  const auto count = tvm::ffi::Function::GetGlobalRequired("spotweld.get_num_threads");
  omp_set_num_threads(count().cast<int>());
  adopted = true;
}

Device device_of(const Argument& argument, DLDevice dlpack) {
  if (dlpack.device_type == kDLCUDA) return Device::cuda(dlpack.device_id);
  if (dlpack.device_type == kDLCPU || dlpack.device_type == kDLCUDAHost) {
    adopt_pytorch_thread_count();
    return Device::cpu();
  }
  argument.fail("device", "cpu or cuda", "DLPack device " + std::to_string(dlpack.device_type));
}

}  // namespace

TensorView Arguments::view(std::string_view name, const DLTensor* tensor,
                           std::string_view dtypes) const {
  const Argument argument(op_, name, nullptr);
  if (tensor->ndim > Dims::kMaxRank) {
    argument.fail("rank", "at most " + std::to_string(Dims::kMaxRank),
                  std::to_string(tensor->ndim));
  }
  const auto rank = static_cast<std::size_t>(tensor->ndim);
  return {static_cast<char*>(tensor->data) + tensor->byte_offset,
          dtype_of(argument, tensor->dtype, dtypes), device_of(argument, tensor->device),
          Dims(std::span(tensor->shape, rank)), Dims(std::span(tensor->strides, rank))};
}

Scheme Arguments::scheme(const tvm::ffi::String& text) const {
  const char* at = text.data();
  const char* const end = at + text.size();
  const auto next = [&](auto number) {
    const auto [stop, error] = std::from_chars(at, end, number);
    if (error != std::errc{} || stop == end) Check(op_).fail("scheme", "in range", text.c_str());
    at = stop + 1;
    return number;
  };
  const auto dtype = [&] { return DType{next(std::uint8_t{})}; };
  const auto size = [&] { return next(std::int64_t{}); };
  const auto flag = [&] { return next(0) != 0; };
  const auto real = [&] { return static_cast<float>(next(0.0)); };
  return {dtype(), size(), size(), dtype(), flag(), real(), real(), real(), flag()};
}

Stream Arguments::stream() const {
  const DLDevice device = first_->cast<DLTensor*>()->device;
  if (device.device_type != kDLCUDA) return nullptr;
  return static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, device.device_id));
}

}  // namespace spotweld::ffi
