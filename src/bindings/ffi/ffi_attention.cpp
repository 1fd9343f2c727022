#include "attention/dense/dense.hpp"
#include "bindings/ffi/ffi.hpp"

namespace spotweld::ffi {
namespace {

void dense_attention(Tensor q, Tensor k, Tensor v, Tensor out) {
  const Call call("dense_attention");
  const TensorView queries = call.view("q", q);
  spotweld::dense_attention(queries, call.view("k", k), call.view("v", v), call.view("out", out),
                            stream_of(q));
}

}  // namespace
}  // namespace spotweld::ffi

SPOTWELD_FFI_EXPORT(dense_attention)
