"""What the benchmarks of the DSA block run on: random layers, and sequences in shuffled pages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spotweld import dsa


@dataclass(frozen=True)
class BlockConfig:
    """The sizes of a block. The defaults are GLM-5.3-Flash's."""

    hidden: int = 4096
    rank: int = 1536
    latent: int = 512
    heads: int = 64
    head_dim: int = 256
    index_heads: int = 32
    index_width: int = 128
    top_k: int = 2048
    pool_size: int = 4
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16

    def layer(self, device: torch.device) -> dsa.Layer:
        def matrix(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device).mul_(shape[-1] ** -0.5)

        def near(mean: float, *shape: int) -> Tensor:
            return torch.empty(shape, device=device).normal_(mean, 0.1)

        width, all_heads = self.index_width, self.heads * self.head_dim
        return dsa.Layer(
            in_proj=matrix(self.rank + self.latent + 2 * width + self.index_heads, self.hidden),
            q_norm=near(1, self.rank),
            kv_norm=near(1, self.latent),
            key_norm_weight=near(1, width),
            key_norm_bias=near(0, width),
            ape=near(0, self.pool_size, width),
            q_proj=matrix(all_heads + self.index_heads * width, self.rank),
            key_up=matrix(self.heads, self.latent, self.head_dim),
            value_up=matrix(self.heads, self.head_dim, self.latent),
            out_proj=matrix(self.hidden, all_heads),
            top_k=self.top_k,
        )

    def inputs(self, tokens: int, device: torch.device) -> Tensor:
        return torch.randn(tokens, self.hidden, dtype=self.dtype, device=device)

    def table(self, batch: int, context: int, device: torch.device) -> Tensor:
        pages = batch * context // self.page_size
        return torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)

    def filled_cache(self, layer: dsa.Layer, pages: int) -> dsa.Cache:
        """Returns a cache of random entries, with about the variance of real ones."""
        cache = layer.new_cache(pages, self.page_size)
        values = torch.randn_like(cache.latents, dtype=self.dtype)
        cache.latents.view(torch.float8_e4m3fn).copy_(values)
        cache.keys.normal_()
        cache.pools.normal_(0, 0.65)
        return cache

    def step_bytes(self, layer: dsa.Layer, batch: int, context: int) -> int:
        """Counts what a step must read: the weights, every pool's key and the selected latents."""
        pools = context // self.pool_size * self.index_width * self.dtype.itemsize
        latents = min(context, self.top_k + context % self.pool_size) * self.latent
        return sum(weight.nbytes for weight in layer.parameters()) + batch * (pools + latents)
