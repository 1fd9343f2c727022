// Encodes a TMA descriptor on the host.
#include "gpu/runtime/driver.cuh"
#include "gpu/sm90/tma.cuh"

namespace spotweld::gpu {
namespace {

/// The arrays begin with the columns, except that `stride_bytes` leaves them out.
template <int kRank>
void encode_tensor_map(CUtensorMap& map, void* data, int element_bytes,
                       const std::int64_t (&extents)[kRank],
                       const std::int64_t (&stride_bytes)[kRank - 1], const int (&box)[kRank]) {
  static const DriverFunction<PFN_cuTensorMapEncodeTiled_v12000> kEncode("cuTensorMapEncodeTiled",
                                                                         12000);
  const cuuint32_t element_strides[] = {1, 1, 1, 1};
  const int box_row_bytes = box[0] * element_bytes;
  kEncode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
          kRank, data, reinterpret_cast<const cuuint64_t*>(extents),
          reinterpret_cast<const cuuint64_t*>(stride_bytes),
          reinterpret_cast<const cuuint32_t*>(box), element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
          box_row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
          : box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                : CU_TENSOR_MAP_SWIZZLE_32B,
          CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace

TensorMap::TensorMap(void* data, int element_bytes, std::int64_t rows, std::int64_t columns,
                     std::int64_t stride_bytes, Box box) {
  encode_tensor_map(map_, data, element_bytes, {columns, rows}, {stride_bytes},
                    {box.columns, box.rows});
}

TensorMap::TensorMap(const Rows& rows, const RowIndex& extents, std::int64_t columns, Box box) {
  const auto [x, height, y] = extents.along;
  const auto stride = [&](int axis) {
    return extents.along[axis] == 1 ? round_up(2 * columns, kPackBytes) : rows.stride_bytes[axis];
  };
  encode_tensor_map(map_, rows.first.data, 2, {columns, x, height, y},
                    {stride(0), stride(1), stride(2)}, {box.columns, 1, box.rows, 1});
}

}  // namespace spotweld::gpu
