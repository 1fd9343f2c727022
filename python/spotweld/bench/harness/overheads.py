"""What a call costs besides GPU time: host time, memory and launches."""

import ctypes
from collections.abc import Mapping

import torch

from spotweld.bench.harness.case import OURS, Result
from spotweld.bench.harness.memory_bound import tensor_bytes
from spotweld.bench.harness.timing import Call, time_interleaved


def host_cost(calls: Mapping[str, Call], device: torch.device) -> Result:
    """Measures the wall time of eager calls whose inputs are too small to keep the GPU busy.

    Write each call as a model would, because unpacking a dict of keywords adds to the time.
    The time varies by a quarter between hosts, and its ratio to PyTorch's by a few percent.
    """
    repeated = {name: [call] * 2000 for name, call in calls.items()}
    return Result(time_interleaved(repeated, device, wall=True))


def peak_memory(call: Call, device: torch.device) -> Result:
    """Measures what a call allocates at its peak, and the size of its outputs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    outputs = call()
    peak = torch.cuda.max_memory_allocated(device) - before
    return Result({OURS: peak / 1e6, "outputs": tensor_bytes(outputs) / 1e6})


def count_launches(call: Call) -> int:
    """Counts the nodes in a CUDA graph of a call, which must be warmed up already.

    A profiler could count them too, but it may slow down the timings that follow it.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes gave error {status}")
    return count.value
