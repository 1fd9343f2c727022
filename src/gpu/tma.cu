#include <cudaTypedefs.h>

#include <string>

#include "gpu/launch.cuh"
#include "gpu/tma.cuh"
#include "spotweld/errors.hpp"

namespace spotweld::gpu {
namespace {

/// Looked up, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault));
  if (function == nullptr) throw DeviceError("spotweld: the CUDA driver lacks tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

TensorMap::TensorMap(void* data, int element_bytes, std::int64_t rows, std::int64_t columns,
                     std::int64_t stride_bytes, Box box) {
  static const auto kEncode = find_encoder();
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride = stride_bytes;
  const cuuint32_t box_extents[] = {static_cast<cuuint32_t>(box.columns),
                                    static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t steps[] = {1, 1};
  const int line_bytes = box.columns * element_bytes;
  const auto encode = [&] {
    return kEncode(
        &map_, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2, data, extents, &stride, box_extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        line_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
        : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                           : CU_TENSOR_MAP_SWIZZLE_32B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime needs one, and this call goes past the runtime.
    int device = 0;
    check(cudaGetDevice(&device));
    check(cudaSetDevice(device));
    status = encode();
  }
  if (status != CUDA_SUCCESS) {
    throw DeviceError("spotweld: CUDA error " + std::to_string(status) + " in a tensor map");
  }
}

}  // namespace spotweld::gpu
