"""For each operator, a check that a result is the reference's, within what FP32 can lose."""

from itertools import pairwise

import torch

from helpers import FP32_ROUNDOFF, assert_rounded_once, assert_same_bits
from spotweld import geglu, linear, reference, scaled_mm, swiglu
from spotweld._core import native

FP32_TINY = 2.0**-126  # The exponential flushes anything smaller to zero.


def sum_error(x, residual=None, gate=None, gate_bias=None, input_scale=None, **_):
    """Bounds what FP32 loses in the residual sum: two roundings of the gate, and one of the sum."""
    if residual is None and gate is None and input_scale is None:
        return torch.zeros_like(x, dtype=torch.float64)
    product = reference.gated_residual(x, None, gate, gate_bias=gate_bias, input_scale=input_scale)
    total = product if residual is None else product + residual
    return FP32_ROUNDOFF * (2 * product.abs() + total.abs())


def check_sum(result, **arguments):
    assert result.dtype == arguments["x"].dtype
    assert_rounded_once(result, reference.gated_residual(**arguments), sum_error(**arguments))


def check_norm(result, eps=1e-6, **arguments):
    r, y = reference.modulated_layernorm(eps=eps, **arguments)
    assert [part.dtype for part in result] == [arguments["x"].dtype] * 2
    r_error = sum_error(**arguments)
    assert_rounded_once(result[0], r, r_error)

    def size(name, absent=0.0):
        term = arguments.get(name)
        return absent if term is None else term.double().abs()

    # The sum's error reaches n directly and through both statistics. Then come 16 roundings: the
    # depth of the reductions, the square root and the affine steps.
    deviation = r - r.mean(-1, keepdim=True)
    std = (deviation.square().mean(-1, keepdim=True) + eps).sqrt()
    n = deviation.abs() / std
    typical = r_error.square().mean(-1, keepdim=True).sqrt()
    n_error = (r_error + typical * (1 + n)) / std + 16 * FP32_ROUNDOFF * (1 + n)
    gain = 1 + size("scale") + size("scale_bias")
    offset = size("bias") * gain + size("shift") + size("shift_bias")
    error = n_error * size("weight", 1.0) * gain + 4 * FP32_ROUNDOFF * offset
    assert_rounded_once(result[1], y, error.reshape(y.shape))


def check_dit(result, input, gamma=None, beta=None, input_global_scaling_factor=None, **arguments):
    terms = {"weight": gamma, "bias": beta, "input_scale": input_global_scaling_factor}
    check_norm(result, x=input, **terms, **arguments)


def check_quantize(result, **arguments):
    assert result.shape == arguments["x"].shape
    assert_same_bits(result, reference.quantize(**arguments))


def check_dequantize(result, q, dtype):
    exact = reference.dequantize(q)
    assert result.dtype == dtype
    assert_rounded_once(result, exact, FP32_ROUNDOFF * exact.abs())


def check_layernorm(result, x, residual=None, eps=1e-5, **affine):
    pair = (x, result) if residual is None else result
    check_norm(pair, eps, x=x, residual=residual, **affine)


def check_rmsnorm(result, x, weight, residual=None, eps=1e-6, weight_offset=0.0):
    r = reference.gated_residual(x, residual, None)
    if residual is not None:
        check_sum(result[0], x=x, residual=residual, gate=None)
        result = result[1]
    y = reference.rmsnorm(r, weight, eps, weight_offset=weight_offset)
    assert result.dtype == x.dtype
    # The sum's one rounding reaches y directly and through the statistic. Then come 16 more.
    assert_rounded_once(result, y, 18 * FP32_ROUNDOFF * y.abs())


def check_softmax(result, x, dim=-1, mask=None):
    y = reference.softmax(x, dim, mask)
    assert result.dtype == x.dtype
    if y.numel() == 0:
        return assert_rounded_once(result, y, 0)
    # An exponent is rounded three times, and once more if a mask is added. The errors of the
    # exponentials reach the sum in proportion to their shares of it.
    exponent_error = 3 * (y / y.amax(dim, keepdim=True)).log().abs()
    if mask is not None and mask.dtype != torch.bool:
        exponent_error += (x.double() + mask).abs()
    error = y * exponent_error.nan_to_num(0, 0)
    error += y * (error.sum(dim, keepdim=True) + 16)
    return assert_rounded_once(result, y, FP32_ROUNDOFF * error + FP32_TINY * (y > 0))


def activation_check(exact, exponent):
    """`exponent(gate)` is the size of what is exponentiated, which is rounded up to four times."""

    def check(result, x, **options):
        y = exact(x, **options)
        gate, up = x.double(), 1
        if exact is not reference.gelu:
            gate, up = gate.tensor_split(2, options.get("dim", -1))
        roundings = 16 + 4 * exponent(gate.clamp(max=0).abs(), options.get("approximate"))
        flushed = 2 * FP32_TINY * (1 + gate.abs()) * (1 + abs(up))
        assert result.dtype == x.dtype
        assert_rounded_once(result, y, FP32_ROUNDOFF * roundings * y.abs() + flushed)

    return check


def gelu_exponent(t, approximate):
    return 1.6 * (t + 0.045 * t**3) if approximate == "tanh" else t * t / 2


check_gelu = activation_check(reference.gelu, gelu_exponent)
check_geglu = activation_check(reference.geglu, gelu_exponent)
check_swiglu = activation_check(reference.swiglu, lambda t, _: t)


def check_rope(result, q, k, cos, sin, computed_angles=False, **options):
    """For both RoPE operators. A computed cosine's error is relative to 1, not to itself."""
    normed = "q_weight" in options
    exact = reference.qk_norm_rope if normed else reference.apply_rotary_pos_emb
    # A result is the sum or difference of two products, each of which these give alone.
    by_cos = exact(q, k, cos=cos.abs() + 2 * computed_angles, sin=0 * sin, **options)
    by_sin = exact(q, k, cos=0 * cos, sin=sin.abs() + 2 * computed_angles, **options)
    expected = exact(q, k, cos=cos, sin=sin, **options)
    for ours, y, first, second in zip(result, expected, by_cos, by_sin, strict=True):
        assert ours.dtype == q.dtype
        roundings = 18 if normed else 2
        assert_rounded_once(ours, y, roundings * FP32_ROUNDOFF * (first.abs() + second.abs()))


def fp32_summation_error(k):
    """For operands of random sign. A partial sum is then about 1 / sqrt(K) of the sum of the
    products' magnitudes, so K roundings of one, even if all truncate as tensor cores do, lose at
    most 2 sqrt(K) roundoffs of that sum. Within a step, aligning 16 products loses one each."""
    return FP32_ROUNDOFF * (16 + 2 * k**0.5)


def check_linear(result, x, weight, bias=None, activation=None, residual=None, out_dtype=None):
    assert result.dtype == (out_dtype or x.dtype)
    error = fp32_summation_error(x.shape[-1])
    check_product(result, error, x, weight, bias, activation, residual)


def apply_gate(product, activation, **quantization):
    if activation == "silu":
        return swiglu(product, **quantization)
    form = "tanh" if activation == "gelu_tanh" else "none"
    return geglu(product, approximate=form, **quantization)


def check_gated_linear(result, x, weight, activation="silu"):
    """It promises the bits of two operators, which have checks of their own."""
    assert_same_bits(result, apply_gate(linear(x, weight), activation))


def check_gated_scaled_mm(
    result, a, b, activation="silu", out_dtype=torch.bfloat16, **quantization
):
    product = scaled_mm(a, b, out_dtype=out_dtype)
    assert_same_bits(result, apply_gate(product, activation, **quantization))


def scaled_error(a):
    """FP8 tensor cores keep about 14 bits of a sum within each 128 of K. Elsewhere only the scales
    add roundings: for each operand, a product and NVFP4's division."""
    if a.device.type == "cuda":
        capability = torch.cuda.get_device_capability(a.device)
        has_fp8_mma = capability == (8, 9) or capability >= (12, 0)
        if has_fp8_mma or native.export("cuda_backend")(0) == "tuned":
            return 2.0**-10
    return fp32_summation_error(a.shape[-1]) + 4 * FP32_ROUNDOFF


def check_scaled_mm(result, a, b, out_dtype=torch.bfloat16, **epilogue):
    assert result.dtype == out_dtype
    x, weight = reference.dequantize(a), reference.dequantize(b)
    check_product(result, scaled_error(a), x, weight, **epilogue)


def check_grouped_scaled_mm(result, a, b, offsets, expert_ids, out_dtype=torch.bfloat16):
    assert result.dtype == out_dtype
    x, weights = reference.dequantize(a), reference.dequantize(b)
    for (begin, end), expert in zip(pairwise(offsets.tolist()), expert_ids.tolist(), strict=True):
        if expert == -1:
            assert not result[begin:end].any()
        else:
            check_product(result[begin:end], scaled_error(a), x[begin:end], weights[expert])


def check_product(result, relative_error, x, weight, bias=None, activation=None, residual=None):
    """`relative_error` is that of the product, as a share of the sum of its terms' magnitudes."""
    z = reference.linear(x, weight, bias)
    error = relative_error * reference.linear(x.abs(), weight.abs()) + FP32_ROUNDOFF * z.abs()
    y = reference.linear(x, weight, bias, activation=activation)
    if activation is not None:
        # No slope exceeds 1.13. The function's own error is as in activation_check.
        t = z.clamp(max=0).abs()
        form = "tanh" if activation == "gelu_tanh" else "none"
        own = 16 + 4 * (t if activation == "silu" else gelu_exponent(t, form))
        error = 1.13 * error + FP32_ROUNDOFF * own * y.abs() + 2 * FP32_TINY * (1 + z.abs())
    if residual is not None:
        y = y + residual
        error += FP32_ROUNDOFF * y.abs()
    assert_rounded_once(result, y, error)
