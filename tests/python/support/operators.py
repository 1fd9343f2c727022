"""The table of operators. The tests in promises/ hold every row of it to the promises.

An operator that maps rows to rows is a `RowOperator` in `ROW_OPERATORS`, which also gets the sweeps
over widths, ranks and wrong arguments. Any other is an `Operator` in `OTHER_OPERATORS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch

import attention_calls
import caches
import checks
import dsa_calls
import kv_writes
import merges
import sampler_calls
import spotweld
from arguments import clone
from draws import assert_exact_draws
from helpers import assert_same_bits, padded_rows
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Scheme,
    dsa,
    reference,
)

SAMPLING_NUMBERS = "temperature top_k top_p min_p seed offset"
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
class Sizes:
    """The sizes that the tests give to an operator's `make`. The defaults count tokens."""

    usual: object = 5
    empty: object = 0
    large: object = 40
    """Large enough that the CPU kernel uses several threads."""
    dynamic: tuple = (43, 7, 21)
    """Sizes that one compiled graph must serve. The compiler ties axes that are equally long in
    the first call, so an axis that changes must then differ from all the others."""
    launched: tuple = (5,)
    """The sizes at which launches and allocations are counted."""


ROW_SHAPES = Sizes(
    usual=(2, 5, 96),
    empty=(0, 4096),
    large=(40, 1024),
    dynamic=((3, 5, 96), (6, 7, 96), (7, 9, 96)),
    launched=((2, 129, 3072), (2, 3, 77)),
)


@dataclass(frozen=True, repr=False)
class Operator:
    name: str
    function: Callable
    make: Callable
    """(size, dtype, device) -> random keyword arguments, the leading one being the input."""
    check: Callable
    """(result, **arguments): asserts that the result is the reference's."""
    sizes: Sizes = Sizes()
    into: Callable = lambda buffers: {"out": buffers}
    """Buffers like the result -> the keyword arguments that write to them."""
    updates: tuple[str, ...] = ()
    """Arguments, such as a cache, that it writes and returns. It then takes no other buffers."""
    numbers: str = ""
    """The names of the numeric arguments that may change between compiled calls."""
    launches: Callable = lambda size: 1
    """How many kernels a call launches on a GPU."""
    takes_scratch: bool = False
    takes_quant: bool = False
    reorders_sums_on: tuple[str, ...] = ()
    """The kinds of device where other strides or alignment may change the order of its sums."""
    uses_amx: bool = False

    def __call__(self, arguments, buffers=None):
        return self.function(**arguments, **({} if buffers is None else self.into(buffers)))

    def example(self, device, dtype=torch.bfloat16):
        return self.make(self.sizes.usual, dtype, device)

    def expected(self, arguments):
        """The result of a plain call, which leaves `arguments` as they are."""
        return self(arguments | {name: clone(arguments[name]) for name in self.updates})

    def inputs(self, arguments):
        """The arguments that it only reads."""
        return {name: value for name, value in arguments.items() if name not in self.updates}

    def assert_layout_changes_nothing(self, arguments, result, expected):
        """`result` came from a call with other strides or alignment than `expected` did."""
        if next(iter(arguments.values())).device.type in self.reorders_sums_on:
            self.check(result, **arguments)
        else:
            assert_same_bits(result, expected)

    def __repr__(self):
        return self.name


@dataclass(frozen=True, repr=False)
class RowOperator(Operator):
    """Its `make` takes the shape of the input, of any rank and width."""

    sizes: Sizes = ROW_SHAPES
    replaces: tuple[str, ...] = ()
    """Arguments that any of the outputs may be."""
    has_heads: bool = False
    """It takes q and k, whose rows are heads, and each output may be only its own input."""
    draws: bool = False
    """It has one result for each row, and each option is a tensor with an element for each."""
    spans_rows: bool = False
    """Several rows share a scale."""
    is_matmul: bool = False
    """Its rows are as wide as the weight is high. Above 16 rows, the order of its sums may depend
    on the batch."""

    @property
    def two_results(self):
        return len(self.replaces) == 2 and self.function is not spotweld.gated_residual

    def in_place(self, arguments, backward=False):
        """The buffers that make a call write over its inputs."""
        names = self.replaces[::-1] if backward and not self.has_heads else self.replaces
        buffers = tuple(arguments[name] for name in names)
        return buffers if self.two_results else buffers[0]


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


def gated_arguments(tokens, dtype, device):
    dense = linear_arguments((tokens, 96), dtype, device)
    return {"x": dense["x"], "weight": dense["weight"]}


def scaled_arguments(shape, dtype, device):
    dense = linear_arguments(shape, dtype, device)
    a, b = reference.quantize(dense.pop("x"), FP8_GROUP), dense.pop("weight")
    return {"a": a, "b": reference.quantize(b, FP8_BLOCK), **dense, "out_dtype": dtype}


def gated_scaled_arguments(tokens, dtype, device):
    scaled = scaled_arguments((tokens, 96), dtype, device)
    return {name: scaled[name] for name in ("a", "b", "out_dtype")}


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


def latent_cache_operators(layout):
    traits = {"sizes": Sizes(large=300, launched=(300,))}
    numbers = "" if layout == "tiled" else "scale"  # That layout holds its own scales.
    write = partial(caches.write_call, layout)
    gather = partial(caches.gather_call, layout)
    return [
        Operator(
            f"latent_write_{layout}",
            dsa.latent_write,
            write,
            lambda result, **arguments: caches.check_write(lambda **_: result, arguments),
            updates=("cache",),
            numbers=f"eps {numbers}",
            **traits,
        ),
        Operator(
            f"latent_gather_{layout}",
            dsa.latent_gather,
            gather,
            lambda result, dtype, **arguments: caches.check_gather(result, **arguments),
            numbers=numbers,
            **traits,
        ),
    ]


def dsa_operator(function, make, check, **traits):
    """Adapts the calls and the checks of dsa_calls.py."""
    return Operator(
        function.__name__,
        function,
        lambda tokens, dtype, device: make(device, tokens, dtype=dtype),
        lambda result, **arguments: check(result, arguments),
        **traits,
    )


def attention_operator(name, function, form, queries, numbers=""):
    """Its size is the number of sequences, which are too short to be split."""
    return Operator(
        name,
        function,
        partial(attention_calls.example_call, form, queries),
        lambda result, **arguments: attention_calls.check(result, arguments),
        numbers=f"scale softcap {numbers}",
        takes_scratch=True,
        takes_quant=True,
        reorders_sums_on=("cuda",),
        uses_amx=queries > 16,
    )


def kv_cache_operators(name, fp8, norm):
    scales = "k_scale v_scale" if fp8 else ""
    return [
        Operator(
            f"write_kv_cache_{name}",
            spotweld.write_kv_cache,
            partial(kv_writes.write_call, fp8=fp8),
            kv_writes.check_write,
            sizes=Sizes(large=600),
            updates=("k_cache", "v_cache"),
            numbers=scales,
        ),
        Operator(
            f"qk_norm_rope_and_cache_{name}",
            kv_writes.rope_and_cache,
            partial(kv_writes.rope_call_with_buffers, fp8=fp8, norm=norm),
            kv_writes.check_rope_and_cache,
            sizes=Sizes(large=600),
            updates=("q_out", "k_out", "k_cache", "v_cache"),
            numbers=f"eps weight_offset {scales}" if norm else scales,
        ),
    ]


def adjusted_sampler(name, function, make, check, numbers=SAMPLING_NUMBERS, **traits):
    return Operator(
        name, function, make, check, numbers=f"{numbers} {sampler_calls.PENALTIES}", **traits
    )


OTHER_OPERATORS = [
    Operator(
        "gated_linear",
        spotweld.gated_linear,
        gated_arguments,
        checks.check_gated_linear,
        launches=lambda tokens: 2,  # Only a large matmul applies the gate itself.
        takes_scratch=True,
        reorders_sums_on=("cpu", "cuda"),
        uses_amx=True,
    ),
    Operator(
        "gated_scaled_mm",
        spotweld.gated_scaled_mm,
        gated_scaled_arguments,
        checks.check_gated_scaled_mm,
        launches=lambda tokens: 2,
        takes_scratch=True,
        takes_quant=True,
        reorders_sums_on=("cpu", "cuda"),
    ),
    adjusted_sampler(
        "sample_adjusted", spotweld.sample, sampler_calls.draw_call, sampler_calls.check_draws
    ),
    adjusted_sampler(
        "sample_with_top_logprobs",
        spotweld.sample_with_info,
        partial(sampler_calls.draw_call, top_logprobs=4),
        sampler_calls.check_info,
    ),
    *(
        adjusted_sampler(
            function.__name__,
            function,
            sampler_calls.distribution_call,
            check,
            " ".join(sampler_calls.FILTERS),
        )
        for function, check in [
            (spotweld.sampling_distribution, sampler_calls.check_distribution),
            (spotweld.process_logits, sampler_calls.check_processed),
        ]
    ),
    adjusted_sampler(
        "verify_draft",
        spotweld.verify_draft,
        sampler_calls.verify_call,
        sampler_calls.check_verification,
        launches=lambda sequences: 2,
    ),
    *kv_cache_operators("plain", fp8=False, norm=None),
    *kv_cache_operators("fp8", fp8=True, norm="per head"),
    Operator(
        "merge_attention",
        spotweld.merge_attention,
        merges.merge_call,
        merges.check_merge,
        sizes=Sizes(large=300),
    ),
    attention_operator("attention", spotweld.attention, attention_calls.left_padded, 20),
    attention_operator("paged_attention", spotweld.paged_attention, attention_calls.paged, 1),
    attention_operator(
        "paged_attention_fp8",
        spotweld.paged_attention,
        attention_calls.paged_fp8,
        1,
        numbers="k_scale v_scale",
    ),
    *(op for layout in caches.EXTRA_BYTES for op in latent_cache_operators(layout)),
    dsa_operator(
        dsa.index_write,
        dsa_calls.prompts_call,
        dsa_calls.check_written_index,
        sizes=Sizes(usual=9, large=300, launched=(9,)),
        updates=("keys", "pools"),
        numbers="eps",
    ),
    dsa_operator(
        dsa.index_scores,
        dsa_calls.scores_call,
        dsa_calls.check_scores,
        numbers="scale",
        reorders_sums_on=("cuda",),
    ),
    dsa_operator(
        dsa.select_tokens,
        lambda device, tokens, dtype: dsa_calls.select_call(device, tokens),
        dsa_calls.check_selection,
        numbers="top_k",
    ),
    dsa_operator(
        dsa.sparse_attention,
        dsa_calls.attention_call,
        dsa_calls.check_attention,
        numbers="scale cache_scale",
        launches=lambda tokens: 2,  # The second merges the KV splits.
        takes_scratch=True,
        reorders_sums_on=("cuda",),
    ),
    dsa_operator(
        dsa.head_linear,
        dsa_calls.head_linear_call,
        dsa_calls.check_head_linear,
        reorders_sums_on=("cuda",),
        uses_amx=True,
    ),
]

OPERATORS = ROW_OPERATORS + QUANTIZED_MATMULS + OTHER_OPERATORS
