"""How calls are timed. docs/performance.md gives the reasons."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

_ROTATION_BYTES = 300e6  # Six times an H100's L2, so that every call starts cold.
_MAX_SETS = 64
_ROUNDS = 9


def rotation_size(bytes_moved: int) -> int:
    """How many sets of inputs a case of this size takes turns with."""
    return min(_MAX_SETS, max(2, round(_ROTATION_BYTES / max(bytes_moved, 1))))


def _graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    """Captures the calls in one CUDA graph. Their outputs stay alive, so those rotate too."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs: list[Any] = [None] * len(calls)
        # A short rotation goes round again, so that launching the graph is a small part of it.
        repeats = -(-8 // len(calls))
        for _ in range(repeats):
            for index, call in enumerate(calls):
                outputs[index] = None
                outputs[index] = call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure() -> float:
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (len(outputs) * repeats)

    return measure


def _wall_timer(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    def measure() -> float:
        synchronize(device)
        start = time.perf_counter()
        for call in calls:
            call()
        synchronize(device)
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return measure


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_contenders(
    contenders: Mapping[str, Sequence[Call]],
    device: torch.device,
    *,
    wall: bool = False,
    rounds: int = _ROUNDS,
    warm_up: bool = True,
) -> dict[str, float]:
    """Median microseconds per call. The contenders take turns, so drift treats them alike.

    GPU calls are timed as CUDA graph replays, unless `wall` asks for the host's clock. Calls that
    have been made before need no `warm_up`.
    """
    timers = {}
    for name, calls in contenders.items():
        if warm_up:
            calls[0]()  # Compiles, loads and allocates whatever it needs.
        graphed = device.type == "cuda" and not wall
        timers[name] = _graph_timer(calls) if graphed else _wall_timer(calls, device)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, measure in timers.items():
            samples[name].append(measure())
    return {name: statistics.median(times) for name, times in samples.items()}


def copy_calls(bytes_moved: int, device: torch.device) -> list[Call]:
    """The hardware limit: `torch.add(a, 1, out=b)`, reading and writing that many bytes in all."""

    def one_set() -> Call:
        a = torch.randn(max(bytes_moved // 8, 1), device=device)
        b = torch.empty_like(a)
        return lambda: torch.add(a, 1, out=b)

    return [one_set() for _ in range(rotation_size(bytes_moved))]
