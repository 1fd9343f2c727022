"""The table of operators. test_promises_*.py hold every row to every promise on every back end."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import spotweld
from helpers import FP32_ROUNDOFF, assert_rounded_once, assert_same_bits, padded_rows, raw
from spotweld import MXFP8, NVFP4, Quantized, reference


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable
    make: Callable
    """(shape, dtype, device) -> keyword arguments, the leading one being the input."""
    check: Callable
    """(result, **arguments): asserts that the result is the reference's."""
    into: Callable = lambda buffers: {"out": buffers}
    """Buffers like the result -> the keyword arguments that write to them."""
    replaces: tuple[str, ...] = ()
    """Arguments that any of the outputs may be."""
    takes_quant: bool = False

    def __call__(self, arguments, buffers=None):
        return self.function(**arguments, **({} if buffers is None else self.into(buffers)))

    def __repr__(self):
        return self.name


def results(result):
    return result if isinstance(result, tuple) else (result,)


def blank_like(result, layout=lambda tensor: tensor):
    """Buffers for the same results, full of NaN bytes."""

    def blank(tensor):
        return layout(torch.full_like(raw(tensor), -1).view(tensor.dtype))

    def one(part):
        if not isinstance(part, Quantized):
            return blank(part)
        scale = torch.full_like(raw(part.scale), -1).view(part.scale.dtype)
        return Quantized(blank(part.data), scale, part.scheme, width=part.shape[-1])

    return tuple(map(one, result)) if isinstance(result, tuple) else one(result)


def rows_of(result):
    """A result as tensors that have one row for each row of the input."""
    tensors = []
    for part in results(result):
        quantized = isinstance(part, Quantized)
        tensors += [part.data, reference.unswizzle_scales(part)] if quantized else [part]
    return [raw(tensor) for tensor in tensors]


def clone(tree):
    return pytree.tree_map_only(torch.Tensor, lambda t: raw(t).clone().view(t.dtype), tree)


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


def arguments_of(**forms):
    """A `make` from each argument's form: one of the names below, or a constant."""

    def make(shape, dtype, device):
        def random(size, dtype=dtype):
            return torch.randn(size, device=device).to(dtype)

        per_batch = (*shape[:-2], 1, shape[-1])[-len(shape) :]
        makers = {
            "rows": lambda: random(shape),
            "chunk": lambda: padded_rows(random(shape), 5 * shape[-1]),
            "rows32": lambda: random(shape, torch.float32),
            "per batch": lambda: random(per_batch),
            "vector": lambda: random(shape[-1:]),
            "vector32": lambda: random(shape[-1:], torch.float32),
            "scalar": lambda: torch.tensor([1.7], device=device),
        }
        return {
            name: makers[form]() if isinstance(form, str) else form for name, form in forms.items()
        }

    return make


def quantized_input(scheme):
    def make(shape, dtype, device):
        global_scale = torch.tensor([37.0], device=device) if scheme == NVFP4 else None
        x = torch.randn(shape, device=device)
        return {"q": reference.quantize(x, scheme, global_scale=global_scale), "dtype": dtype}

    return make


def dit(function, **forms):
    return Operator(
        function.__name__.removeprefix("fused_"),
        function,
        arguments_of(input="rows", **forms),
        check_dit,
        into=lambda buffers: {"residual_out": buffers[0], "norm_out": buffers[1]},
        replaces=("input", "residual"),
    )


def layernorm(name, **forms):
    make = arguments_of(x="rows", residual="rows", **forms)
    function = spotweld.modulated_layernorm
    return Operator(name, function, make, check_norm, replaces=("x", "residual"), takes_quant=True)


OPERATORS = [
    dit(
        spotweld.fused_dit_gate_residual_layernorm_gamma_beta,
        **{"residual": "rows", "gate": "chunk", "gate_bias": "vector32"},
        **{"gamma": "vector32", "beta": "vector32"},
    ),
    dit(
        spotweld.fused_dit_gate_residual_layernorm_scale_shift,
        **{"residual": "rows", "gate": "chunk", "scale": "chunk", "shift": "chunk"},
        **{"gate_bias": "vector32", "scale_bias": "vector32", "shift_bias": "vector32"},
    ),
    dit(
        spotweld.fused_dit_residual_layernorm_scale_shift,
        **{"residual": "rows", "scale": "per batch", "shift": "per batch"},
        input_global_scaling_factor="scalar",
    ),
    layernorm(
        "modulated_layernorm",
        **{"gate": "per batch", "scale": "rows", "shift": "vector", "input_scale": "scalar"},
        **{"weight": "vector", "bias": "vector32"},
        **{"gate_bias": "vector", "scale_bias": "vector32", "shift_bias": "vector"},
    ),
    layernorm("modulated_layernorm_fp32_terms", gate="rows32", scale="rows32", shift="rows32"),
    Operator(
        "gated_residual",
        spotweld.gated_residual,
        arguments_of(x="rows", residual="rows", gate="chunk", gate_bias="vector32"),
        check_sum,
        replaces=("x", "residual"),
    ),
    Operator(
        "quantize_mxfp8", spotweld.quantize, arguments_of(x="rows", scheme=MXFP8), check_quantize
    ),
    Operator(
        "quantize_nvfp4",
        spotweld.quantize,
        arguments_of(x="rows", scheme=NVFP4, global_scale="scalar"),
        check_quantize,
    ),
    Operator("dequantize_mxfp8", spotweld.dequantize, quantized_input(MXFP8), check_dequantize),
    Operator("dequantize_nvfp4", spotweld.dequantize, quantized_input(NVFP4), check_dequantize),
]


def map_inputs(arguments, change, only=None):
    """Applies `change` to each tensor argument, or to the data of a quantized one."""

    def one(value):
        if isinstance(value, Quantized):
            parts = (change(value.data), value.scale, value.scheme, value.global_scale)
            return Quantized(*parts, width=value.shape[-1] if value.shape[-1] % 2 else None)
        return change(value) if isinstance(value, torch.Tensor) else value

    return {k: one(v) if only in (None, k) else v for k, v in arguments.items()}


def tensor_names(arguments):
    return [
        name for name, value in arguments.items() if isinstance(value, torch.Tensor | Quantized)
    ]


def take_rows(arguments, rows):
    """The arguments for some of the rows of a 2-D input."""
    count = next(iter(arguments.values())).shape[0]

    def one(value):
        if isinstance(value, Quantized):
            scale = reference.swizzle_scales(raw(reference.unswizzle_scales(value))[rows])
            data = raw(value.data)[rows]
            return Quantized(data, scale, value.scheme, value.global_scale, width=value.shape[-1])
        by_row = isinstance(value, torch.Tensor) and value.ndim == 2 and len(value) == count
        return value[rows] if by_row else value

    return {name: one(value) for name, value in arguments.items()}
