"""Times calls.

A GPU kernel can take less time than Python needs to launch it, so GPU calls are captured in a CUDA
graph and its replays are timed. The calls rotate through several sets of inputs and outputs, so
that only the smallest cases find their data in L2. They run back to back, as in a model, which lets
programmatic dependent launch (PDL) overlap a kernel's first reads with the end of the one before.

Large matmuls hold the GPU at its power limit, and their times vary by up to a tenth between cards
and runs. The implementations of a case therefore alternate, so that drift affects them alike.
"""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

ROUNDS = 9
_ROTATION_BYTES = 300e6  # This is six times an H100's L2.
_MAX_SETS = 64


def rotation_size(bytes_moved: int) -> int:
    """Returns how many sets of inputs a case of this size rotates through."""
    return min(_MAX_SETS, max(2, round(_ROTATION_BYTES / max(bytes_moved, 1))))


def graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    """Captures the calls in one CUDA graph, and returns a function that gives µs per call."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Keeping the outputs alive makes them rotate through memory as the inputs do.
        outputs: list[Any] = [None] * len(calls)
        # A short rotation is repeated, so that launching the graph is a small part of the time.
        repeats = -(-8 // len(calls))
        for _ in range(repeats):
            for index, call in enumerate(calls):
                outputs[index] = None
                outputs[index] = call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure() -> float:
        graph.replay()  # This keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (len(outputs) * repeats)

    return measure


def wall_timer(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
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


def time_interleaved(
    implementations: Mapping[str, Sequence[Call]],
    device: torch.device,
    *,
    wall: bool = False,
    rounds: int = ROUNDS,
    warm_up: bool = True,
) -> dict[str, float]:
    """Returns each implementation's median µs per call. Every round times each of them once.

    GPU calls are timed as CUDA graph replays, unless `wall` asks for the host's clock. Calls that
    have already run need no `warm_up`.
    """
    timers = {}
    for name, calls in implementations.items():
        if warm_up:
            calls[0]()  # Compiling, loading and allocating happen here, before the timing.
        graphed = device.type == "cuda" and not wall
        timers[name] = graph_timer(calls) if graphed else wall_timer(calls, device)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, measure in timers.items():
            samples[name].append(measure())
    return {name: statistics.median(times) for name, times in samples.items()}


def keep_fastest(times: dict[str, float], candidates: Collection[str], name: str) -> None:
    """Replaces the times of `candidates`, if there are any, with the least of them under `name`."""
    if candidates:
        times[name] = min([times.pop(candidate) for candidate in candidates])
