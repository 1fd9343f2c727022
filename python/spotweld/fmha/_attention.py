"""Attention over plain tensors and over a paged cache."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld._core.dispatch import Tensors, require_tensor
from spotweld._core.outputs import Quantization, Scales
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme
from spotweld.fmha._scales import CacheScale, cache_scales

_attention = dispatch.define("attention")
_paged_attention = dispatch.define("paged_attention")

_Result = Tensor | Quantized
_Out = _Result | tuple[_Result | None, Tensor | None] | None


class _SharedOptions(Scales, total=False):
    causal: bool
    scale: float | None
    window: tuple[int, int] | None
    softcap: float | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None


class _Options(_SharedOptions, total=False):
    cu_seqlens_k: Tensor | None
    key_lengths: Tensor | None
    key_starts: Tensor | None
    precision: str | None


class _PagedOptions(_SharedOptions, total=False):
    k_scale: CacheScale
    v_scale: CacheScale


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    quant: None = None,
    out: Tensor | None = None,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    quant: Scheme,
    out: Quantized | None = None,
    **options: Unpack[_Options],
) -> Quantized: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    quant: None = None,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    quant: Scheme,
    out: Quantized | tuple[Quantized | None, Tensor | None] | None = None,
    **options: Unpack[_Options],
) -> tuple[Quantized, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    precision: str | None = None,
    return_lse: bool = False,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: _Out = None,
) -> _Result | tuple[_Result, Tensor]:
    """Computes attention over a batch of sequences.

    Args:
        q: `[B, queries, heads, D]`. The result has its dtype and shape, but the head size `Dv`.
        k, v: `[B, keys, kv_heads, D]` and `[B, keys, kv_heads, Dv]`, in the dtype of `q`.
        causal: Hides the keys after a query's position.
        scale: A positive number. The default is `1 / sqrt(D)`.
        window: `(left, right)` keeps the keys from position `p - left` to `p + right`, inclusive.
            -1 is no limit. For transformers' `sliding_window` of `W`, `left` is `W - 1`.
        softcap: A positive `c`, which replaces each scaled score `s` with `c * tanh(s / c)`.
        sinks: `[heads]`. A sink is one more logit for its head, which is not scaled and has no
            value. It only joins the softmax's denominator.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]` each, for sequences that are packed end to end. Then
            `q`, `k` and `v` have no `B` dimension, and sequence `b` has the tokens from offset `b`
            up to offset `b + 1`. The offsets start at 0. Queries after the last one give zeros.
        key_lengths: `[B]`. A sequence ends after this many keys, as in a cache that is not full.
        key_starts: `[B]`. A sequence begins at this key, as in a batch that is padded on the left.
        precision: "fp8" lets the call use 8-bit tensor cores, at an error of a few percent. Only
            Hopper's fast kernel does so, for sequences of more than 16 queries. It saves time
            only with several thousand keys.
        return_lse: Returns `(result, lse)`. The LSE is the natural log of the softmax's
            denominator, as float32 in the shape of `q` without `D`. It is -inf for a query that
            sees no key and has no sink.
        quant, quant_scale, quant_global_scale: Quantize the result, as the `scheme`, `scale` and
            `global_scale` of `quantize` would. Its heads are then joined into rows of
            `heads * Dv`, as the next matmul reads them.
        out: Where to write the result. With `return_lse` it may also be a pair `(result, lse)`.
    """
    left, right = _window("attention", window)
    if precision is not None and precision != "fp8":
        raise ValueError(f"attention: precision must be None or 'fp8', got {precision!r}")
    quantization = (quant, quant_scale, quant_global_scale)
    y, lse, written, scheme = _outputs("attention", q, v, "v", return_lse, quantization, out)
    _attention(
        (q, k, v, cu_seqlens_q, cu_seqlens_k, key_lengths, key_starts, sinks, *written, lse),
        (causal, scale, left, right, softcap, int(precision == "fp8"), scheme),
        out is not None,
    )
    if quant is not None:
        outputs.finish(y, written)
    return y if lse is None else (y, lse)


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[False] = False,
    quant: None = None,
    out: Tensor | None = None,
    **options: Unpack[_PagedOptions],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[False] = False,
    quant: Scheme,
    out: Quantized | None = None,
    **options: Unpack[_PagedOptions],
) -> Quantized: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[True],
    quant: None = None,
    out: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    **options: Unpack[_PagedOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    return_lse: Literal[True],
    quant: Scheme,
    out: Quantized | tuple[Quantized | None, Tensor | None] | None = None,
    **options: Unpack[_PagedOptions],
) -> tuple[Quantized, Tensor]: ...
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    quant: Scheme | None = None,
    quant_scale: Tensor | None = None,
    quant_global_scale: Tensor | None = None,
    out: _Out = None,
) -> _Result | tuple[_Result, Tensor]:
    """Computes attention over a paged cache, for any mix of decode tokens, drafts and prompts.

    The cache must already hold the new tokens. The keywords not listed are those of `attention`.

    On Hopper, a call that may have prompts over an FP8 cache takes temporary memory for 16-bit
    copies of their keys and values: up to 128 MiB, or two keys for each query if that is more.

    Args:
        q: `[T, heads, D]`. The result has its dtype and shape, but the head size `Dv`.
        k_cache, v_cache: `[pages, page_size, kv_heads, D]` and the same with `Dv`, in the dtype of
            `q` or float8_e4m3fn. Any page size and strides work, so they may be views of another
            library's cache.
        block_table: `[B, pages of a sequence]`. Key `i` of sequence `b` is in page
            `block_table[b, i // page_size]`.
        seq_lens: `[B]`. The number of keys in each sequence, which includes its new tokens.
        cu_seqlens_q: `[B + 1]`, as for `attention`. Without it, query `t` is the last token of
            sequence `t`.
        k_scale, v_scale: For an FP8 cache, whose codes times the scale are the keys or values.
            Each is a positive number, or a float32 tensor with one element or one for each KV
            head. The default is 1.
    """
    left, right = _window("paged_attention", window)
    scale_tensors, scale_numbers = cache_scales(k_scale, v_scale)
    quantization = (quant, quant_scale, quant_global_scale)
    y, lse, written, scheme = _outputs(
        "paged_attention", q, v_cache, "v_cache", return_lse, quantization, out
    )
    cache = (k_cache, v_cache, *scale_tensors)
    _paged_attention(
        (q, *cache, block_table, seq_lens, cu_seqlens_q, sinks, *written, lse),
        (*scale_numbers, causal, scale, left, right, softcap, scheme),
        out is not None,
    )
    if quant is not None:
        outputs.finish(y, written)
    return y if lse is None else (y, lse)


def _window(operator: str, window: tuple[int, int] | None) -> tuple[int, int]:
    if window is None:
        return -1, -1
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(f"{operator}: window must be a pair (left, right), got {window!r}")
    return window


def _outputs(
    operator: str,
    q: Tensor,
    v: Tensor,
    v_name: str,
    return_lse: bool,
    quantization: Quantization,
    out: _Out,
) -> tuple[_Result, Tensor | None, Tensors, str | None]:
    """Returns the result, the LSE if it is wanted, and the rest as `outputs.result` does."""
    *heads, head_size = _shape_with_heads(operator, "q", q)
    value_size = _shape_with_heads(operator, v_name, v)[-1]
    result, lse = out, None
    if return_lse:
        if isinstance(out, tuple | list):
            result, lse = outputs.pair(operator, out, "(result, lse)")
        if lse is None:
            lse = q.new_empty(heads, dtype=torch.float32)
    if quantization[0] is None:
        shape = None if value_size == head_size else (*heads, value_size)
        y, written, scheme = outputs.result(operator, q, quantization, result, shape)  # type: ignore[arg-type]
        return y, lse, written, scheme
    joined = (*heads[:-1], heads[-1] * value_size)
    y, written, scheme = outputs.quantized_result(operator, q, quantization, result, joined)
    return y, lse, (*written, None), scheme  # The operator's own scratch holds the plain result.


def _shape_with_heads(operator: str, name: str, tensor: Tensor) -> torch.Size:
    """Checks just enough to allocate the outputs. The native code checks the rest."""
    shape = require_tensor(operator, name, tensor).shape
    if len(shape) < 3:
        raise ValueError(
            f"{operator}: {name} shape must be [..., tokens, heads, D], got {list(shape)}"
        )
    return shape
