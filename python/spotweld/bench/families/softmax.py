"""Softmax, over attention scores and over vocabularies."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import spotweld
from spotweld import reference
from spotweld.bench.harness.case import Case, Options
from spotweld.bench.harness.row_operator import Implementations, Problem, Random, cases_of


def _in_pytorch(x: Tensor, dim: int, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        x = torch.where(mask, x, -torch.inf) if mask.dtype == torch.bool else x + mask
    return torch.softmax(x, dim)


_IMPLEMENTATIONS = Implementations(spotweld.softmax, reference.softmax, _in_pytorch)


def _problem(
    *shape: int, dim: int = -1, mask: str = "", dtype: torch.dtype = torch.bfloat16
) -> Problem:
    """All heads share one mask, if there is any."""

    def inputs(random: Random) -> dict[str, Any]:
        matrix = random(shape[-2:]) if mask else None
        keep = matrix > 0 if matrix is not None and mask == "bool" else matrix
        return {"x": random(shape), "dim": dim, "mask": keep}

    details = [" x ".join(map(str, shape)), f"dim {dim}" * (dim != -1), mask and f"{mask} mask"]
    rows = torch.Size(shape).numel() // shape[dim]
    return Problem(
        ", ".join(filter(None, ["softmax", *details])), rows, inputs, _IMPLEMENTATIONS, dtype
    )


def cases(options: Options) -> Iterator[Case]:
    shapes = [(1, 4096), (64, 4096), (1, 50257), (1, 131072), (8, 128256), (64, 151936)]
    shapes += [
        (524288, 128),
        (2048, 4096),
        (16384, 4096),
        (2048, 50257),
        (1024, 131072),
        (512, 151936),
        (256, 262208),
    ]
    on_gpu = [_problem(*shape) for shape in shapes]
    on_gpu += [_problem(256, 151936, dtype=torch.float32), _problem(64, 1024, 1024, dim=1)]
    on_gpu += [_problem(64, 1024, 1024, mask=mask) for mask in ("bool", "additive")]
    on_cpu = [_problem(1024, 4096, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    on_cpu += [
        _problem(32, 131072),
        _problem(16, 512, 512, dim=1),
        _problem(16, 512, 512, mask="bool"),
    ]
    yield from cases_of("Softmax", on_gpu, on_cpu, options)
