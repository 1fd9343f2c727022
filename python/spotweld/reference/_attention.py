from itertools import pairwise

import torch
from torch import Tensor

_Window = tuple[int, int] | None


def _first_seen(queries: int, keys: int, window: _Window) -> int:
    """The queries of a sequence see, between them, every key from this one on."""
    if queries == 0:
        return keys
    return 0 if window is None or window[0] < 0 else max(keys - queries - window[0], 0)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: _Window,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result and the LSE of one sequence, whose tensors are `[tokens, heads, D]`."""
    grouped = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.double())
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()

    positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    ahead = torch.arange(len(k), device=q.device) - positions[:, None]
    left, right = (-1, -1) if window is None else window
    if left >= 0:
        scores.masked_fill_(ahead < -left, -torch.inf)
    if right >= 0 or causal:
        scores.masked_fill_(ahead > (0 if causal else right), -torch.inf)

    sink = scores.new_full((*scores.shape[:-1], 1), -torch.inf)
    if sinks is not None:
        sink[:] = sinks.reshape(*scores.shape[:2], 1, 1)
    logits = torch.cat([scores, sink], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1)[..., :-1].where(lse[..., None] != -torch.inf, 0)
    out = torch.einsum("hgqk,khd->qhgd", weights, v.double())
    return out.flatten(1, 2), lse.flatten(0, 1).T


def _without_keys(q: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result and the LSE of queries that see no key."""
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float64)
    lse = out.new_full(q.shape[:-1], -torch.inf)
    if sinks is not None:
        lse[:] = sinks
    return out, lse


def _sequences(offsets: Tensor | None, batch: int) -> list[int | slice]:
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
    window: _Window = None,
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
        first = _first_seen(len(q[queries]), len(keys), window)
        out[queries], lse[queries] = _attend(
            q[queries], keys[first:], values[first:], causal, window, scale, softcap, sinks
        )
    return (out, lse) if return_lse else out


def _read(cache: Tensor, pages: Tensor, places: Tensor, scale: float | Tensor | None) -> Tensor:
    """The values of some tokens of a cache."""
    values = cache[pages, places].double()
    if scale is None:
        return values
    return values * (scale.reshape(-1, 1) if isinstance(scale, Tensor) else scale)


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
    window: _Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`spotweld.paged_attention`, in FP64."""
    out, lse = _without_keys(q, v_cache, sinks)
    offsets = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    page_size = k_cache.shape[1]
    for b, queries in enumerate(_sequences(offsets, len(seq_lens))):
        length = int(seq_lens[b])
        seen = torch.arange(_first_seen(len(q[queries]), length, window), length, device=q.device)
        where = block_table[b, seen // page_size], seen % page_size
        keys, values = _read(k_cache, *where, k_scale), _read(v_cache, *where, v_scale)
        out[queries], lse[queries] = _attend(
            q[queries], keys, values, causal, window, scale, softcap, sinks
        )
    return (out, lse) if return_lse else out


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """`spotweld.merge_attention`, in FP64."""
    outs, lses = torch.stack([out_a, out_b]).double(), torch.stack([lse_a, lse_b]).double()
    is_empty = lses.isinf()
    lses = lses.masked_fill(is_empty, -torch.inf)
    terms = lses.softmax(0)[..., None] * outs
    return terms.masked_fill(is_empty[..., None], 0).sum(0), lses.logsumexp(0)
