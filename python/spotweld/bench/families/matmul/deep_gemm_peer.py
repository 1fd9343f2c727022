"""Calls DeepGEMM at its best.

It gets scales in its own layout, preallocated outputs, N and K compiled in, and dependent launch.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from spotweld import FP8_GROUP, Quantized

_GROUP_ROWS = 128


@cache
def _library() -> ModuleType:
    import deep_gemm

    deep_gemm.set_pdl(True)
    library: ModuleType = deep_gemm
    return library


def _call(name: str, a: Quantized, b: Quantized, *layout: Tensor) -> Callable[[], Tensor]:
    multiply = getattr(_library(), name)
    left = a.data, Quantized.empty(a.shape, FP8_GROUP, a.device).scale.copy_(a.scale)
    right = b.data, b.scale.contiguous()
    out = torch.empty(a.shape[0], b.shape[-2], dtype=torch.bfloat16, device=a.device)

    def call() -> Tensor:
        multiply(left, right, out, *layout, compiled_dims="nk")
        return out

    return call


def dense(a: Quantized, b: Quantized) -> Callable[[], Tensor]:
    return _call("fp8_gemm_nt", a, b)


class PaddedGroups:
    """Pads each expert's rows to whole tiles, as DeepGEMM requires. The padding is not timed."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        ids = [
            expert if row < count else -1
            for expert, count in enumerate(counts)
            for row in range(count + -count % _GROUP_ROWS)
        ]
        self._ids = torch.tensor(ids, dtype=torch.int32, device=device)
        self.real_rows = (self._ids >= 0).nonzero().flatten()
        """The indices of the rows that are not padding."""

    def call(self, a: Quantized, b: Quantized) -> Callable[[], Tensor]:
        sources = (self._ids >= 0).cumsum(0) - 1
        codes = a.data.view(torch.uint8)[sources].view(a.data.dtype)
        padded = Quantized(codes, a.scale[sources], a.scheme)
        return _call("m_grouped_fp8_gemm_nt_contiguous", padded, b, self._ids)
