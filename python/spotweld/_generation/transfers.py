"""Copies between the host and the device that do not wait for the work queued on the device."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spotweld._core.faults import raise_device_fault

HOST = torch.device("cpu")
"""Name it for every tensor on the host, as a program may have set another default device."""


def upload(values: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy of a host tensor on `device`."""
    return upload_to(torch.empty(values.shape, dtype=values.dtype, device=device), values)


def upload_to(out: Tensor, values: Tensor) -> Tensor:
    if out.is_cuda:
        values = torch.empty(values.shape, dtype=values.dtype, device=HOST, pin_memory=True).copy_(
            values
        )
    return out.copy_(values, non_blocking=True)


class Download:
    """A tensor that the work queued so far will write. Reading it waits for no later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._written = None
        if tensor.is_cuda:
            self._written = torch.cuda.current_stream(tensor.device).record_event()

    def tolist(self) -> list[Any]:
        if self._written is None:
            return self._tensor.tolist()
        self._written.synchronize()
        raise_device_fault()
        with side_stream(self._tensor.device):
            return self._tensor.tolist()


def side_stream(device: torch.device) -> AbstractContextManager[Any]:
    """A context whose work does not queue behind the model's."""
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def finish(device: torch.device) -> None:
    """As `spotweld.check`, for one stream. Waiting for all would break another thread's capture."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
        raise_device_fault()
