"""Counts the launches of a call, without a profiler that could slow the timings after it."""

import ctypes

import torch

from spotweld.bench._timing import Call


def launches(call: Call) -> int:
    """The nodes of a CUDA graph of the call, which has been made before."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes gave error {status}")
    return count.value
