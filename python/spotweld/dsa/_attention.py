"""Attention over the latent cache, and the matmuls that take each head to and from its space."""

from torch import Tensor

from spotweld._core import dispatch, outputs
from spotweld.dsa._shapes import shape_of

_attend = dispatch.define("sparse_attention")
_head_linear = dispatch.define("head_linear")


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
    out: Tensor | None = None,
) -> Tensor:
    """For each head, the sum of the listed latents `c`, weighted by `softmax(scale * q @ c)`.

    In a call with up to 16 tokens, each gets the bits that it would get alone.

    Args:
        q: `[T, heads, D]` with `D` at most 1024, as float32, float16 or bfloat16.
        cache: `[pages, page_size, entry]`, as `latent_write` left it. RoPE values are not used.
        indices: `[T, K]` positions in each token's sequence, as int32 or int64. One that is
            negative or after the token is skipped, and a token with none left gets zeros.
        block_table, positions, seq_ids: As for `Layer`.
        cache_scale: `latent_write`'s `scale`.
        out: Where to write. It may be `q`.
    """
    y = outputs.empty_like("sparse_attention", q, "q") if out is None else out
    tensor, number = (cache_scale, 1.0) if isinstance(cache_scale, Tensor) else (None, cache_scale)
    tensors = (q, cache, tensor, indices, block_table, positions, seq_ids, y)
    _attend(tensors, (number, scale), out is not None)
    return y


def head_linear(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`linear(x[:, h], weight[h])` for each head, in one launch.

    In a call with up to 16 tokens, each gets the bits that it would get alone.

    Args:
        x: `[T, heads, K]`, as float32, float16 or bfloat16.
        weight: `[heads, N, K]`, in the dtype of `x`.
        out: Where to write: `[T, heads, N]`, in that dtype or float32.
    """
    if out is None:
        tokens, heads, _ = shape_of("head_linear", "x", x, "[T, heads, K]")
        width = shape_of("head_linear", "weight", weight, "[heads, N, K]")[1]
        y = x.new_empty((tokens, heads, width))
    else:
        y = out
    _head_linear((x, weight, y), (), out is not None)
    return y
