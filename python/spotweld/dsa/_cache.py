"""A DSA layer's paged memory. docs/dsa_block.md gives its stored format."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class _Pages(NamedTuple):
    latents: Tensor
    keys: Tensor
    pools: Tensor


class Cache(_Pages):
    """One layer's paged memory, as a named tuple. To copy or move a page, do so in all three.

    `_asdict()` gives it as tensors, for safetensors, and `Cache(**tensors)` takes those.

    Attributes:
        latents: `[pages, page_size, entry]`, as `latent_write` takes it.
        keys, pools: As `index_write` takes them, in the layer's dtype.
        scale: The `cache_scale` of the layer that wrote the latents, or None if none has. It is no
            part of the tuple. A layer with another one refuses the cache.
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
        """Other latents do not inherit the scale."""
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
