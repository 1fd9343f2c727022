"""Rotary position embedding (RoPE): its tables, the rotation, and the rotation after a norm."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spotweld._core import dispatch, native, outputs
from spotweld.rope import _scaling

__all__ = ["apply_rotary_pos_emb", "precompute_rope_embeddings", "qk_norm_rope"]

_Buffers = tuple[Tensor | None, Tensor | None]

_precompute = dispatch.define("precompute_rope_embeddings")
_apply = dispatch.define("apply_rotary_pos_emb")
_qk_norm_rope = dispatch.define("qk_norm_rope")


def precompute_rope_embeddings(
    seq_len: int,
    head_dim: int,
    base: float | None = None,
    *,
    device: torch.device | str | int | None = None,
    scaling: Mapping[str, Any] | None = None,
    out: _Buffers | None = None,
) -> tuple[Tensor, Tensor]:
    """Float32 `(cos, sin)`, each `[seq_len, head_dim / 2]`, from angles computed in FP64.

    Args:
        head_dim: The columns of a head that are rotated. It must be even. A
            `partial_rotary_factor` in `scaling` multiplies it.
        base: Pair `i` at position `s` has the angle `s * base ** (-2 * i / head_dim)`. By default
            the `rope_theta` in `scaling`, or else 10000.
        device: By default that of `out`, or else the current GPU, or else the CPU.
        scaling: A transformers config's `rope_parameters` or `rope_scaling`, with a `rope_type` of
            "default", "linear", "llama3" or "yarn".
        out: `(cos, sin)` to write. Either may be None.
    """
    operator = "precompute_rope_embeddings"
    seq_len = dispatch.require_integer(operator, "seq_len", seq_len)
    head_dim = dispatch.require_integer(operator, "head_dim", head_dim)
    for name, size in (("seq_len", seq_len), ("head_dim", head_dim)):
        if not 0 <= size < 2**31:
            raise ValueError(f"{operator}: {name} must be at least 0 and below 2^31, got {size}")
    stretch = _scaling.read_scaling(scaling)
    scalars = (_scaling.read_base(scaling, base), *stretch)
    width = _scaling.rotary_width(scaling, head_dim)
    if width % 2 != 0:
        name = "head_dim" if width == head_dim else "head_dim * partial_rotary_factor"
        raise ValueError(f"{operator}: {name} must be even, got {width}")
    shape = [seq_len, width // 2]
    buffers = outputs.pair(operator, out, "(cos, sin)")
    for name, buffer in zip(("cos", "sin"), buffers, strict=True):
        if buffer is None:
            continue
        if list(dispatch.require_tensor(operator, name, buffer).shape) != shape:
            raise ValueError(f"{operator}: {name} shape must be {shape}, got {list(buffer.shape)}")
        device = buffer.device if device is None else device
    if device is None:
        device = "cuda" if native.BUILD["cuda_version"] and torch.cuda.is_available() else "cpu"
    cos, sin = (
        torch.empty(shape, dtype=torch.float32, device=device) if b is None else b for b in buffers
    )
    _precompute((cos, sin), scalars, out is not None)
    return cos, sin


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    inplace: bool = False,
    out: _Buffers | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates queries and keys in one launch: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    Args:
        q, k: `[B, S, heads, D]` or `[T, heads, D]`, as float32, float16 or bfloat16. They may
            differ in their head counts, and may be views of a packed QKV tensor.
        cos, sin: `[rows, R / 2]` or `[B, rows, R / 2]`, in the dtype of `q` or float32, with any
            strides. A head's columns from `R` on are copied.
        position_ids: The table row of each token: `[S]`, `[1, S]` or `[B, S]`, as int32 or int64.
            By default, token `s` has row `s`. One outside the table raises `ValueError`, which on
            a GPU comes from `spotweld.check()` or a later call.
        interleaved: Pair `i` is columns `(2 i, 2 i + 1)` and not `(i, i + R / 2)`.
        inplace: The same as `out=(q, k)`.
        out: `(q_out, k_out)`. Either may be None, or its own input.

    Returns:
        The rotated `(q, k)`.
    """
    q_out, k_out = _results("apply_rotary_pos_emb", q, k, inplace, out)
    _apply(
        (q, k, cos, sin, position_ids, q_out, k_out),
        (bool(interleaved),),
        inplace or out is not None,
    )
    return q_out, k_out


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    inplace: bool = False,
    out: _Buffers | None = None,
) -> tuple[Tensor, Tensor]:
    """`rmsnorm` of queries and keys and then `apply_rotary_pos_emb`, in one launch and rounding.

    Weights of `[D]` normalize each head by itself, as in Qwen3. Weights of `[heads * D]` normalize
    all of a token's heads together, as in Wan. The other arguments are those two functions'.
    """
    q_out, k_out = _results("qk_norm_rope", q, k, inplace, out)
    _qk_norm_rope(
        (q, k, q_weight, k_weight, cos, sin, position_ids, q_out, k_out),
        (bool(interleaved), eps, weight_offset),
        inplace or out is not None,
    )
    return q_out, k_out


def _results(
    operator: str, q: Tensor, k: Tensor, inplace: bool, out: _Buffers | None
) -> tuple[Tensor, Tensor]:
    if inplace:
        if out is not None:
            raise ValueError(
                f"{operator}: out must be None with inplace=True, got {type(out).__name__}"
            )
        return q, k
    q_out, k_out = outputs.pair(operator, out, "(q_out, k_out)")
    return (
        outputs.empty_like(operator, q, "q") if q_out is None else q_out,
        outputs.empty_like(operator, k, "k") if k_out is None else k_out,
    )
