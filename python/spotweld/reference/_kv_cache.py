import torch
from torch import Tensor

from spotweld._core.scheme import FP8_ROW
from spotweld.reference._fp8 import quantize
from spotweld.reference._rope import apply_rotary_pos_emb, qk_norm_rope


def _written(x: Tensor, cache: Tensor, slots: Tensor, scale: float | Tensor | None) -> Tensor:
    """A copy of the cache of the keys or of the values, with the tokens of `x` in their slots."""
    is_token = slots >= 0
    x, slots = x[is_token], slots[is_token].long()
    if cache.dtype == torch.float8_e4m3fn:
        scales = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32)
        x = quantize(x, FP8_ROW, scales.to(x.device).reshape(-1, 1).expand(*x.shape[:-1], 1)).data
    result = cache.clone(memory_format=torch.contiguous_format)
    result.view(torch.uint8).flatten(0, 1)[slots] = x.contiguous().view(torch.uint8)
    return result


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns copies of the two caches, with the bytes that `spotweld.write_kv_cache` leaves."""
    return _written(k, k_cache, slots, k_scale), _written(v, v_cache, slots, v_scale)


def qk_norm_rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    position_ids: Tensor | None = None,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`spotweld.qk_norm_rope_and_cache`, in FP64. It returns `q`, `k` and copies of the caches.

    The keys are rounded to the dtype of `v` before they are written.
    """
    rotation = cos, sin, position_ids
    if q_weight is None or k_weight is None:
        q, k = apply_rotary_pos_emb(q, k, *rotation, interleaved=interleaved)
    else:
        q, k = qk_norm_rope(
            q,
            k,
            q_weight,
            k_weight,
            *rotation,
            eps=eps,
            weight_offset=weight_offset,
            interleaved=interleaved,
        )
    caches = write_kv_cache(
        k.to(v.dtype), v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale
    )
    return q, k, *caches
