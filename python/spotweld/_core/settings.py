"""A layer's settings as a tensor, for state dicts and safetensors: the bytes of a JSON object."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from spotweld._core.dispatch import is_capturing

_LENGTH = 512
"""Spaces pad the text to this, for the loaders that read into the tensors of a state dict."""

_is_checked = ContextVar("is_checked", default=False)


def to_tensor(settings: Mapping[str, Any]) -> Tensor:
    text = json.dumps(settings, default=lambda number: number.item())  # NumPy's have item().
    return torch.tensor(list(text.ljust(_LENGTH).encode()), dtype=torch.uint8, device="cpu")


def from_tensor(operator: str, name: str, tensor: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(bytes(tensor.to(torch.uint8).tolist())))
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"{operator}: {name} must be the tensor that state_dict() gave, got another value"
        ) from error


class BakedSettings(torch.nn.Module):
    """A module with settings that a CUDA graph keeps as they were when it was captured."""

    _is_captured = False

    def _require_unchanged(self, operator: str, name: str, ours: object, loaded: object) -> None:
        if self._is_captured and loaded != ours:
            raise ValueError(
                f"{operator}: {name} must be {ours}, as it is in a CUDA graph of the layer, got "
                f"{loaded}. Load with assign=True, and capture the graph again."
            )

    def __getstate__(self) -> dict[str, Any]:
        """No graph has captured a copy."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_is_captured", None)
        return state


@contextmanager
def checked_graph() -> Iterator[None]:
    """Around the capture of a graph whose owner compares the settings before it replays."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def note_capture(x: Tensor, *layers: BakedSettings) -> None:
    """Call it with a tensor on the device where the layers are about to run."""
    if is_capturing(x) and not _is_checked.get():
        for layer in layers:
            layer._is_captured = True
