#include "attention/dense/dense.hpp"
#include "bindings/ffi/export.hpp"

namespace spotweld::ffi {

void dense_attention(In<"q"> q, In<"k"> k, In<"v"> v, Out<"out"> out, CurrentStream stream) {
  spotweld::dense_attention(q, k, v, out, stream);
}
SPOTWELD_FFI_OPERATOR(dense_attention)

}  // namespace spotweld::ffi
