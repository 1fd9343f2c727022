// The entry point of `dense_attention`: it validates the arguments, and launches the kernel once
// for each sequence.
#include "attention/dense/dense.hpp"

#include <string_view>
#include <tuple>

#include "attention/dense/dense_params.hpp"
#include "core/check.hpp"

namespace spotweld {
namespace {

using attention::kHeadDim;

constexpr std::string_view kOperator = "dense_attention";
/// These limits keep TMA coordinates and the number of work tiles within 31 bits.
constexpr std::int64_t kMaxTokens = 1 << 26, kMaxHeads = 1 << 10;

/// Views a tensor of [B, tokens, heads, 128] as one matrix for each sequence, and checks its
/// strides.
class Sequences {
 public:
  Sequences(const Argument& argument, const TensorView& tensor)
      : first_(matrix_of({tensor.data,
                          tensor.dtype,
                          tensor.device,
                          {tensor.shape[1], tensor.shape[2] * kHeadDim},
                          {tensor.strides[1], 1}})),
        stride_bytes_(tensor.shape[0] > 1 ? tensor.strides[0] * size_of(tensor.dtype) : 0) {
    const auto& [shape, strides] = std::tie(tensor.shape, tensor.strides);
    const bool is_packed = strides[3] == 1 && (shape[2] == 1 || strides[2] == kHeadDim) &&
                           (shape[1] == 1 || strides[1] >= shape[2] * kHeadDim);
    if (tensor.numel() > 0 && !(is_packed && first_.aligned_to(16) && stride_bytes_ % 16 == 0)) {
      argument.fail("strides", "those of aligned tokens with contiguous heads", to_string(strides));
    }
  }

  Matrix operator[](std::int64_t index) const {
    Matrix matrix = first_;
    matrix.first.data += index * stride_bytes_;
    return matrix;
  }

 private:
  Matrix first_;
  std::int64_t stride_bytes_;
};

void check_shape(const Argument& argument, const TensorView& tensor, std::int64_t min_tokens) {
  const Dims& shape = tensor.shape;
  if (tensor.rank() != 4 || shape[1] < min_tokens || shape[1] > kMaxTokens ||
      shape[2] > kMaxHeads || shape[3] != kHeadDim) {
    argument.fail("shape",
                  "[B, " + to_string(min_tokens) + " to 2^26 tokens, up to 1024 heads, 128]",
                  to_string(shape));
  }
}

}  // namespace

void dense_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                     const TensorView& out, Stream stream) {
  Check check(kOperator);
  const Argument queries = check.input("q", q).dtype({DType::kFloat16, DType::kBFloat16});
  const Argument keys = check.input("k", k).dtype({q.dtype});
  check_shape(queries, q, 0);
  check_shape(keys, k, 1);
  keys.shape({q.shape[0], k.shape[1], q.shape[2], kHeadDim});
  const Sequences all_q(queries, q), all_k(keys, k), all_v(check.input("v", v).like(k), v);
  const Sequences all_out(check.output("out", out).like(q), out);

  if (q.device.is_cpu()) queries.fail("device", "a Hopper GPU", to_string(q.device));
  const gpu::Queue queue(q.device, stream);
  if (!queue.has_wgmma()) queries.fail("device", "a Hopper GPU", to_string(q.device));
  if constexpr (gpu::kBuilt) {
    for (std::int64_t i = 0; i < q.shape[0] && q.numel() > 0; ++i) {
      attention::dense_sm90({all_q[i], all_k[i], all_v[i], all_out[i], static_cast<int>(q.shape[1]),
                             static_cast<int>(k.shape[1]), static_cast<int>(q.shape[2])},
                            queue);
    }
  }
}

}  // namespace spotweld
