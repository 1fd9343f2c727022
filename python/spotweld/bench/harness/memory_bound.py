"""Verifies and times an operator that memory bandwidth limits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from spotweld.bench.harness.case import COPY, OURS, Function, Result
from spotweld.bench.harness.limits import copy_calls
from spotweld.bench.harness.peers import left_out
from spotweld.bench.harness.timing import rotation_size, time_interleaved


def tensor_bytes(tree: Any) -> int:
    return sum(t.nbytes for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor))


def time_memory_bound(
    make_inputs: Callable[[], dict[str, Any]],
    functions: Mapping[str, Function],
    verify: Callable[[Function, dict[str, Any]], Any],
    device: torch.device,
    reads: int = 1,
) -> Result:
    """Times the operator, its peers, and a copy of as many bytes as the operator must move.

    `verify(function, inputs)` calls the function, and returns its output or raises AssertionError.
    A peer that is wrong or cannot run is left out with a note. For Spotweld that is an error.
    The bytes moved count each output once, and each input `reads` times.
    """
    first = make_inputs()
    bytes_moved = reads * tensor_bytes(first) + tensor_bytes(verify(functions[OURS], first))
    sets = [first, *(make_inputs() for _ in range(rotation_size(bytes_moved) - 1))]
    calls = {COPY: copy_calls(bytes_moved, device)}
    notes = []
    for name, function in functions.items():
        if name != OURS:
            try:
                verify(function, first)
            except Exception as error:
                notes.append(left_out(name, error))
                continue
        calls[name] = [partial(function, **inputs) for inputs in sets]
    return Result(time_interleaved(calls, device), bytes_moved, notes)
