"""Attention over the latent cache, and the per-head projections to and from the latents."""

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
    """Attends to selected latents `c`: each head sums them, weighted by `softmax(scale * q @ c)`.

    In a call with up to 16 tokens, each gets the bits that it would get alone. The call allocates
    scratch memory, and may launch a second kernel to merge partial results.

    The fast GPU kernels round the softmax weights and partial results to float16. They need a
    16-bit `q`, a `D` that is a multiple of 16 and at most 512, rows that start on multiples of 16
    bytes, and cache entries without their own scales. Anything else is much slower.

    Args:
        q: `[T, heads, D]`, with `D` at most 1024. The result has the same shape and dtype.
        cache: `[pages, page_size, entry]`, as `latent_write` wrote it. RoPE values are not used.
        indices: `[T, K]` positions in each token's sequence, as int32 or int64. An index that is
            negative or after the token is skipped, and a repeated one counts twice. A token with no
            index left gets zeros.
        block_table, positions, seq_ids: As for `Layer.forward`.
        cache_scale: The `scale` that was given to `latent_write`.
        out: Where to write. It may be `q`.
    """
    y = outputs.empty_like("sparse_attention", q, "q") if out is None else out
    tensor, number = (cache_scale, 1.0) if isinstance(cache_scale, Tensor) else (None, cache_scale)
    tensors = (q, cache, tensor, indices, block_table, positions, seq_ids, y)
    _attend(tensors, (number, scale), out is not None)
    return y


def head_linear(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `linear(x[:, h], weight[h])` for every head `h`.

    In a call with up to 16 tokens, each gets the bits that it would get alone. Larger calls use the
    portable GPU kernel, even on Hopper.

    Args:
        x: `[T, heads, K]`.
        weight: `[heads, N, K]`, in the dtype of `x`.
        out: Where to write: `[T, heads, N]`, in the dtype of `x` or float32.
    """
    if out is None:
        tokens, heads, _ = shape_of("head_linear", "x", x, "[T, heads, K]")
        width = shape_of("head_linear", "weight", weight, "[heads, N, K]")[1]
        y = x.new_empty((tokens, heads, width))
    else:
        y = out
    _head_linear((x, weight, y), (), out is not None)
    return y
