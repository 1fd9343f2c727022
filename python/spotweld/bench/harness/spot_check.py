"""Verifies a sample of an output's rows, where an FP64 reference for all of them is too slow."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from spotweld.bench.harness.timing import Call

_CHECKED_ROWS = 32


def checked_rows(rows: int, device: torch.device) -> Tensor:
    """Returns evenly spaced row indices, which include the first row and the last."""
    return torch.linspace(0, rows - 1, min(rows, _CHECKED_ROWS)).long().to(device)


def spot_check(calls: Mapping[str, Sequence[Call]], rows: Tensor, exact: Tensor) -> None:
    """Raises unless the first call of each implementation gives `exact` in those rows."""
    for name, (call, *_) in calls.items():
        error = (call()[rows] - exact).norm() / exact.norm()
        assert error < 0.01, f"{name} is off by {error:.3f}"
