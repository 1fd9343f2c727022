"""Writing keys and values to a paged cache."""

from torch import Tensor

from spotweld._core import dispatch
from spotweld.fmha._scales import CacheScale, cache_scales

_write = dispatch.define("write_kv_cache")


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> tuple[Tensor, Tensor]:
    """Writes each token's keys and values to its slot of a paged cache, and returns the two caches.

    `qk_norm_rope_and_cache` does this in the same launch as the rotary embedding.

    Args:
        k, v: `[T, kv_heads, D]` or `[B, S, kv_heads, D]`, with `Dv` for `v`.
        k_cache, v_cache, k_scale, v_scale: As for `paged_attention`. An FP8 cache gets the codes
            that `quantize` makes with those scales, so a value that is too large saturates.
        slots: `[T]` or `[B, S]`, as int32 or int64. A slot is `page * page_size` plus the place in
            the page. A token with a negative slot is padding, and is skipped. A slot that several
            tokens name gets any mix of them.

    Raises:
        ValueError: A slot is past the end of the cache. On a GPU, see `spotweld.check`.
    """
    scale_tensors, scale_numbers = cache_scales(k_scale, v_scale)
    _write((k, v, slots, k_cache, v_cache, *scale_tensors), scale_numbers, True)
    return k_cache, v_cache
