#include "bindings/ffi/export.hpp"

namespace spotweld::ffi {

void gelu(In<"x"> x, Result out, Enum<"form", GeluForm> form, CurrentStream stream) {
  spotweld::gelu(x, form, out, stream);
}
SPOTWELD_FFI_OPERATOR(gelu)

void swiglu(In<"x"> x, Result out, Int<"dim"> dim, CurrentStream stream) {
  spotweld::swiglu(x, dim, out, stream);
}
SPOTWELD_FFI_OPERATOR(swiglu)

void geglu(In<"x"> x, Result out, Int<"dim"> dim, Enum<"form", GeluForm> form,
           CurrentStream stream) {
  spotweld::geglu(x, dim, form, out, stream);
}
SPOTWELD_FFI_OPERATOR(geglu)

void softmax(In<"x"> x, OptionalIn<"mask", "bool, float32 or that of x"> mask, Out<"out"> out,
             Int<"dim"> dim, CurrentStream stream) {
  spotweld::softmax(x, dim, mask, out, stream);
}
SPOTWELD_FFI_OPERATOR(softmax)

}  // namespace spotweld::ffi
