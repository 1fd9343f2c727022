// The entry points of gelu, swiglu and geglu. A gated activation splits its input into two views,
// gate and up, so all three run the same element-wise kernel.
#include "spotweld/activation.hpp"

#include <optional>
#include <string>

#include "activation/activation_params.hpp"
#include "core/check.hpp"
#include "core/views.hpp"

namespace spotweld {
namespace {

Activation gelu_of(const Check& check, GeluForm form) {
  if (form == GeluForm::kExact) return Activation::kGelu;
  if (form == GeluForm::kTanh) return Activation::kTanhGelu;
  check.fail("form", "kExact or kTanh", std::to_string(static_cast<int>(form)));
}

/// Merges adjacent rows as far as the strides allow. Rows that are narrow, or not a whole number of
/// vectors, then run at full speed.
void merge_rows(TensorView& x, std::optional<TensorView>& up, TensorView& out) {
  x = with_rank(x, 1);
  out = with_rank(out, 1);
  while (rows_adjoin(x) && rows_adjoin(out) && x.shape[-2] * x.shape[-1] < RowGrid::kCompactWidth) {
    x = with_joined_rows(x);
    out = with_joined_rows(out);
    if (up) up = with_joined_rows(*up);  // `up` has the same strides as x.
  }
}

void run(Activation function, TensorView x, std::optional<TensorView> up, Output out,
         Stream stream) {
  if (auto* plain = std::get_if<TensorView>(&out)) merge_rows(x, up, *plain);
  ActivationParams p;
  p.function = function;
  RowSpace space(x.shape);
  space.bind(p.x, x);
  space.bind(p.up, up);
  bind(space, p.out, out, x.shape);
  space.for_each_grid(p.grid, [&] {
    if (x.device.is_cpu()) return simd::dispatch([&]<simd::Isa kIsa> { activation_cpu<kIsa>(p); });
    const gpu::Queue queue(x.device, stream);
    if constexpr (gpu::kBuilt) activation_cuda(p, queue);
  });
}

/// out = function(gate) * up, where gate and up are the two halves of `x` along `dim`.
void gated_activation(Check& check, Activation function, const TensorView& x, std::int64_t dim,
                      const Output& out, Stream stream) {
  const Argument input = check.input("x", x).activation();
  const int axis = check.axis(dim, x);
  if (x.shape[axis] % 2 != 0) {
    input.fail("shape", "even along dim " + std::to_string(dim), to_string(x.shape));
  }
  const std::int64_t half = x.shape[axis] / 2;
  const TensorView gate = sliced(x, axis, 0, half);
  check_output(check, out, gate);
  const TensorView up = sliced(x, axis, half, half);
  write_output(out, gate, stream,
               [&](const Output& target) { run(function, gate, up, target, stream); });
}

}  // namespace

void gelu(const TensorView& x, GeluForm form, const Output& out, Stream stream) {
  Check check("gelu");
  const Argument input = check.input("x", x, Check::Access::kReadOrReplace).floating();
  if (std::holds_alternative<QuantizedOutput>(out)) input.activation();
  check_output(check, out, x);
  const Activation function = gelu_of(check, form);
  write_output(out, x, stream, [&](const Output& target) { run(function, x, {}, target, stream); });
}

void swiglu(const TensorView& x, std::int64_t dim, const Output& out, Stream stream) {
  Check check("swiglu");
  gated_activation(check, Activation::kSilu, x, dim, out, stream);
}

void geglu(const TensorView& x, std::int64_t dim, GeluForm form, const Output& out, Stream stream) {
  Check check("geglu");
  gated_activation(check, gelu_of(check, form), x, dim, out, stream);
}

}  // namespace spotweld
