// The entry points that convert E4M3FN to E4M3FNUZ, the FP8 format of AMD's MI300.
//
// A byte is worth half as much in E4M3FNUZ, so the codes keep their bits and the scales double. A
// scale of 2^127 or more cannot double, so it stays as it is and its codes double instead.
#include "core/check.hpp"
#include "quant/encoded_rows.hpp"
#include "quant/fp8_transforms.hpp"
#include "quant/max_compat.hpp"

namespace spotweld {
namespace {

/// Views codes as uint8, so that a conversion may run in place although the two dtypes differ.
TensorView as_bytes(const Argument& argument, TensorView codes, DType dtype) {
  argument.dtype({dtype, DType::kUInt8});
  if (codes.rank() == 0) argument.fail("rank", "at least 1", "0");
  codes.dtype = DType::kUInt8;
  return codes;
}

}  // namespace

void to_e4m3fnuz(const QuantizedView& q, const QuantizedView& out, Stream stream) {
  constexpr std::string_view kName = "to_e4m3fnuz";
  Check check(kName);
  if (encoding_of(check, q.scheme) != Encoding::kFp8 || q.scheme.dtype != DType::kFloat8E4M3) {
    check.fail("q.scheme", "of float8_e4m3fn, and not MXFP8", "another");
  }
  Scheme converted = q.scheme;
  converted.dtype = DType::kFloat8E4M3Fnuz;
  // With the largest float16 scales, neither the scale nor the codes have room to double, so the
  // scales become float32.
  const bool widens = q.scheme.scale_dtype == DType::kFloat16;
  if (widens) converted.scale_dtype = DType::kFloat32;
  if (out.scheme != converted) {
    check.fail(
        "out.scheme",
        widens ? "q's, with float8_e4m3fnuz and float32 scales" : "q's, with float8_e4m3fnuz",
        "another");
  }
  if (q.global_scale || out.global_scale) check.fail("global_scale", "absent", "a tensor");

  const TensorView codes = as_bytes({kName, "q.data", &q.data}, q.data, q.scheme.dtype);
  const TensorView fnuz_codes = as_bytes({kName, "out.data", &out.data}, out.data, converted.dtype);
  check.input("q.data", codes);
  check_fp8_scale(check.input("q.scale", q.scale), q.scale, q.scheme, codes.shape);
  check.output("out.data", fnuz_codes, &codes).shape(codes.shape);
  check_fp8_scale(check.output("out.scale", out.scale, &q.scale), out.scale, converted,
                  codes.shape);

  convert_codes_to_fnuz(codes, fnuz_codes, stream);
  double_values(q, {fnuz_codes, out.scale, converted}, stream);
}

void codes_to_e4m3fnuz(const TensorView& codes, const TensorView& out, Stream stream) {
  constexpr std::string_view kName = "convert_e4m3fn_to_e4m3fnuz";
  const TensorView from = as_bytes({kName, "input", &codes}, codes, DType::kFloat8E4M3);
  const TensorView to = as_bytes({kName, "out", &out}, out, DType::kFloat8E4M3Fnuz);
  Check check(kName);
  check.input("input", from);
  check.output("out", to, &from).shape(from.shape);
  convert_codes_to_fnuz(from, to, stream);
}

}  // namespace spotweld
