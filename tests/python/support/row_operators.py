"""The operators that map rows to rows, and their arguments at any rank and width."""

from dataclasses import replace
from math import prod

import torch

import checks
import sampler_calls
import spotweld
from draws import assert_exact_draws
from helpers import padded_rows
from operator_traits import RowOperator
from schemes import random_quantized
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    reference,
)

SAMPLING_NUMBERS = "temperature top_k top_p min_p seed offset"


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


def rope(name, function, columns_per_pair=2, ids=False, norm=None, numbers="", **options):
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

    return RowOperator(
        name,
        function,
        make,
        checks.check_rope,
        numbers=numbers,
        replaces=("q", "k"),
        has_heads=True,
    )


def row_operator(name, function, check, takes_quant=True, numbers="", **forms):
    """Its outputs may replace whichever of x and the residual have their shape."""
    forms = {"x": "rows"} | forms
    replaces = tuple(name for name in ("x", "residual") if forms.get(name) == "rows")
    make = arguments_of(**forms)
    return RowOperator(
        name, function, make, check, numbers=numbers, takes_quant=takes_quant, replaces=replaces
    )


def quantizer(name, scheme, launches=lambda shape: 1, **forms):
    make = arguments_of(x="rows", scheme=scheme, **forms)
    spans_rows = scheme.block[0] != 1
    check = checks.check_quantize
    return RowOperator(
        f"quantize_{name}", spotweld.quantize, make, check, launches=launches, spans_rows=spans_rows
    )


def dequantizer(name, scheme):
    def make(shape, dtype, device):
        return {"q": random_quantized(shape, scheme, device), "dtype": dtype}

    spans_rows = scheme.block[0] != 1
    check = checks.check_dequantize
    return RowOperator(
        f"dequantize_{name}", spotweld.dequantize, make, check, spans_rows=spans_rows
    )


def dit(function, numbers="", **forms):
    return RowOperator(
        function.__name__.removeprefix("fused_"),
        function,
        arguments_of(input="rows", **forms),
        checks.check_dit,
        into=lambda buffers: {"residual_out": buffers[0], "norm_out": buffers[1]},
        numbers=numbers,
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

    return RowOperator(
        function.__name__, function, make, check, numbers=SAMPLING_NUMBERS, draws=True
    )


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


def matmul(function, make, check, replaces=("residual",), **traits):
    traits |= {"reorders_sums_on": ("cpu", "cuda"), "replaces": replaces, "is_matmul": True}
    return RowOperator(function.__name__, function, make, check, **traits)


def layernorm(name, **forms):
    return row_operator(
        name, spotweld.modulated_layernorm, checks.check_norm, residual="rows", **forms
    )


ROW_OPERATORS = [
    row_operator(
        "rmsnorm",
        spotweld.rmsnorm,
        checks.check_rmsnorm,
        numbers="eps weight_offset",
        weight="vector",
    ),
    row_operator(
        "layernorm",
        spotweld.layernorm,
        checks.check_layernorm,
        numbers="eps",
        weight="vector32",
        bias="vector",
    ),
    row_operator(
        "add_rmsnorm",
        spotweld.add_rmsnorm,
        checks.check_rmsnorm,
        numbers="eps weight_offset",
        residual="rows",
        weight="vector32",
        weight_offset=1.0,
    ),
    row_operator(
        "add_layernorm",
        spotweld.add_layernorm,
        checks.check_layernorm,
        numbers="eps",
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
        numbers="eps weight_offset",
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
        numbers="epsilon",
    ),
    layernorm(
        "modulated_layernorm",
        numbers="eps",
        **{"gate": "per batch", "scale": "rows", "shift": "vector", "input_scale": "scalar"},
        **{"weight": "vector", "bias": "vector32"},
        **{"gate_bias": "vector", "scale_bias": "vector32", "shift_bias": "vector"},
    ),
    layernorm("modulated_layernorm_fp32_terms", gate="rows32", scale="rows32", shift="rows32"),
    RowOperator(
        "gated_residual",
        spotweld.gated_residual,
        arguments_of(x="rows", residual="rows", gate="chunk", gate_bias="vector32"),
        checks.check_sum,
        replaces=("x", "residual"),
    ),
    quantizer("mxfp8", MXFP8),
    quantizer("nvfp4", NVFP4, global_scale="scalar"),
    quantizer("fp8_static", FP8_TENSOR, scale="scalar"),
    # Three launches mean that the maxima are found in a pass of their own.
    quantizer("fp8_tensor", FP8_TENSOR, launches=lambda shape: 3),
    quantizer("fp8_row", FP8_ROW),
    quantizer("fp8_group", FP8_GROUP),
    quantizer("fp8_block", FP8_BLOCK, launches=lambda shape: 3 if shape[-1] % 8 else 1),
    dequantizer("mxfp8", MXFP8),
    dequantizer("nvfp4", NVFP4),
    dequantizer("fp8_group", FP8_GROUP),
    dequantizer("fp8_block", replace(FP8_BLOCK, scale_dtype=torch.bfloat16)),
    sampler(spotweld.sample, assert_exact_draws),
    sampler(spotweld.sample_with_info, sampler_calls.check_info),
    matmul(spotweld.linear, linear_arguments, checks.check_linear, uses_amx=True),
]

QUANTIZED_MATMULS = [
    matmul(spotweld.scaled_mm, scaled_arguments, checks.check_scaled_mm),
    matmul(spotweld.grouped_scaled_mm, grouped_arguments, checks.check_grouped_scaled_mm, ()),
]
"""The dtypes and shapes of their arguments depend on each other, so the sweeps of `ROW_OPERATORS`
do not fit them. The tests in gemm/ check their values and errors."""
