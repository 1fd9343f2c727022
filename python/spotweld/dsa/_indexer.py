"""The indexer, which picks the tokens that each token attends to. See docs/dsa_block.md."""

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
    """Stores each token's normalized key and its gate, and the key of each pool that it completes.

    In each channel, a pool's key is the sum of its tokens' keys weighted by `softmax(gate + ape)`.
    Its other tokens are in this call, or were written before it.

    Args:
        key, gate: `[T, D]`, as float32, float16 or bfloat16. The key is before its LayerNorm.
        norm_weight, norm_bias: `[D]`, in that dtype or float32.
        ape: `[pool_size, D]`, likewise. A pool has at most 64 tokens.
        keys: `[pages, page_size, 2 D]`, in any of the three dtypes: a key, and then a gate.
        pools: `[pages, page_size / pool_size, D]`, in the dtype of `keys`.
        block_table, positions, seq_ids: As for `Layer`.

    Returns:
        `(keys, pools)`.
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
    """Each token's score of each pool: `scale * sum(weights * relu(q @ pool))` over its heads.

    Args:
        q: `[T, heads, D]`, in the dtype of `pools`.
        weights: `[T, heads]`, in that dtype or float32.
        pools: As `index_write` left it.
        block_table, positions, seq_ids: As for `Layer`.
        scale: None means `(heads * D) ** -0.5`.

    Returns:
        Float32, with a column for each pool that a row of the table has room for. It is -inf past
        the `(position + 1) // pool_size` pools that a token sees.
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
    """The positions in each token's best pools in rising order, then its tail, and then -1.

    The selection is exact. Of equal scores the earlier pool wins, and NaN counts as infinity.

    Args:
        scores: `[T, pools]`, as float32. Only those that a token sees are read.
        positions: `[T]`, as int32 or int64. A negative one selects nothing. One that sees more
            pools than there are scores raises `ValueError`. On a GPU it selects nothing, and the
            error comes from `spotweld.check()` or a later call.
        top_k: In tokens, and a multiple of `pool_size`.
        tail: Also selects the tokens after the last complete pool.

    Returns:
        Int32 `[T, top_k + pool_size - 1]`, or `[T, top_k]` without the tail.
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
