"""What a benchmark is made of, and what it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from spotweld.bench._timing import copy_calls, rotation_size, time_contenders

OURS = "spotweld"
COPY = "copy"
PEERS = ("eager", "torch.compile", "flashinfer")


@dataclass
class Result:
    values: dict[str, float]
    """By contender, in the unit of the case's table. Less is better."""
    bytes_moved: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Case:
    table: str
    """The title of the table that it is a row of, which ends with the unit."""
    name: str
    run: Callable[[], Result]


@dataclass(frozen=True)
class Options:
    peers: tuple[str, ...]
    """Those that were asked for and are installed."""
    gpu: torch.device | None


def compile_statically(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` at its best: one graph, specialized to the shapes of the first call."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def race(
    make_inputs: Callable[[], dict[str, Any]],
    contenders: Mapping[str, Callable[..., Any]],
    verify: Callable[[str, Any, dict[str, Any]], None],
    device: torch.device,
) -> Result:
    """Times a memory-bound operator, its peers and a copy of as many bytes as it must move.

    `verify(name, output, inputs)` raises AssertionError for a wrong result. A peer that is wrong or
    cannot run is left out with a note; for Spotweld that is an error.
    """
    first = make_inputs()
    output = contenders[OURS](**first)
    verify(OURS, output, first)
    tensors = [t for t in pytree.tree_leaves([first, output]) if isinstance(t, torch.Tensor)]
    result = Result({}, sum(t.nbytes for t in {id(t): t for t in tensors}.values()))
    assert result.bytes_moved is not None
    del output, tensors

    sets = [first, *(make_inputs() for _ in range(rotation_size(result.bytes_moved) - 1))]
    calls = {COPY: copy_calls(result.bytes_moved, device)}
    for name, function in contenders.items():
        if name != OURS:
            try:
                verify(name, function(**first), first)
            except Exception as error:
                result.notes.append(
                    f"{name} left out: {(str(error) or repr(error)).splitlines()[0]}"
                )
                continue
        calls[name] = [partial(function, **inputs) for inputs in sets]
    result.values = time_contenders(calls, device)
    return result
