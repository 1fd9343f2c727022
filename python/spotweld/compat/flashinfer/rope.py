"""RoPE with a cache of cosines and sines."""

from torch import Tensor

from spotweld import rope as _rope
from spotweld._core import dispatch

__all__ = ["apply_rope_with_cos_sin_cache", "apply_rope_with_cos_sin_cache_inplace"]


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Calls `spotweld.apply_rotary_pos_emb`, with both tables in one tensor.

    Args:
        positions: `[tokens]`, each token's row of the cache. One outside the cache is an error.
        query, key: `[tokens, heads * head_size]`.
        cos_sin_cache: `[rows, R]`. A row has `R / 2` cosines and then `R / 2` sines.
        is_neox: If True, pair `i` is columns `(i, i + R / 2)`. If False, it is columns
            `(2 * i, 2 * i + 1)`.
    """
    views = _views("apply_rope_with_cos_sin_cache", positions, query, key, head_size, cos_sin_cache)
    q, k = _rope.apply_rotary_pos_emb(*views, interleaved=not is_neox)
    return q.view(query.shape), k.view(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """Computes `apply_rope_with_cos_sin_cache`, and writes the results to `query` and `key`."""
    operator = "apply_rope_with_cos_sin_cache_inplace"
    views = _views(operator, positions, query, key, head_size, cos_sin_cache)
    _rope.apply_rotary_pos_emb(*views, interleaved=not is_neox, inplace=True)


def _views(
    operator: str, positions: Tensor, query: Tensor, key: Tensor, head_size: int, cache: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the arguments of `apply_rotary_pos_emb`, as views of FlashInfer's."""
    dispatch.require_tensors(
        operator, positions=positions, query=query, key=key, cos_sin_cache=cache
    )
    dispatch.require_integer(operator, "head_size", head_size)
    if cache.ndim != 2 or cache.shape[1] % 2 != 0:
        raise ValueError(
            f"{operator}: cos_sin_cache shape must be [rows, R] with R even, "
            f"got {list(cache.shape)}"
        )

    def heads(name: str, x: Tensor) -> Tensor:
        if x.ndim == 3 and x.shape[2] == head_size:
            return x
        if x.ndim != 2 or head_size < 1 or x.shape[1] % head_size != 0:
            raise ValueError(
                f"{operator}: {name} shape must be [tokens, heads * {head_size}], "
                f"got {list(x.shape)}"
            )
        return x.view(x.shape[0], x.shape[1] // head_size, head_size)

    cos, sin = cache.tensor_split(2, 1)
    return heads("query", query), heads("key", key), cos, sin, positions
