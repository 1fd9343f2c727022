"""The table of operators. The tests in promises/ hold every row of it to the promises.

An operator that maps rows to rows is a `RowOperator` in row_operators.py, which also gets the
sweeps over widths, ranks and wrong arguments. Any other is an `Operator` in `OTHER_OPERATORS`.
"""

from functools import partial

import attention_calls
import caches
import checks
import dsa_calls
import kv_writes
import merges
import sampler_calls
import spotweld
from operator_traits import Operator, Sizes
from row_operators import (
    QUANTIZED_MATMULS,
    ROW_OPERATORS,
    SAMPLING_NUMBERS,
    linear_arguments,
    scaled_arguments,
)
from spotweld import (
    dsa,
)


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


def gated_arguments(tokens, dtype, device):
    dense = linear_arguments((tokens, 96), dtype, device)
    return {"x": dense["x"], "weight": dense["weight"]}


def gated_scaled_arguments(tokens, dtype, device):
    scaled = scaled_arguments((tokens, 96), dtype, device)
    return {name: scaled[name] for name in ("a", "b", "out_dtype")}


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
