"""Captures CUDA graphs while the GPU, and the program's other threads, go on working.

`torch.cuda.graph` is not used, because it waits for the GPU and empties the allocator's cache.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from spotweld._core.settings import checked_graph

Step = Callable[[], Tensor]

generator_lock = threading.Lock()
"""Held during a capture, which borrows the device's generator. Hold it to draw from that."""


class Recorder:
    """Captures graphs that share their scratch memory, so they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        # Other code rarely takes its streams from PyTorch's pool of urgent ones.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._generator = torch.cuda.default_generators[device.index]
        self._device = device
        self._latest: torch.cuda.CUDAGraph | None = None
        """Keeps the scratch memory for the next graph, after the others are dropped."""

    def capture(self, step: Step) -> Step:
        """Records `step` without running it. The result replays it, always into the same tensor."""
        try:
            graph, result = self._record(step)
        except torch.OutOfMemoryError:  # The allocator cannot free its cache during a capture.
            with generator_lock:  # Nor during another thread's.
                torch.cuda.empty_cache()
            graph, result = self._record(step)
        self._latest = graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _record(self, step: Step) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._latest is None else self._latest.pool()
        with generator_lock, torch.cuda.stream(self._stream), checked_graph():
            try:
                self._begin(graph, pool)
                return graph, step()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    self._end(graph, pool)

    def _begin(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        """A capture bars every thread from the generator's state, so it gets a spare one."""
        state = self._generator.graphsafe_get_state()
        try:
            self._generator.graphsafe_set_state(torch.Generator(self._device))
            graph.capture_begin(pool, capture_error_mode="relaxed")
        finally:
            self._generator.graphsafe_set_state(state)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # PyTorch leaves the allocator in the capture that failed.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            self._latest = None
            raise


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None
