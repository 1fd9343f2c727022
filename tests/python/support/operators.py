"""The table of operators. test_promises_*.py hold every row to every promise on every back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import torch
from torch.utils import _pytree as pytree

import checks
import spotweld
from draws import assert_exact_draws
from helpers import padded_rows, raw
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    Scheme,
    reference,
)

FUSED_SCHEMES = {
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "fp8_tensor": FP8_TENSOR,
    "fp8_row": FP8_ROW,
    "fp8_group": FP8_GROUP,
    "fp8_block": FP8_BLOCK,
    "e5m2_by_32": Scheme(torch.float8_e5m2, (1, 32), torch.bfloat16, reciprocal=True),
    "fnuz_by_100": Scheme(torch.float8_e4m3fnuz, (1, 100), torch.float8_e8m0fnu),
}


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
    has_heads: bool = False
    """It takes q and k, whose rows are heads, and each output may be only its own input."""
    draws: bool = False
    """It has one result for each row, and each option is a tensor with an element for each."""
    spans_rows: bool = False
    """Several rows share a scale."""
    is_matmul: bool = False
    """Its rows are as wide as the weight is high, and the order of its sums may follow the layout
    and, above 16 rows, the batch."""

    def __call__(self, arguments, buffers=None):
        return self.function(**arguments, **({} if buffers is None else self.into(buffers)))

    @property
    def two_results(self):
        return len(self.replaces) == 2 and self.function is not spotweld.gated_residual

    def in_place(self, arguments, backward=False):
        """The buffers that make a call write over its inputs."""
        names = self.replaces[::-1] if backward and not self.has_heads else self.replaces
        buffers = tuple(arguments[name] for name in names)
        return buffers if self.two_results else buffers[0]

    def __repr__(self):
        return self.name


def results(result):
    return result if isinstance(result, tuple) else (result,)


def blank_like(result, layout=lambda tensor: tensor):
    """Buffers for the same results, full of NaN bytes."""

    def blank(tensor, layout=layout):
        return layout(torch.full_like(raw(tensor), -1).view(tensor.dtype))

    def one(part):
        if not isinstance(part, Quantized):
            return blank(part)
        swizzled = part.scale_layout == "swizzled"
        scale = blank(part.scale, (lambda tensor: tensor) if swizzled else layout)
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


def arguments_of(**forms):
    """A `make` from each argument's form: one of the names below, or a constant."""

    def make(shape, dtype, device):
        def random(size, dtype=dtype):
            return torch.randn(size, device=device).to(dtype)

        per_batch = (*shape[:-2], 1, shape[-1])[-len(shape) :]
        makers = {
            "rows": lambda: random(shape),
            "chunk": lambda: padded_rows(random(shape), 5 * shape[-1]),
            "two halves": lambda: random((*shape[:-1], 2 * shape[-1])),
            "flags": lambda: random(shape) > -1,
            "rows32": lambda: random(shape, torch.float32),
            "per batch": lambda: random(per_batch),
            "vector": lambda: random(shape[-1:]),
            "vector32": lambda: random(shape[-1:], torch.float32),
            "scalar": lambda: torch.tensor([1.7], device=device),
        }
        return {name: makers[form]() if form in makers else form for name, form in forms.items()}

    return make


def rope(name, function, columns_per_pair=2, ids=False, norm=None, **options):
    """Each row of the shape is a token, with two query heads and a key head of that width."""

    def make(shape, dtype, device):
        *leading, width = shape
        tokens = (prod(leading[:-1]), leading[-1]) if len(leading) > 1 else (prod(leading),)
        forms = {"q": (*tokens, 2, width), "k": (*tokens, 1, width)}
        if norm:
            forms |= {
                "q_weight": (2 * width if norm == "across heads" else width,),
                "k_weight": (width,),
            }
        arguments = {
            name: torch.randn(size, device=device).to(dtype) for name, size in forms.items()
        }
        rows = tokens[-1] + 7 * ids
        angle = 6 * torch.rand(rows, width // columns_per_pair, device=device)
        table_dtype = torch.float32 if ids else dtype
        arguments |= {"cos": angle.cos().to(table_dtype), "sin": angle.sin().to(table_dtype)}
        if ids:
            arguments["position_ids"] = torch.randint(rows, tokens, device=device)
        return arguments | options

    return Operator(name, function, make, checks.check_rope, replaces=("q", "k"), has_heads=True)


def row_operator(name, function, check, takes_quant=True, **forms):
    """Its outputs may replace whichever of x and the residual have their shape."""
    forms = {"x": "rows"} | forms
    replaces = tuple(name for name in ("x", "residual") if forms.get(name) == "rows")
    make = arguments_of(**forms)
    return Operator(name, function, make, check, replaces=replaces, takes_quant=takes_quant)


def quantizer(name, scheme, **forms):
    make = arguments_of(x="rows", scheme=scheme, **forms)
    spans_rows = scheme.block[0] != 1
    check = checks.check_quantize
    return Operator(f"quantize_{name}", spotweld.quantize, make, check, spans_rows=spans_rows)


def global_scale_for(scheme, device):
    return torch.tensor([37.0], device=device) if scheme == NVFP4 else None


def quant_options(scheme, device):
    return {"quant": scheme, "quant_global_scale": global_scale_for(scheme, device)}


def random_quantized(shape, scheme, device):
    global_scale = global_scale_for(scheme, device)
    return reference.quantize(torch.randn(shape, device=device), scheme, global_scale=global_scale)


def dequantizer(name, scheme):
    def make(shape, dtype, device):
        return {"q": random_quantized(shape, scheme, device), "dtype": dtype}

    spans_rows = scheme.block[0] != 1
    check = checks.check_dequantize
    return Operator(f"dequantize_{name}", spotweld.dequantize, make, check, spans_rows=spans_rows)


def dit(function, **forms):
    return Operator(
        function.__name__.removeprefix("fused_"),
        function,
        arguments_of(input="rows", **forms),
        checks.check_dit,
        into=lambda buffers: {"residual_out": buffers[0], "norm_out": buffers[1]},
        replaces=("input", "residual"),
    )


def sampler(function, check):
    def make(shape, dtype, device):
        def uniform(high):
            return high * torch.rand(shape[:-1], device=device)

        return {
            "logits": 3 * torch.randn(shape, device=device).to(dtype),
            "temperature": uniform(2).to(dtype),
            "top_k": (uniform(1) ** 4 * 400).int(),
            "top_p": uniform(1.3).clamp(max=1),
            "min_p": uniform(0.01),
            "seed": uniform(1e15).long(),
            "offset": uniform(1e3).long(),
        }

    return Operator(function.__name__, function, make, check, draws=True)


def linear_arguments(shape, dtype, device):
    """Each row of the shape is multiplied into 40 columns."""
    *leading, width = shape
    sizes = {"x": shape, "weight": (40, width), "bias": (40,), "residual": (*leading, 40)}
    arguments = {name: torch.randn(size, device=device) for name, size in sizes.items()}
    arguments["weight"] /= width**0.5
    return {name: tensor.to(dtype) for name, tensor in arguments.items()} | {"activation": "silu"}


def scaled_arguments(shape, dtype, device):
    dense = linear_arguments(shape, dtype, device)
    a, b = reference.quantize(dense.pop("x"), FP8_GROUP), dense.pop("weight")
    return {"a": a, "b": reference.quantize(b, FP8_BLOCK), **dense, "out_dtype": dtype}


def grouped_arguments(shape, dtype, device):
    """The rows of the shape fall into 11 groups, at random, for 4 experts of 40 columns."""
    rows, width = prod(shape[:-1]), shape[-1]
    cuts = torch.randint(rows + 1, (10,)).sort().values.tolist()
    return {
        "a": random_quantized((rows, width), FP8_GROUP, device),
        "b": random_quantized((4, 40, width), FP8_BLOCK, device),
        "offsets": torch.tensor([0, *cuts, rows], dtype=torch.int32, device=device),
        "expert_ids": torch.randint(-1, 4, (11,), dtype=torch.int32, device=device),
        "out_dtype": dtype,
    }


def matmul(function, make, check, replaces=("residual",)):
    return Operator(function.__name__, function, make, check, replaces=replaces, is_matmul=True)


def layernorm(name, **forms):
    return row_operator(
        name, spotweld.modulated_layernorm, checks.check_norm, residual="rows", **forms
    )


OPERATORS = [
    row_operator("rmsnorm", spotweld.rmsnorm, checks.check_rmsnorm, weight="vector"),
    row_operator(
        "layernorm", spotweld.layernorm, checks.check_layernorm, weight="vector32", bias="vector"
    ),
    row_operator(
        "add_rmsnorm",
        spotweld.add_rmsnorm,
        checks.check_rmsnorm,
        residual="rows",
        weight="vector32",
        weight_offset=1.0,
    ),
    row_operator(
        "add_layernorm",
        spotweld.add_layernorm,
        checks.check_layernorm,
        residual="rows",
        weight="vector",
    ),
    row_operator("softmax", spotweld.softmax, checks.check_softmax, False, mask="flags"),
    row_operator(
        "softmax_additive", spotweld.softmax, checks.check_softmax, False, mask="per batch"
    ),
    row_operator("gelu", spotweld.gelu, checks.check_gelu),
    row_operator("swiglu", spotweld.swiglu, checks.check_swiglu, x="two halves"),
    row_operator("geglu", spotweld.geglu, checks.check_geglu, x="two halves", approximate="tanh"),
    rope("apply_rotary_pos_emb", spotweld.apply_rotary_pos_emb, ids=True),
    rope(
        "qk_norm_rope",
        spotweld.qk_norm_rope,
        columns_per_pair=4,
        norm="per head",
        weight_offset=1.0,
    ),
    rope("qk_norm_rope_across_heads", spotweld.qk_norm_rope, norm="across heads", interleaved=True),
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
        checks.check_sum,
        replaces=("x", "residual"),
    ),
    quantizer("mxfp8", MXFP8),
    quantizer("nvfp4", NVFP4, global_scale="scalar"),
    quantizer("fp8_static", FP8_TENSOR, scale="scalar"),
    quantizer("fp8_tensor", FP8_TENSOR),
    quantizer("fp8_row", FP8_ROW),
    quantizer("fp8_group", FP8_GROUP),
    quantizer("fp8_block", FP8_BLOCK),
    dequantizer("mxfp8", MXFP8),
    dequantizer("nvfp4", NVFP4),
    dequantizer("fp8_group", FP8_GROUP),
    dequantizer("fp8_block", replace(FP8_BLOCK, scale_dtype=torch.bfloat16)),
    sampler(spotweld.sample, assert_exact_draws),
    sampler(spotweld.sample_with_info, checks.check_sample_info),
    matmul(spotweld.linear, linear_arguments, checks.check_linear),
]

QUANTIZED_MATMULS = [
    matmul(spotweld.scaled_mm, scaled_arguments, checks.check_scaled_mm),
    matmul(spotweld.grouped_scaled_mm, grouped_arguments, checks.check_grouped_scaled_mm, ()),
]
"""Rows for test_promises_pytorch.py alone. Their arguments' dtypes and shapes depend on each other
in other ways, so their own files hold them to the promises about values and errors."""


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
    """The arguments for some of the rows of an input made for a 2-D shape."""
    count = next(iter(arguments.values())).shape[0]

    def one(value):
        if isinstance(value, Quantized):
            scale = reference.unswizzle_scales(value)
            scale = raw(scale)[rows].view(scale.dtype)
            if value.scale_layout == "swizzled":
                scale = reference.swizzle_scales(scale)
            data = raw(value.data)[rows]
            return Quantized(data, scale, value.scheme, value.global_scale, width=value.shape[-1])
        if not isinstance(value, torch.Tensor):
            return value
        if value.ndim == 1 and value.is_floating_point() and "logits" not in arguments:
            return value  # A weight, however long.
        return value[rows] if len(value) == count else value

    return {name: one(value) for name, value in arguments.items()}
