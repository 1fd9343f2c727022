"""Rotary position embedding (RoPE): its tables, the rotation, and a fused query and key norm."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spotweld._core import dispatch, native, outputs
from spotweld.fmha._scales import CacheScale, cache_scales
from spotweld.rope import _scaling

__all__ = [
    "apply_rotary_pos_emb",
    "precompute_rope_embeddings",
    "qk_norm_rope",
    "qk_norm_rope_and_cache",
]

_Buffers = tuple[Tensor | None, Tensor | None]

_precompute = dispatch.define("precompute_rope_embeddings")
_apply = dispatch.define("apply_rotary_pos_emb")
_qk_norm_rope = dispatch.define("qk_norm_rope")
_rope_and_cache = dispatch.define("qk_norm_rope_and_cache")


def precompute_rope_embeddings(
    seq_len: int,
    head_dim: int,
    base: float | None = None,
    *,
    device: torch.device | str | int | None = None,
    scaling: Mapping[str, Any] | None = None,
    out: _Buffers | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the tables `(cos, sin)`, each float32 `[seq_len, head_dim / 2]`.

    Pair `i` at position `s` has the angle `s * base ** (-2 * i / head_dim)`, computed in FP64.

    `scaling` takes these values of `rope_type`. Any other type, or an unknown key, raises
    `ValueError`.

    - "default".
    - "linear", with `factor`.
    - "llama3", with `factor`, `original_max_position_embeddings`, `low_freq_factor` and
      `high_freq_factor`.
    - "yarn", with `factor` and `original_max_position_embeddings`. Its optional keys are
      `beta_fast` (32), `beta_slow` (1), `truncate` (True), and either `attention_factor` or both
      `mscale` and `mscale_all_dim`. The attention factor is multiplied into both tables.

    Args:
        head_dim: The number of a head's columns to rotate, which must be even. If `scaling` has a
            `partial_rotary_factor`, pass the whole head's width.
        base: Defaults to the `rope_theta` in `scaling`, or else to 10000. If both are given, they
            must agree.
        device: Defaults to that of `out`, or else to the current GPU, or else to the CPU.
        scaling: A transformers config's `rope_parameters` or `rope_scaling`.
        out: A buffer for each table. Either may be None.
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
    """Rotates queries and keys, and returns `(q, k)`.

    Each pair of columns `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. The tables set
    the number `R` of a head's columns that are rotated, and any further columns are copied.

    Args:
        q, k: `[B, S, heads, D]` or `[T, heads, D]`. Their head counts may differ, and they may be
            views of one packed QKV tensor.
        cos, sin: `[rows, R / 2]` or `[B, rows, R / 2]`, in the dtype of `q` or float32.
        position_ids: Each token's row of the tables: `[S]`, `[1, S]` or `[B, S]`, as int32 or
            int64. By default, token `s` uses row `s`.
        interleaved: If False, pair `i` is columns `(i, i + R / 2)`, as in Llama. If True, it is
            columns `(2 * i, 2 * i + 1)`, as in GPT-J and Wan.
        inplace: The same as `out=(q, k)`.
        out: A buffer for each result. Either may be None, or the matching input.

    Raises:
        ValueError: A position is negative or past the tables. On a GPU, see `spotweld.check`.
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
    """Applies `rmsnorm` and then `apply_rotary_pos_emb` to queries and keys, rounding only once.

    Weights of `[D]` normalize each head by itself, as in Qwen3, or in Gemma 3 with
    `weight_offset=1.0`. Weights of `[heads * D]` normalize all of a token's heads together, as in
    Wan. The other arguments are those of the two functions.
    """
    q_out, k_out = _results("qk_norm_rope", q, k, inplace, out)
    _qk_norm_rope(
        (q, k, q_weight, k_weight, cos, sin, position_ids, q_out, k_out),
        (bool(interleaved), eps, weight_offset),
        inplace or out is not None,
    )
    return q_out, k_out


def qk_norm_rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    position_ids: Tensor | None = None,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    inplace: bool = False,
    out: _Buffers | None = None,
) -> tuple[Tensor, Tensor]:
    """Applies `qk_norm_rope`, writes the new `k` and `v` to a paged cache, and returns `(q, k)`.

    It takes the arguments of `qk_norm_rope` and `write_kv_cache`, and gives the same bytes as those
    two calls. For a model without the norm, pass None for both weights.

    On a GPU this is one launch if `v` is as wide as `k`, all heads are contiguous and start on
    multiples of 16 bytes, and `D` and `R / 2` are multiples of 8. Otherwise it may be two.
    """
    q_out, k_out = _results("qk_norm_rope_and_cache", q, k, inplace, out)
    scale_tensors, scale_numbers = cache_scales(k_scale, v_scale)
    cache = (k_cache, v_cache, *scale_tensors)
    _rope_and_cache(
        (q, k, v, q_weight, k_weight, cos, sin, position_ids, slots, *cache, q_out, k_out),
        (bool(interleaved), *scale_numbers, eps, weight_offset),
        True,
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
