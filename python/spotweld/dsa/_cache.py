"""The paged cache of a DSA layer."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class _Pages(NamedTuple):
    latents: Tensor
    keys: Tensor
    pools: Tensor


class Cache(_Pages):
    """One layer's cache: a named tuple of three tensors that have the same pages.

    Make one with `Layer.new_cache`. To copy or move a page, do so in all three tensors. A sequence
    has no other state than its pages and its length, so you can cut it back, fork it or resume it
    at any position. GLM-5.3-Flash in BF16 takes 1088 bytes for each token.

    Copies, pickles, `torch.save` and pytree maps keep `scale`. For safetensors, save
    `cache._asdict()` and load with `Cache(**tensors)`.

    Attributes:
        latents: `[pages, page_size, entry]`, as uint8, in any layout of `latent_write`.
        keys: `[pages, page_size, 2 * D]`, in the layer's dtype. Each token has its normalized index
            key and then its gate.
        pools: `[pages, page_size / pool_size, D]`, in the layer's dtype: the key of each complete
            pool.
        scale: The `cache_scale` of the layer that first wrote the cache, or None before that. A
            layer with another `cache_scale` refuses the cache. This is not a field of the tuple.
    """

    __module__ = "spotweld.dsa"

    scale: float | None = None

    def __new__(
        cls, latents: Tensor, keys: Tensor, pools: Tensor, scale: float | Tensor | None = None
    ) -> Self:
        self = super().__new__(cls, latents, keys, pools)
        if scale is not None:
            self.scale = float(scale)
        return self

    def _asdict(self) -> dict[str, Any]:
        if self.scale is None:
            return super()._asdict()
        return super()._asdict() | {"scale": torch.tensor(self.scale, dtype=torch.float64)}

    def _replace(self, **changes: Any) -> Self:
        """Drops the scale if the latents are replaced, since it describes the old ones."""
        scale = None if "latents" in changes else self.scale
        fields: dict[str, Any] = super()._asdict() | {"scale": scale} | changes
        return type(self)(**fields)


pytree.register_pytree_node(
    Cache,
    lambda cache: (list(cache), cache.scale),
    lambda parts, scale: Cache(*parts, scale),  # type: ignore[call-arg]
    serialized_type_name="spotweld.dsa.Cache",
    flatten_with_keys_fn=lambda cache: (
        [(pytree.GetAttrKey(name), getattr(cache, name)) for name in cache._fields],
        cache.scale,
    ),
)
torch.serialization.add_safe_globals([Cache])
