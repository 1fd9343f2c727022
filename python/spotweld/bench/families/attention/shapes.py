"""The shapes that attention is timed at, and the inputs of each.

A shape is named batch x queries, heads/KV heads x head size. The name gives the number of keys and
the size of the values only where they differ from those of the queries.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
PAGE_SIZE = 16


class Qkv(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor

    def to(self, dtype: torch.dtype) -> "Qkv":
        return Qkv(*(x.to(dtype) for x in self))


@dataclass(frozen=True)
class Shape:
    """A batch of sequences of one length."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    qk_dim: int = 128
    v_dim: int = 128
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        keys = "" if self.keys == self.queries else f" over {self.keys} keys"
        v_dim = "" if self.v_dim == self.qk_dim else f"/{self.v_dim}"
        parts = [
            f"{self.batch} x {self.queries}{keys}",
            f"{self.heads}/{self.kv_heads} x {self.qk_dim}{v_dim}",
            "causal" if self.is_masked else "",
            "" if self.dtype == torch.bfloat16 else str(self.dtype).removeprefix("torch."),
        ]
        return ", ".join(filter(None, parts))

    @property
    def is_masked(self) -> bool:
        """A single query is the last token of its sequence, so it sees every key."""
        return self.causal and self.queries > 1

    @property
    def flops(self) -> int:
        """A causal mask counts as halving the work, as is the custom."""
        unmasked = 2 * self.batch * self.heads * self.queries * self.keys
        return unmasked * (self.qk_dim + self.v_dim) // (2 if self.is_masked else 1)

    def inputs(self, device: torch.device) -> Qkv:
        """Returns random tensors of `[batch, tokens, heads, head size]`."""

        def random(*sizes: int) -> Tensor:
            return torch.randn(self.batch, *sizes, dtype=self.dtype, device=device)

        return Qkv(
            random(self.queries, self.heads, self.qk_dim),
            random(self.keys, self.kv_heads, self.qk_dim),
            random(self.keys, self.kv_heads, self.v_dim),
        )

    def offsets(self, tokens: int, device: torch.device) -> Tensor:
        """Returns the `cu_seqlens` of the batch, with this many tokens in each sequence."""
        return tokens * torch.arange(self.batch + 1, dtype=torch.int32, device=device)

    def key_lengths(self, device: torch.device) -> Tensor:
        return torch.full((self.batch,), self.keys, dtype=torch.int32, device=device)


def packed(inputs: Qkv) -> Qkv:
    """Returns views that have the sequences end to end."""
    return Qkv(*(x.flatten(0, 1) for x in inputs))


def paged(inputs: Qkv, cache_dtype: torch.dtype) -> tuple[Qkv, Tensor]:
    """Returns packed queries with a cache of shuffled pages, and the cache's block table."""
    q, *keys_and_values = packed(inputs)
    k, v = (x.unflatten(0, (-1, PAGE_SIZE)) for x in keys_and_values)
    order = torch.randperm(len(k), device=k.device)
    block_table = order.argsort().int().view(len(inputs.k), -1)
    return Qkv(q, k[order].to(cache_dtype), v[order].to(cache_dtype)), block_table


def decode(batch: int, keys: int) -> Shape:
    """One token for each sequence, at the heads of Llama 3.1 8B and Qwen3-8B."""
    return Shape(batch, 1, keys, 32, 8, causal=True)


PREFILL = [
    Shape(8, 512, 512, 32, 8, causal=True),
    Shape(1, 4096, 4096, 32, 8, causal=True),
    Shape(1, 32768, 32768, 32, 8, causal=True),
    Shape(1, 8192, 8192, 64, 8, 64, 64, causal=True),  # gpt-oss
    Shape(1, 8192, 8192, 16, 8, 256, 256, causal=True),  # Gemma
    Shape(1, 4608, 4608, 24, 24),  # FLUX.1
    Shape(1, 27280, 27280, 24, 24),  # Wan 2.2 5B
]
OTHER_PREFILL = [
    Shape(1, 8192, 8192, 16, 16, 192, 128, causal=True),  # One GPU's eighth of DeepSeek-V3's heads
    Shape(1, 27280, 512, 24, 24),  # The cross-attention of Wan 2.2 5B
]
DECODE = [
    *(decode(1, keys) for keys in (1024, 8192, 32768)),
    *(decode(16, keys) for keys in (1024, 8192)),
    *(decode(64, keys) for keys in (1024, 4096)),
]
CPU_PREFILL = [Shape(1, 1024, 1024, 16, 4, causal=True), Shape(1, 1024, 1024, 12, 12, 64, 64)]
CPU_DECODE = [decode(1, 8192), decode(16, 1024)]
