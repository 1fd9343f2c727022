from itertools import pairwise

import torch
from torch import Tensor


def _visible(
    queries: int, keys: int, causal: bool, window: tuple[int, int] | None, device: torch.device
) -> Tensor:
    """A `[queries, keys]` mask of the keys that each query sees."""
    left, right = (-1, -1) if window is None else window
    positions = torch.arange(keys - queries, keys, device=device)
    ahead = torch.arange(keys, device=device) - positions[:, None]
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if left >= 0:
        visible &= ahead >= -left
    if right >= 0 or causal:
        visible &= ahead <= (0 if causal else right)
    return visible


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result and the LSE of one sequence, whose tensors are `[tokens, heads, D]`."""
    grouped = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = torch.einsum("qhgd,khd->qhgk", grouped, k.double())
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    sink = scores.new_full(grouped.shape[:3], -torch.inf)
    if sinks is not None:
        sink[:] = sinks.reshape(grouped.shape[1:3])
    logits = torch.cat([scores.where(visible[:, None, None], -torch.inf), sink[..., None]], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1)[..., :-1].where(lse[..., None] != -torch.inf, 0)
    return torch.einsum("qhgk,khd->qhgd", weights, v.double()).flatten(1, 2), lse.flatten(1)


def _without_keys(q: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result and the LSE of queries that see no key."""
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float64)
    lse = out.new_full(q.shape[:-1], -torch.inf)
    if sinks is not None:
        lse[:] = sinks
    return out, lse


def _sequences(offsets: Tensor | None, batch: int) -> list[int] | list[slice]:
    """For each sequence, the index that takes its tokens from a batched or a packed tensor."""
    if offsets is None:
        return list(range(batch))
    return [slice(begin, end) for begin, end in pairwise(offsets.tolist())]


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
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`spotweld.attention`, in FP64. It holds all the scores of one sequence at once."""
    out, lse = _without_keys(q, v, sinks)
    sequences = zip(_sequences(cu_seqlens_q, len(q)), _sequences(cu_seqlens_k, len(k)), strict=True)
    for b, (queries, tokens) in enumerate(sequences):
        begin = None if key_starts is None else int(key_starts[b])
        end = None if key_lengths is None else int(key_lengths[b])
        keys, values = k[tokens][begin:end], v[tokens][begin:end]
        visible = _visible(len(q[queries]), len(keys), causal, window, q.device)
        used = visible.any(0)
        out[queries], lse[queries] = _attend(
            q[queries], keys[used], values[used], visible[:, used], scale, softcap, sinks
        )
    return (out, lse) if return_lse else out


def _read(cache: Tensor, pages: Tensor, places: Tensor, scale: float | Tensor | None) -> Tensor:
    """The values of some tokens of a cache."""
    factor = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32)
    return cache[pages, places].double() * factor.to(cache.device).reshape(-1, 1)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`spotweld.paged_attention`, in FP64."""
    out, lse = _without_keys(q, v_cache, sinks)
    offsets = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    page_size = k_cache.shape[1]
    for b, queries in enumerate(_sequences(offsets, len(seq_lens))):
        visible = _visible(len(q[queries]), int(seq_lens[b]), causal, window, q.device)
        (used,) = visible.any(0).nonzero(as_tuple=True)
        where = block_table[b, used // page_size], used % page_size
        keys, values = _read(k_cache, *where, k_scale), _read(v_cache, *where, v_scale)
        out[queries], lse[queries] = _attend(
            q[queries], keys, values, visible[:, used], scale, softcap, sinks
        )
    return (out, lse) if return_lse else out
