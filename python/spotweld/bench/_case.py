"""What a benchmark is made of, and what it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from spotweld.bench._timing import Call, copy_calls, rotation_size, time_contenders

OURS = "spotweld"
COPY = "copy"
READ = "read only"
PEERS = ("eager", "torch.compile", "flashinfer", "deep_gemm")
HOST_TABLE = "Host cost of an eager call, µs"
MEMORY_TABLE = "Peak memory of a call, MB"


@dataclass
class Result:
    values: dict[str, float]
    """By contender, in the unit of the case's table. Less is better."""
    bytes_moved: int | None = None
    notes: list[str] = field(default_factory=list)
    flops: int | None = None
    """Of a call that arithmetic limits, and not memory."""
    speedups_over: list[str] = field(default_factory=list)
    """Contenders that each get a column of speed-ups, in place of the one over the best peer."""
    shares_of: list[str] = field(default_factory=list)
    """Contenders that each get a column with Spotweld's value as a share of theirs."""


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


def left_out(peer: str, error: Exception) -> str:
    """The note for a peer that is wrong or cannot run."""
    return f"{peer} left out: {(str(error) or repr(error)).splitlines()[0]}"


def race(
    make_inputs: Callable[[], dict[str, Any]],
    contenders: Mapping[str, Callable[..., Any]],
    verify: Callable[[Callable[..., Any], dict[str, Any]], Any],
    device: torch.device,
    reads: int = 1,
) -> Result:
    """Times a memory-bound operator, its peers and a copy of as many bytes as it must move.

    `verify(function, inputs)` calls the function, and returns its output or raises AssertionError.
    A peer that is wrong or cannot run is left out with a note; for Spotweld that is an error.
    `reads` is how often the operator has to read its inputs.
    """
    first = make_inputs()
    bytes_moved = reads * _bytes_in(first) + _bytes_in(verify(contenders[OURS], first))
    sets = [first, *(make_inputs() for _ in range(rotation_size(bytes_moved) - 1))]
    calls = {COPY: copy_calls(bytes_moved, device)}
    notes = []
    for name, function in contenders.items():
        if name != OURS:
            try:
                verify(function, first)
            except Exception as error:
                notes.append(left_out(name, error))
                continue
        calls[name] = [partial(function, **inputs) for inputs in sets]
    return Result(time_contenders(calls, device), bytes_moved, notes)


def _bytes_in(tree: Any) -> int:
    return sum(t.nbytes for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor))


def host_cost(calls: Mapping[str, Call], device: torch.device) -> Result:
    """Wall time of eager calls. Spell them as a model does: a dict of keywords costs extra."""
    repeated = {name: [call] * 2000 for name, call in calls.items()}
    return Result(time_contenders(repeated, device, wall=True))


def peak_memory(call: Call, device: torch.device) -> Result:
    """What a call allocates at its peak, beside the size of its outputs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    outputs = call()
    peak = torch.cuda.max_memory_allocated(device) - before
    return Result({OURS: peak / 1e6, "outputs": _bytes_in(outputs) / 1e6})
