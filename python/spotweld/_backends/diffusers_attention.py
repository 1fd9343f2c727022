"""The back end that diffusers calls after `set_attention_backend("spotweld")`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from spotweld._backends.keys import GatheredKeys, KeyRange, Keys, can_read
from spotweld._backends.operands import autocast

_HIDDEN = -9984.0
"""Models hide a key by adding -10000 or less to its scores. This is -10000 in bfloat16."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    precision: str | None = None,
    _parallel_config: Any = None,
) -> Tensor:
    """All are `[B, tokens, heads, D]`. diffusers drops any keyword that is not named here."""
    if dropout_p:
        _refuse("dropout_p", "0", dropout_p)
    if return_lse:
        _refuse("return_lse", "False", return_lse)
    if _parallel_config is not None:
        _refuse("context parallelism", "off", "a parallel_config")
    if is_causal and (attn_mask is not None or query.shape[1] != key.shape[1]):
        _refuse("is_causal", "False with a mask, or with unequal numbers of queries and keys", True)
    keys: Keys = KeyRange(is_causal)
    if attn_mask is not None:
        keys = GatheredKeys.of(_real_keys(attn_mask, *key.shape[:2]))
    q, k, v = autocast(query, key.transpose(1, 2), value.transpose(1, 2))
    return keys.attend(q, k, v, scale=scale, precision=precision)


def _real_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """The boolean `[B, keys]` of a mask that only hides padding.

    That is certain for a boolean mask that broadcasts over heads and queries. Any other is read.
    """
    if mask.shape == (batch, keys):
        mask = mask[:, None, None]
    mask = mask[(None,) * (4 - mask.dim())]
    first = mask[:, :1, :1]
    real = first if mask.dtype == torch.bool else first == 0
    is_broadcast = all(mask.shape[axis] == 1 or mask.stride(axis) == 0 for axis in (1, 2))
    if mask.dtype != torch.bool or not is_broadcast:
        got = f"a {str(mask.dtype).removeprefix('torch.')} one of shape {list(mask.shape)}"
        if not can_read(mask):
            _refuse("attn_mask", "a boolean [B, 1, 1, keys] when compiled or captured", got)
        is_padding = (mask == first).all()
        if mask.dtype != torch.bool:  # Lowering all of a row's scores alike would hide nothing.
            is_padding &= (real | (first <= _HIDDEN)).all() & real.any(3).all()
        if not is_padding:
            _refuse("attn_mask", "key padding, alike for all queries and heads", got)
    return real[:, 0, 0].expand(batch, keys)


def _refuse(name: str, wanted: str, got: object) -> NoReturn:
    raise ValueError(f'attention back end "spotweld": {name} must be {wanted}, got {got}')
