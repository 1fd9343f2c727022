"""The attention function that transformers calls for `attn_implementation="spotweld"`."""

import inspect
import sys
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from spotweld._backends.keys import KeyRange, Keys, PackedKeys
from spotweld._backends.operands import PRECISION, autocast
from spotweld._backends.transformers_masks import Mask, additive
from spotweld._core.dispatch import constant_when_compiled

_PREFIX = 'attn_implementation="spotweld"'
_REFUSED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "read_index": "continuous batching",
}
"""Keywords that neither our operators nor a model's eager attention would obey."""
_EXPRESSED = ("scaling", "dropout", "softcap", "sliding_window", "s_aux")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """Takes `[B, heads, tokens, D]`. Returns `[B, tokens, heads, D]`, and the weights if asked."""
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            raise ValueError(f"{_PREFIX}: {name} must be None, as {feature} is not supported")
    if "output_attentions" not in options and _is_recording_weights():
        options["output_attentions"] = True
    if (cause := _inexpressible(module, query, attention_mask, options)) is not None:
        return _attend_with_pytorch(module, query, key, value, attention_mask, options, cause)
    keys = _visible_keys(module, query, key, attention_mask, options)
    attended = keys.attend(
        *autocast(query.transpose(1, 2), key, value),
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        precision=module.__dict__.get(PRECISION),
    )
    return attended, None


def _is_recording_weights() -> bool:
    """GPT-2 does not pass `output_attentions` on to its layers, but records their weights."""
    if torch.compiler.is_compiling():
        return False
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


def _inexpressible(module: nn.Module, q: Tensor, mask: Any, options: dict[str, Any]) -> str | None:
    """Names what our operators cannot do for this call."""
    if options.get("dropout"):
        return "dropout"
    if module.training and q.requires_grad:
        return "training"
    for name in ("output_attentions", "position_bias", *_special_keywords(type(module))):
        if options.get(name) is not None and options[name] is not False:
            return name
    if mask is not None and not isinstance(mask, Mask):
        return "a mask that is more than causality, a window, padding or packing"
    return None


def _visible_keys(
    module: nn.Module, q: Tensor, k: Tensor, mask: Mask | None, options: dict[str, Any]
) -> Keys:
    keys: Keys
    if mask is None:
        causal, size = _is_causal(module, options), options.get("sliding_window")
        keys = KeyRange(causal, None if size is None else (size - 1, size - 1))
    elif mask.shape[2:] == (q.shape[2], k.shape[2]):
        keys = mask.keys if mask.device == q.device else mask.keys.to(q.device)
    else:
        raise ValueError(
            f"{_PREFIX}: the mask must be for {q.shape[2]} queries and {k.shape[2]} keys, got one "
            f"for {mask.shape[2]} and {mask.shape[3]}"
        )
    if (offsets := options.get("cu_seq_lens_q")) is None:
        return keys
    if not isinstance(keys, KeyRange | PackedKeys) or getattr(keys, "starts", None) is not None:
        raise ValueError(f"{_PREFIX}: cu_seq_lens_q must come without attention_mask, got both")
    key_offsets = options.get("cu_seq_lens_k", offsets)
    return PackedKeys(keys.causal, keys.window, offsets.to(q.device), key_offsets.to(q.device))


def _is_causal(module: nn.Module, options: dict[str, Any]) -> bool:
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if causal is None else causal)


def _attend_with_pytorch(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    options: dict[str, Any],
    cause: str,
) -> Any:
    """Runs transformers' SDPA, or the model's eager attention if SDPA would drop an argument."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if options.get("cu_seq_lens_q") is not None:
        raise ValueError(f"{_PREFIX}: cu_seq_lens_q must be None for {cause}, got a tensor")
    _warn(cause)
    mask = mask.dense() if isinstance(mask, Mask) else mask
    causal = _is_causal(module, options)
    names = ("softcap", "s_aux", *_special_keywords(type(module)))
    if not options.get("output_attentions") and all(options.get(name) is None for name in names):
        return sdpa_attention_forward(module, q, k, v, mask, **options | {"is_causal": causal})

    if (eager := _eager_attention(type(module))) is None:
        raise ValueError(f"{_PREFIX}: the model must have an eager attention for {cause}, got none")
    if mask is None and causal:
        queries, keys = q.shape[2], k.shape[2]
        mask = q.new_ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, q.dtype)
    return eager(module, q, k, v, mask, **options)


@constant_when_compiled
def _warn(cause: str) -> None:
    warnings.warn(
        f"spotweld: PyTorch's attention runs, as ours does not take {cause}", stacklevel=1
    )


@constant_when_compiled
def _eager_attention(kind: type) -> Any:
    """The function that is defined beside an attention module's class, or None."""
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__)
    return next(filter(None, (getattr(m, "eager_attention_forward", None) for m in modules)), None)


@constant_when_compiled
def _special_keywords(kind: type) -> tuple[str, ...]:
    """The keywords that only this model's eager attention knows.

    A model passes on many keywords that are meant for its other parts. Those that its own attention
    function does not name have no effect.
    """
    return _special_keywords_of(kind)


@cache
def _special_keywords_of(kind: type) -> tuple[str, ...]:
    eager = _eager_attention(kind)
    names = () if eager is None else list(inspect.signature(eager).parameters)[5:]
    return tuple(name for name in names if name not in (*_EXPRESSED, "position_bias", "kwargs"))
