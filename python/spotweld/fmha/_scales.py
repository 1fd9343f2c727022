"""The scales of an FP8 cache, as the bindings take them."""

from torch import Tensor

CacheScale = float | Tensor | None


def cache_scales(
    k_scale: CacheScale, v_scale: CacheScale
) -> tuple[tuple[Tensor | None, Tensor | None], tuple[float, float]]:
    """Returns the two tensors and the two numbers of a binding's `KvCache`.

    A number goes to the kernel by value, so it needs no copy to the device.
    """
    k_tensor, k_number = _tensor_or_number(k_scale)
    v_tensor, v_number = _tensor_or_number(v_scale)
    return (k_tensor, v_tensor), (k_number, v_number)


def _tensor_or_number(scale: CacheScale) -> tuple[Tensor | None, float]:
    if scale is None:
        return None, 1.0
    return (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
