// Encodes a TMA descriptor on the host.
#include "gpu/runtime/driver.cuh"
#include "gpu/sm90/tma.cuh"

namespace spotweld::gpu {

TensorMap::TensorMap(void* data, int element_bytes, std::int64_t rows, std::int64_t columns,
                     std::int64_t stride_bytes, Box box) {
  static const DriverFunction<PFN_cuTensorMapEncodeTiled_v12000> kEncode("cuTensorMapEncodeTiled",
                                                                         12000);
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride = stride_bytes;
  const cuuint32_t box_extents[] = {static_cast<cuuint32_t>(box.columns),
                                    static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t element_strides[] = {1, 1};
  const int box_row_bytes = box.columns * element_bytes;
  kEncode(&map_,
          element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
          data, extents, &stride, box_extents, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
          box_row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
          : box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                : CU_TENSOR_MAP_SWIZZLE_32B,
          CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace spotweld::gpu
