"""The memory-bound operators around attention, beside a copy of as many bytes.

The heads are Qwen3-8B's, and the slots are scattered over a cache far larger than L2.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.families.attention.shapes import E4M3, PAGE_SIZE
from spotweld.bench.harness.case import OURS, Case, Function, Options, Result
from spotweld.bench.harness.memory_bound import time_memory_bound

_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_ROPE_ARGUMENTS = ("q", "k", "q_weight", "k_weight", "cos", "sin")


def _verified(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Sequence[Tensor]:
    for output, exact in zip(outputs, expected, strict=True):
        error = (output.double() - exact).norm() / exact.double().norm()
        assert error < (0.05 if output.dtype == E4M3 else 0.01), f"off by {error:.3f}"
    return outputs


def _in_two_calls(
    v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **rope: Any
) -> tuple[Tensor, Tensor]:
    q, k = spotweld.qk_norm_rope(**rope)
    spotweld.write_kv_cache(k, v, k_cache, v_cache, slots)
    return q, k


@dataclass(frozen=True)
class CacheWrite:
    tokens: int
    cache_dtype: torch.dtype
    with_rope: bool
    pages: int = 8192

    def __str__(self) -> str:
        operator = "qk_norm_rope_and_cache" if self.with_rope else "write_kv_cache"
        return f"{operator}, {self.tokens} tokens" + ", FP8 cache" * (self.cache_dtype == E4M3)

    def _inputs(self, device: torch.device) -> dict[str, Any]:
        random = partial(torch.randn, dtype=torch.bfloat16, device=device)
        inputs = {name: random(self.tokens, _KV_HEADS, _HEAD_DIM) for name in ("k", "v")}
        inputs["slots"] = torch.randperm(self.pages * PAGE_SIZE, device=device)[: self.tokens]
        if self.with_rope:
            cos, sin = spotweld.precompute_rope_embeddings(self.tokens, _HEAD_DIM, device=device)
            inputs |= {name: random(_HEAD_DIM) for name in ("q_weight", "k_weight")}
            inputs |= {"q": random(self.tokens, _HEADS, _HEAD_DIM), "cos": cos, "sin": sin}
        return inputs

    def _verify(
        self, caches: Tensor, function: Function, inputs: dict[str, Any]
    ) -> Sequence[Tensor]:
        """Returns all that the call wrote."""
        entries = caches.view(torch.uint8).flatten(1, 2).zero_()
        returned = function(**inputs)
        written = list(entries[:, inputs["slots"]].view(self.cache_dtype))
        expected = [inputs["k"], inputs["v"]]
        if self.with_rope:
            q, k = reference.qk_norm_rope(*(inputs[name] for name in _ROPE_ARGUMENTS))
            written, expected = [*returned, *written], [q, k, k, inputs["v"]]
        return _verified(written, expected)

    def run(self, device: torch.device) -> Result:
        shape = (2, self.pages, PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        k_cache, v_cache = caches = torch.empty(shape, dtype=self.cache_dtype, device=device)
        functions: dict[str, Function] = {OURS: spotweld.write_kv_cache}
        if self.with_rope:
            functions = {OURS: spotweld.qk_norm_rope_and_cache, "two calls": _in_two_calls}
        bound = {n: partial(f, k_cache=k_cache, v_cache=v_cache) for n, f in functions.items()}
        inputs, verify = partial(self._inputs, device), partial(self._verify, caches)
        return time_memory_bound(inputs, bound, verify, device)


def merge(tokens: int, device: torch.device) -> Result:
    def inputs() -> dict[str, Any]:
        random = partial(torch.randn, tokens, _HEADS, device=device)
        outs = {f"out_{part}": random(_HEAD_DIM, dtype=torch.bfloat16) for part in "ab"}
        return outs | {f"lse_{part}": random() for part in "ab"}

    def verify(function: Function, parts: dict[str, Any]) -> Sequence[Tensor]:
        return _verified(function(**parts), reference.merge_attention(**parts))

    return time_memory_bound(inputs, {OURS: spotweld.merge_attention}, verify, device)


def cases(options: Options) -> Iterator[Case]:
    if options.gpu is None:
        return
    table = "Attention, cache writes and merges on the GPU, µs"
    for with_rope in (False, True):
        for tokens, dtype in [(64, torch.bfloat16), (16384, torch.bfloat16), (16384, E4M3)]:
            write = CacheWrite(tokens, dtype, with_rope)
            yield Case(table, str(write), partial(write.run, options.gpu))
    for tokens in (64, 16384):
        yield Case(table, f"merge_attention, {tokens} tokens", partial(merge, tokens, options.gpu))
