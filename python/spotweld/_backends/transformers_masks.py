"""The mask function that transformers calls once in a forward pass, for each kind of layer.

It is given the mask as a function of positions, and a `[B, keys]` mask of the padding. Where our
operators can express the two, the layers get a `Mask` in place of a `[B, 1, queries, keys]` tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spotweld._backends.keys import (
    GatheredKeys,
    KeyRange,
    Keys,
    ListedKeys,
    PackedKeys,
    Window,
    can_read,
    first_run,
)


class Mask:
    """The visible keys. To a model that computes with it, it is the tensor of "eager" attention."""

    ndim = 4

    def __init__(self, keys: Keys, request: "_Request") -> None:
        self.keys, self._request = keys, request
        self.shape = torch.Size((request.batch_size, 1, request.q_length, request.kv_length))
        self.device = request.device

    def dense(self) -> Tensor:
        return self._request.dense().to(self.device)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A move stays a `Mask`, because a model that is spread over devices moves every input."""
        is_move = len(arguments) == 1 and isinstance(arguments[0], torch.device | str | int)
        if not is_move or "dtype" in keywords:
            return self.dense().to(*arguments, **keywords)
        device = torch.device(arguments[0])
        if device == self.device:
            return self
        moved = Mask(self.keys.to(device), self._request)
        moved.device = device
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def __eq__(self, other: Any) -> Any:
        return self.dense() == other

    def __ne__(self, other: Any) -> Any:
        return self.dense() != other

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(Mask, Mask.dense, (arguments, keywords or {}))
        return function(*arguments, **keywords)


@dataclass
class _Request:
    """The arguments of a mask function. Positions count from the start of the text."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    mask_function: Callable[..., Tensor]
    attention_mask: Tensor | None
    use_vmap: bool
    dtype: torch.dtype
    device: torch.device

    def boolean(self) -> Any:
        from transformers.masking_utils import sdpa_mask

        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return sdpa_mask(**arguments, allow_is_causal_skip=False)

    def dense(self) -> Tensor:
        return additive(self.boolean(), self.dtype)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that eager attention adds to its scores."""
    return seen.new_zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: Callable[..., Tensor],
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    **hints: Any,
) -> Mask | Tensor:
    if isinstance(attention_mask, Mask):  # For a static cache, `generate` makes the mask itself.
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache advances its own in place.
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    request = _Request(*sizes, mask_function, attention_mask, use_vmap, dtype, device)
    keys = _find_keys(request, hints)
    return request.dense() if keys is None else Mask(keys, request)


def _find_keys(request: _Request, hints: dict[str, Any]) -> Keys | None:
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    function, window = request.mask_function, None
    if function is causal_mask_function or function is bidirectional_mask_function:
        causal, is_plain = function is causal_mask_function, True
    else:
        # The function is opaque, but transformers lets SDPA skip a mask only if it has no overlay.
        causal = "allow_is_bidirectional_skip" not in hints
        may_skip = hints.get("allow_is_causal_skip" if causal else "allow_is_bidirectional_skip")
        window = _window(causal, hints)
        is_plain = bool(may_skip) and window is not None

    if request.q_length == 1 and not (is_plain and request.attention_mask is None):
        return ListedKeys.of(request.boolean()[:, 0, 0])
    if is_plain:
        return _causal_keys(request, window) if causal else _bidirectional_keys(request, window)
    if request.use_vmap or (window is None and hints.get("local_size") is not None):
        return None  # The model has added a function of its own, or attends in chunks.
    return _packed_keys(request, causal, window)


def _window(causal: bool, hints: dict[str, Any]) -> Window:
    """The sliding window. `local_size` may be the size of a chunk instead."""
    size, config = hints.get("local_size"), hints.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if size == getattr(config, "attention_chunk_size", None):
        return None
    return (size - 1, 0) if causal else (size, size)


def _causal_keys(request: _Request, window: Window) -> Keys | None:
    batch, queries, keys = request.batch_size, request.q_length, request.kv_length
    end, ends = request.q_offset - request.kv_offset + queries, None
    if isinstance(end, Tensor):
        ends = end.expand(batch)
    elif not queries <= end <= keys:
        return None
    elif end < keys:
        ends = torch.full((batch,), end, device=request.device)
    if (real := _real_keys(request)) is None:
        return KeyRange(True, window, ends=ends)

    places = torch.arange(keys, device=request.device)
    real = real & (places < end)
    if _has_no_holes(real):  # No real query sees the padding on its right.
        return KeyRange(True, window, first_run(real)[0].clamp(max=end), ends)
    if window is not None and window[0] < keys - 1:
        return None  # A window counts the padding inside it, which gathering would remove.
    return GatheredKeys.of(real, real[:, places[:queries] + (end - queries)], causal=True)


def _bidirectional_keys(request: _Request, window: Window) -> Keys | None:
    real = _real_keys(request)
    if window is None:
        if real is None:
            return KeyRange()
        return (
            KeyRange(False, None, *first_run(real))
            if _has_no_holes(real)
            else GatheredKeys.of(real)
        )
    if not _is_whole_text(request):
        return None
    if real is None:
        return KeyRange(False, window)
    # Dropping the padding on the right moves the last key, so the queries must move with it.
    return GatheredKeys.of(real, real, window=window) if _has_no_holes(real) else None


def _packed_keys(request: _Request, causal: bool, window: Window) -> Keys | None:
    """A packed sequence begins at each token that does not see the one before it."""
    batch, tokens = request.batch_size, request.q_length
    places = torch.arange(tokens, device=request.device)
    if request.attention_mask is not None or not _is_whole_text(request) or not can_read(places):
        return None
    rows, head = torch.arange(batch, device=request.device).unsqueeze(1), places.new_zeros(())
    earlier, later = places[None, :-1], places[None, 1:]
    pairs = [
        request.mask_function(rows, head, *pair) for pair in ((later, earlier), (earlier, later))
    ]
    sees_previous, sees_next = torch.stack([p.expand(batch, tokens - 1) for p in pairs]).cpu()
    if sees_previous.all() or (causal and sees_next.any()):
        return None  # It is an overlay, such as one that lets an image's tokens see each other.
    is_first = torch.cat([sees_previous.new_ones(batch, 1), ~sees_previous], 1).flatten()
    offsets = torch.cat([is_first, is_first.new_ones(1)]).nonzero()[:, 0]
    offsets = offsets.to(request.device, non_blocking=True)
    return PackedKeys(causal, window, offsets, offsets)


def _is_whole_text(request: _Request) -> bool:
    """Whether the queries and the keys are the same tokens, with none in a cache."""
    is_first = not isinstance(request.q_offset, Tensor) and request.q_offset == 0
    return is_first and request.kv_offset == 0 and request.q_length == request.kv_length


def _real_keys(request: _Request) -> Tensor | None:
    """A boolean `[B, keys]`, which is false for padding."""
    from transformers.masking_utils import prepare_padding_mask

    if request.attention_mask is None:
        return None
    first, count = request.kv_offset, request.kv_length
    real: Tensor = prepare_padding_mask(request.attention_mask, count, first)
    return real[: request.batch_size, first : first + count].bool()


def _has_no_holes(real: Tensor) -> bool:
    """Whether each row's real keys are known to be adjacent. This waits for the GPU."""
    if not can_read(real):
        return False
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return bool((runs <= 1).all())
