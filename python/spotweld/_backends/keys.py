"""Which keys each query of a batch sees, in the forms that our operators take.

A model makes one of these for a forward pass, and all its layers attend through it. In `attend`,
`q` and the result are `[B, queries, heads, D]`. `k` and `v` are `[B, heads, keys, D]`, as in
transformers' caches. The options are those of `attention`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from spotweld._core.dispatch import is_capturing
from spotweld.fmha import attention, paged_attention

Window = tuple[int, int] | None


@dataclass
class Keys(ABC):
    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...

    def to(self, device: torch.device) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self, **{n: x.to(device) for n, x in values.items() if isinstance(x, Tensor)}
        )


@dataclass
class KeyRange(Keys):
    """Each sequence has one run of real keys, from its start up to its end."""

    causal: bool = False
    window: Window = None
    starts: Tensor | None = None
    ends: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return attention(
            q,
            k.transpose(1, 2),
            v.transpose(1, 2),
            causal=self.causal,
            window=self.window,
            key_starts=self.starts,
            key_lengths=self.ends,
            **options,
        )


@dataclass
class PackedKeys(Keys):
    """The rows of the batch, laid end to end, are cut into sequences at these offsets."""

    causal: bool
    window: Window
    query_offsets: Tensor
    key_offsets: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return attention(
            q.flatten(0, 1),
            k.transpose(1, 2).flatten(0, 1),
            v.transpose(1, 2).flatten(0, 1),
            causal=self.causal,
            window=self.window,
            cu_seqlens_q=self.query_offsets,
            cu_seqlens_k=self.key_offsets,
            **options,
        ).unflatten(0, q.shape[:2])


@dataclass
class GatheredKeys(Keys):
    """Padding may be anywhere, so the real keys and values are first copied side by side.

    If a query's position matters, the real queries are copied too, to the end of their row. That
    aligns them with the last real keys. A padding query then gets the result of a real one.
    """

    causal: bool
    window: Window
    key_places: Tensor
    key_counts: Tensor
    query_places: Tensor | None = None
    result_places: Tensor | None = None

    @classmethod
    def of(
        cls,
        real_keys: Tensor,
        real_queries: Tensor | None = None,
        causal: bool = False,
        window: Window = None,
    ) -> Self:
        """`real_keys` is a boolean `[B, keys]`, and `real_queries` a boolean `[B, queries]`."""
        ranks = real_keys.cumsum(1)
        keys = (_places(ranks).clamp(max=ranks.shape[1] - 1), ranks[:, -1])
        if real_queries is None:
            return cls(causal, window, *keys)
        ranks = real_queries.cumsum(1) + (~real_queries).sum(1, keepdim=True)
        return cls(causal, window, *keys, _places(ranks), (ranks - 1).clamp(min=0))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        attended = attention(
            _take(q, self.query_places),
            _take(k.transpose(1, 2), self.key_places),
            _take(v.transpose(1, 2), self.key_places),
            causal=self.causal,
            window=self.window,
            key_lengths=self.key_counts,
            **options,
        )
        return _take(attended, self.result_places)


@dataclass
class ListedKeys(Keys):
    """Each sequence has one query, which sees any of the keys.

    The cache is read in place, as pages of one token. So nothing is copied or waited for.
    """

    places: Tensor
    counts: Tensor

    def __post_init__(self) -> None:
        self._block_tables: dict[int, Tensor] = {}

    @classmethod
    def of(cls, seen: Tensor) -> Self:
        """`seen` is a boolean `[B, keys]`."""
        ranks = seen.cumsum(1)
        return cls(_places(ranks), ranks[:, -1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        options.pop("precision", None)  # It only concerns long runs of queries.
        table = self._block_table(k.shape[1])
        q, k, v = q.squeeze(1), _pages(k), _pages(v)
        return paged_attention(q, k, v, table, self.counts, **options).unsqueeze(1)

    def _block_table(self, kv_heads: int) -> Tensor:
        if not is_compiling() and kv_heads in self._block_tables:
            return self._block_tables[kv_heads]
        batch, tokens = self.places.shape
        rows = torch.arange(batch, device=self.places.device).unsqueeze(1)
        table = self.places + rows * (kv_heads * tokens)
        if not is_compiling():
            self._block_tables[kv_heads] = table
        return table


def can_read(x: Tensor) -> bool:
    """Whether the host may read the values. The compiler and a CUDA graph do not have them yet."""
    return not is_compiling() and type(x) is Tensor and not (x.is_meta or is_capturing(x))


def first_run(real: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the end of the true values in each row, supposing that they are adjacent."""
    ranks = real.cumsum(1)
    starts = (ranks == 0).sum(1)
    return starts, starts + ranks[:, -1]


def _places(ranks: Tensor) -> Tensor:
    """Where each row's running count first reaches 1, 2 and so on, or else the row's length."""
    wanted = torch.arange(1, ranks.shape[1] + 1, device=ranks.device)
    return torch.searchsorted(ranks, wanted.expand_as(ranks).contiguous())


def _take(x: Tensor, places: Tensor | None) -> Tensor:
    if places is None:
        return x
    return x[torch.arange(x.shape[0], device=x.device).unsqueeze(1), places]


def _pages(x: Tensor) -> Tensor:
    """A view in which token `t` of sequence `b` is page `b * heads * tokens + t`."""
    batch, heads, tokens, width = x.shape
    pages = ((batch - 1) * heads + 1) * tokens
    return x.contiguous().as_strided((pages, 1, heads, width), (width, width, tokens * width, 1))
