#include "bindings/c/capi_call.hpp"

#include <span>
#include <string>

namespace spotweld::capi {

static_assert(SPOTWELD_MAX_RANK == Dims::kMaxRank);

DType Call::dtype(Name name, SpotweldDType dtype, std::string_view property) const {
  return choice(name, property, dtype, DType::kFloat8E5M2);
}

Dims Call::shape(Name name, const SpotweldShape* shape) const {
  const int rank = choice(name, "rank", required(name, shape).rank, Dims::kMaxRank);
  const Dims sizes(std::span(shape->sizes, rank));
  // Strides and byte counts are products of the sizes, even where one of them is zero.
  std::int64_t bytes = size_of(DType::kInt64);
  for (const std::int64_t size : sizes) {
    const bool overflows = __builtin_mul_overflow(bytes, size == 0 ? 1 : size, &bytes);
    if (size >= 0 && !overflows) continue;
    const bool is_shape = std::string_view(name.argument) == "shape";
    fail(name, is_shape ? "" : "shape",
         size < 0 ? "free of negative sizes" : "small enough to address", to_string(sizes));
  }
  return sizes;
}

TensorView Call::view(Name name, const SpotweldTensor* tensor) const {
  const auto& [data, type, device, sizes, strides] = required(name, tensor);
  choice(name, "device kind", device.kind, Device::Kind::kCuda);
  TensorView view = TensorView::contiguous(data, dtype(name, type, "dtype"), device_of(op_, device),
                                           shape(name, &sizes));
  if (strides) view.strides = Dims(std::span(strides, view.rank()));
  return view;
}

std::optional<TensorView> Call::optional_view(Name name, const SpotweldTensor* tensor) const {
  if (tensor == nullptr) return std::nullopt;
  return view(name, tensor);
}

Scheme Call::scheme(Name name, const SpotweldScheme* scheme) const {
  constexpr std::uint32_t kKnownFlags =
      SPOTWELD_SCHEME_POWER_OF_TWO | SPOTWELD_SCHEME_RECIPROCAL | SPOTWELD_SCHEME_NO_AMAX_FLOOR;
  const SpotweldScheme& s = required(name, scheme);
  if (s.flags & ~kKnownFlags) fail(name, "flags", "SPOTWELD_SCHEME_* bits", to_string(s.flags));
  Scheme result{dtype(name, s.dtype, "dtype"), s.block_rows, s.block_columns,
                dtype(name, s.scale_dtype, "scale_dtype")};
  result.power_of_two = s.flags & SPOTWELD_SCHEME_POWER_OF_TWO;
  result.reciprocal = s.flags & SPOTWELD_SCHEME_RECIPROCAL;
  result.scale_floor = s.scale_floor;
  if (s.upper_bound != 0) result.upper_bound = s.upper_bound;
  if (s.amax_floor != 0 || s.flags & SPOTWELD_SCHEME_NO_AMAX_FLOOR)
    result.amax_floor = s.amax_floor;
  return result;
}

QuantizedView Call::quantized(const char* name, const SpotweldQuantized* tensor) const {
  const SpotweldQuantized& q = required(name, tensor);
  return {view({name, "data"}, &q.data), view({name, "scale"}, &q.scale),
          scheme({name, "scheme"}, &q.scheme),
          optional_view({name, "global_scale"}, q.global_scale)};
}

QuantizedOutput Call::quantized_output(const SpotweldOutput* out) const {
  const auto& [plain, tensor, static_scale, scratch] = required("out", out);
  required("out.quantized", tensor);
  if (plain) fail("out.plain", "", "null for a quantized result", "a tensor");
  return {quantized("out", tensor), optional_view("out.static_scale", static_scale),
          optional_view("out.scratch", scratch)};
}

Output Call::output(const SpotweldOutput* out) const {
  if (required("out", out).quantized) return quantized_output(out);
  if (out->plain == nullptr) fail("out", "", "plain or quantized", "neither");
  if (out->static_scale) fail("out.static_scale", "", "null for a plain result", "a tensor");
  if (out->scratch) fail("out.scratch", "", "null for a plain result", "a tensor");
  return view("out", out->plain);
}

std::variant<float, TensorView> Call::cache_scale(Name name, SpotweldCacheScale scale) const {
  if (scale.tensor) return view(name, scale.tensor);
  return scale.number == 0 ? 1.0F : scale.number;
}

KvCache Call::kv_cache(const SpotweldKvCache* cache) const {
  const SpotweldKvCache& c = required("cache", cache);
  return {view("k_cache", &c.k), view("v_cache", &c.v), cache_scale("k_scale", c.k_scale),
          cache_scale("v_scale", c.v_scale)};
}

dsa::LatentCache Call::latent_cache(const SpotweldLatentCache* cache) const {
  const SpotweldLatentCache& c = required("cache", cache);
  return {view("cache", &c.entries), cache_scale("scale", {c.scale, c.scale_tensor})};
}

std::size_t Call::bytes(const SpotweldShape* shape, SpotweldDType dtype) const {
  const Dims sizes = this->shape("shape", shape);
  std::ptrdiff_t bytes = size_of(this->dtype("dtype", dtype));
  for (const std::int64_t size : sizes) bytes *= size;
  return bytes;
}

void Call::fail(Name name, std::string_view property, std::string_view expected,
                std::string_view actual) const {
  std::string subject = name.argument;
  if (name.member) subject.append(".").append(name.member);
  if (!property.empty()) subject.append(" ").append(property);
  Check(op_).fail(subject, expected, actual);
}

}  // namespace spotweld::capi
