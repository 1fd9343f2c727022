#include "bindings/c/capi_call.hpp"
#include "spotweld/gemm.hpp"

using namespace spotweld;
using namespace spotweld::capi;

namespace {

static_assert(SPOTWELD_MAX_SKINNY_ROWS == kMaxSkinnyRows);

Epilogue epilogue_of(Call call, const SpotweldEpilogue* epilogue) {
  const SpotweldEpilogue e = or_defaults(epilogue);
  return {call.optional_view("bias", e.bias),
          call.choice("activation", "", e.activation, Activation::kSilu),
          call.optional_view("residual", e.residual)};
}

/// The outputs that gemm.hpp promises to write with no scratch.
bool needs_no_scratch(const QuantizedOutput& out) {
  const Scheme& scheme = out.tensor.scheme;
  return scheme.block_rows == 1 && scheme.block_columns == kFp8Group.block_columns &&
         (scheme.dtype == DType::kFloat8E4M3 || scheme.dtype == DType::kFloat8E5M2) &&
         !out.static_scale;
}

}  // namespace

SpotweldStatus spotweld_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                               const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                               SpotweldStream stream) {
  return calling("linear", [&](Call call) {
    linear(call.view("x", x), call.view("weight", weight), epilogue_of(call, epilogue),
           call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_gated_linear(const SpotweldTensor* x, const SpotweldTensor* weight,
                                     SpotweldActivation activation, const SpotweldTensor* out,
                                     const SpotweldTensor* scratch, SpotweldStream stream) {
  return calling("gated_linear", [&](Call call) {
    gated_linear(call.view("x", x), call.view("weight", weight),
                 call.choice("activation", "", activation, Activation::kSilu),
                 call.view("out", out), call.view("scratch", scratch), stream);
  });
}

SpotweldStatus spotweld_gated_linear_scratch_bytes(const SpotweldTensor* x,
                                                   const SpotweldTensor* weight,
                                                   const SpotweldTensor* out, SpotweldStream stream,
                                                   size_t* bytes) {
  return calling("gated_linear", [&](Call call) {
    call.required("bytes", bytes) = gated_linear_scratch_bytes(
        call.view("x", x), call.view("weight", weight), call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                  const SpotweldEpilogue* epilogue, const SpotweldTensor* out,
                                  SpotweldStream stream) {
  return calling("scaled_mm", [&](Call call) {
    scaled_mm(call.quantized("a", a), call.quantized("b", b), epilogue_of(call, epilogue),
              call.view("out", out), stream);
  });
}

SpotweldStatus spotweld_scaled_mm_quantized(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                            const SpotweldEpilogue* epilogue, SpotweldDType dtype,
                                            const SpotweldOutput* out, SpotweldStream stream) {
  return calling("scaled_mm", [&](Call call) {
    scaled_mm(call.quantized("a", a), call.quantized("b", b), epilogue_of(call, epilogue),
              call.dtype("dtype", dtype), call.quantized_output(out), stream);
  });
}

SpotweldStatus spotweld_scaled_mm_scratch_bytes(const SpotweldShape* shape, SpotweldDType dtype,
                                                const SpotweldOutput* out, size_t* bytes) {
  return calling("scaled_mm_scratch_bytes", [&](Call call) {
    const std::size_t plain_bytes = call.bytes(shape, dtype);
    call.required("bytes", bytes) = needs_no_scratch(call.quantized_output(out)) ? 0 : plain_bytes;
  });
}

SpotweldStatus spotweld_gated_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                        SpotweldActivation activation, SpotweldDType dtype,
                                        const SpotweldOutput* out, const SpotweldTensor* scratch,
                                        SpotweldStream stream) {
  return calling("gated_scaled_mm", [&](Call call) {
    gated_scaled_mm(call.quantized("a", a), call.quantized("b", b),
                    call.choice("activation", "", activation, Activation::kSilu),
                    call.dtype("dtype", dtype), call.output(out), call.view("scratch", scratch),
                    stream);
  });
}

SpotweldStatus spotweld_gated_scaled_mm_scratch_bytes(const SpotweldQuantized* a,
                                                      const SpotweldQuantized* b,
                                                      SpotweldDType dtype,
                                                      const SpotweldOutput* out,
                                                      SpotweldStream stream, size_t* bytes) {
  return calling("gated_scaled_mm", [&](Call call) {
    call.required("bytes", bytes) =
        gated_scaled_mm_scratch_bytes(call.quantized("a", a), call.quantized("b", b),
                                      call.dtype("dtype", dtype), call.output(out), stream);
  });
}

SpotweldStatus spotweld_grouped_scaled_mm(const SpotweldQuantized* a, const SpotweldQuantized* b,
                                          const SpotweldTensor* offsets,
                                          const SpotweldTensor* expert_ids,
                                          const SpotweldTensor* out, SpotweldStream stream) {
  return calling("grouped_scaled_mm", [&](Call call) {
    grouped_scaled_mm(call.quantized("a", a), call.quantized("b", b), call.view("offsets", offsets),
                      call.view("expert_ids", expert_ids), call.view("out", out), stream);
  });
}
