"""The indexer, which selects the earlier tokens that each token attends to."""

import torch
from torch import Tensor

from spotweld._core import dispatch
from spotweld.dsa._shapes import shape_of

_write = dispatch.define("index_write")
_scores = dispatch.define("index_scores")
_select = dispatch.define("select_tokens")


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
    """Stores each token's index key and gate, and the key of each pool that a token completes.

    In each channel, a pool's key is the sum of its tokens' keys, weighted by `softmax(gate + ape)`.
    The pool's other tokens must be in this call, or have been written before it.

    Args:
        key, gate: `[T, D]`. The call applies LayerNorm to `key` before storing it.
        norm_weight, norm_bias: `[D]`, in the dtype of `key` or float32.
        ape: The position embedding within a pool: `[pool_size, D]`, in the dtype of `key` or
            float32. A pool has at most 64 tokens.
        keys, pools: The tensors of a `Cache`. They share a dtype, which need not be that of `key`.
        block_table, positions, seq_ids: As for `Layer.forward`.

    Returns:
        `(keys, pools)`, written in place.
    """
    weights = (norm_weight, norm_bias, ape)
    _write((key, gate, *weights, keys, pools, block_table, positions, seq_ids), (eps,), True)
    return keys, pools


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
    out: Tensor | None = None,
) -> Tensor:
    """Scores each pool for each token, as `scale * sum(weights * relu(q @ pool))` over the heads.

    The fast GPU kernel needs a 16-bit dtype, a `D` that is a multiple of 8 and at most 128, and
    rows of `q` and `pools` that start on multiples of 16 bytes. Anything else is much slower.

    Args:
        q: `[T, heads, D]`, in the dtype of `pools`.
        weights: `[T, heads]`, in that dtype or float32.
        pools: As `index_write` wrote it.
        block_table, positions, seq_ids: As for `Layer.forward`.
        scale: Defaults to `(heads * D) ** -0.5`.

    Returns:
        Float32 scores, with a column for each pool that a row of `block_table` has room for. A
            token sees the first `(position + 1) // pool_size` pools, and the others score -inf.
    """
    operator = "index_scores"
    tokens, heads, width = shape_of(operator, "q", q, "[T, heads, D]")
    if out is None:
        pages = shape_of(operator, "block_table", block_table, "[sequences, pages]")[1]
        in_page = shape_of(operator, "pools", pools, "[pages, pools in a page, D]")[1]
        scores = q.new_empty((tokens, pages * in_page), dtype=torch.float32)
    else:
        scores = out
    if scale is None:
        scale = max(heads * width, 1) ** -0.5
    tensors = (q, weights, pools, block_table, positions, seq_ids, scores)
    _scores(tensors, (pool_size, scale), out is not None)
    return scores


def select_tokens(
    scores: Tensor,
    positions: Tensor,
    top_k: int = 2048,
    *,
    pool_size: int = 4,
    tail: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Lists the positions in each token's best pools, in rising order, and then its tail.

    The selection is exact. The earlier pool wins a tie, and NaN counts as infinity.

    Args:
        scores: `[T, pools]`, as float32. Only the pools that a token sees are read.
        positions: `[T]`, as int32 or int64. A negative position selects nothing.
        top_k: The number of tokens to select, which is a multiple of `pool_size`.
        tail: Whether to add the tokens after the last complete pool.

    Returns:
        Int32 `[T, top_k + pool_size - 1]`, or `[T, top_k]` without the tail, padded with -1.

    Raises:
        ValueError: A token sees more pools than `scores` has. On a GPU it selects nothing, and the
            error comes later: see `spotweld.check`.
    """
    operator = "select_tokens"
    if out is None:
        tokens = shape_of(operator, "scores", scores, "[T, pools]")[0]
        top_k = dispatch.require_integer(operator, "top_k", top_k)
        pool_size = dispatch.require_integer(operator, "pool_size", pool_size)
        fits = 0 < pool_size <= top_k <= 2**30  # Otherwise the native code says what is wrong.
        width = top_k + (pool_size - 1 if tail else 0) if fits else 0
        indices = scores.new_empty((tokens, width), dtype=torch.int32)
    else:
        indices = out
    _select((scores, positions, indices), (top_k, pool_size, bool(tail)), out is not None)
    return indices
