"""Turns a sampler's options into the arguments of a native operator, which validates them.

Each option crosses as a pair: a tensor or None, and the number that stands in for None.
"""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Generator, SymFloat, SymInt, Tensor

from spotweld._dispatch import require_tensor

_INT64_MAX = 2**63 - 1


def real(operator: str, name: str, value: object) -> tuple[Tensor | None, float]:
    if type(value) is float:
        return None, value
    if isinstance(value, Tensor):
        return value, 0.0
    if isinstance(value, (Real, SymFloat, SymInt)):
        return None, torch.sym_float(value)
    raise ValueError(f"{operator}: {name} must be a number or a tensor, got {type(value).__name__}")


def integer(operator: str, name: str, value: object) -> tuple[Tensor | None, int]:
    """One of 64 unsigned bits becomes the signed one with the same bits."""
    if type(value) is not int:
        if isinstance(value, Tensor):
            return (value.view(torch.int64) if value.dtype == torch.uint64 else value), 0
        if not isinstance(value, (Integral, SymInt)):
            kind = type(value).__name__
            raise ValueError(f"{operator}: {name} must be an integer or a tensor, got {kind}")
    number: int = value if isinstance(value, (int, SymInt)) else int(value)  # type: ignore[assignment]
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{operator}: {name} must be within 64 bits, got {number}")
    return None, number - 2**64 if number > _INT64_MAX else number


def fresh_seed(operator: str, logits: Tensor, generator: Generator | None) -> Tensor:
    """Drawn on the device by PyTorch, which also renews it on each replay of a CUDA graph."""
    device = require_tensor(operator, "logits", logits).device
    if generator is not None and (
        not isinstance(generator, Generator) or generator.device.type != device.type
    ):
        actual = generator.device if isinstance(generator, Generator) else type(generator).__name__
        raise ValueError(f"{operator}: generator must be a Generator on {device}, got {actual}")
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    # Two floats have 48 random bits or more. On an H100, `randint` takes 0.5 µs longer.
    return torch.rand(2, dtype=torch.float32, device=device, **source).view(torch.int64)[0]


def key(
    operator: str, logits: Tensor, seed: object, offset: object, generator: Generator | None
) -> tuple[tuple[Tensor | None, int], tuple[Tensor | None, int]]:
    """The seed and the offset."""
    if seed is None:
        if offset is not None:
            raise ValueError(f"{operator}: seed must be given with an offset, got None")
        return (fresh_seed(operator, logits, generator), 0), (None, 0)
    if generator is not None:
        raise ValueError(f"{operator}: generator must be None with a seed, got {generator}")
    offsets = (None, 0) if offset is None else integer(operator, "offset", offset)
    return integer(operator, "seed", seed), offsets


def one_per_row(operator: str, logits: Tensor, dtype: torch.dtype) -> Tensor:
    return require_tensor(operator, "logits", logits).new_empty(logits.shape[:-1], dtype=dtype)
