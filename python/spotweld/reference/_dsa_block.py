"""The operators of the DSA block. They assume that every position and page is in range."""

import torch
from torch import Tensor

from spotweld.reference._dsa import latent_gather
from spotweld.reference._norm import layernorm


def _slots(table: Tensor, seq_ids: Tensor | None, rows: Tensor, page_rows: int) -> Tensor:
    """Maps `[T, K]` rows of each token's sequence to slots of a paged tensor, and -1 to -1."""
    rows = rows.long()
    tokens, places = (rows >= 0).nonzero(as_tuple=True)
    wanted = rows[tokens, places]
    pages = table[tokens if seq_ids is None else seq_ids[tokens].long(), wanted // page_rows]
    slots = torch.full_like(rows, -1)
    slots[tokens, places] = pages.long() * page_rows + wanted % page_rows
    return slots


def pool_keys(keys: Tensor, ape: Tensor) -> Tensor:
    """Pools `[..., tokens, 2 * D]` keys and gates to `[..., tokens / pool_size, D]`, in FP64."""
    key, gate = keys.double().unflatten(-2, (-1, len(ape))).chunk(2, -1)
    return torch.sum((gate + ape).softmax(-2) * key, -2)


def index_write(
    key: Tensor,
    gate: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    ape: Tensor,
    keys: Tensor,
    pools: Tensor,
    block_table: Tensor,
    positions: Tensor,
    seq_ids: Tensor | None = None,
    *,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Returns FP64 copies of `keys` and `pools` as `spotweld.dsa.index_write` would leave them.

    Keys and gates are rounded to the cache's dtype before they are pooled.
    """
    new_keys, new_pools = (
        cache.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        for cache in (keys, pools)
    )
    slots = _slots(block_table, seq_ids, positions[:, None], keys.shape[1])[:, 0]
    entries = torch.cat([layernorm(key, norm_weight, norm_bias, eps), gate.double()], -1)
    new_keys.flatten(0, 1)[slots[slots >= 0]] = entries[slots >= 0]
    completed = slots[(slots >= 0) & ((slots + 1) % len(ape) == 0)] // len(ape)
    pooled = pool_keys(new_keys.to(keys.dtype), ape)
    new_pools.flatten(0, 1)[completed] = pooled.flatten(0, 1)[completed]
    return new_keys, new_pools


def index_scores(
    q: Tensor,
    weights: Tensor,
    pools: Tensor,
    block_table: Tensor,
    positions: Tensor,
    seq_ids: Tensor | None = None,
    *,
    pool_size: int = 4,
    scale: float | None = None,
) -> Tensor:
    """`spotweld.dsa.index_scores`, in FP64."""
    columns = torch.arange(block_table.shape[1] * pools.shape[1], device=q.device)
    seen = columns < (positions[:, None].long() + 1) // pool_size
    slots = _slots(block_table, seq_ids, columns.where(seen, -1), pools.shape[1])
    dots = q.double() @ pools.flatten(0, 1)[slots].double().mT
    scores = (weights.double()[..., None] * dots.relu()).sum(1)
    factor = max(q.shape[1] * q.shape[2], 1) ** -0.5 if scale is None else scale
    return torch.where(seen, scores * factor, -torch.inf)


def select_tokens(
    scores: Tensor, positions: Tensor, top_k: int = 2048, *, pool_size: int = 4, tail: bool = True
) -> Tensor:
    """`spotweld.dsa.select_tokens`, by a stable sort."""
    lengths = (positions[:, None].long() + 1).clamp(min=0)
    seen = lengths // pool_size
    columns = torch.arange(scores.shape[1], device=scores.device)
    ranked = scores.double().where(~scores.isnan(), torch.inf).where(columns < seen, -torch.inf)
    # Adding zero makes -0 into +0, which a radix sort would tell apart.
    best = (ranked + 0.0).argsort(dim=-1, descending=True, stable=True)[:, : top_k // pool_size]
    members = torch.arange(pool_size, device=scores.device)
    chosen = (best[..., None] * pool_size + members).flatten(1)
    rest = seen * pool_size + members[: tail * (pool_size - 1)]
    unused = 2**62
    parts = [chosen.where(chosen < seen * pool_size, unused), rest.where(rest < lengths, unused)]
    parts.append(chosen.new_full((len(scores), top_k - chosen.shape[1]), unused))
    listed = torch.cat(parts, -1).sort().values
    return listed.where(listed != unused, -1).int()


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    block_table: Tensor,
    positions: Tensor,
    seq_ids: Tensor | None = None,
    *,
    scale: float,
    cache_scale: float | Tensor = 1.0,
) -> Tensor:
    """`spotweld.dsa.sparse_attention`, in FP64."""
    visible = indices.where(indices <= positions[:, None], -1)
    slots = _slots(block_table, seq_ids, visible, cache.shape[1])
    used, places = slots.unique(return_inverse=True)
    decoded = latent_gather(cache, used, width=q.shape[-1], scale=cache_scale)
    result = q.new_empty(q.shape, dtype=torch.float64)
    for t in range(len(q)):  # All tokens' latents at once would take gigabytes.
        latents = decoded[places[t, slots[t] >= 0]]
        result[t] = (scale * q[t].double() @ latents.T).softmax(-1) @ latents
    return result


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`spotweld.dsa.head_linear`, in FP64."""
    return torch.einsum("thk,hnk->thn", x.double(), weight.double())
