"""vLLM's CUDA kernels, as peers of the row operators."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@cache
def vllm_kernels() -> Any:
    """Returns `torch.ops._C`. Importing vLLM would also patch torch.compile, which is a peer."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("vLLM is not installed")
    library = Path(spec.origin).with_name("_C_stable_libtorch.abi3.so")
    torch.ops.load_library(library)
    return torch.ops._C


def call_gated(kernel: str, x: Tensor) -> Tensor:
    """Runs a gated activation, whose output is half as wide as `x`."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    getattr(vllm_kernels(), kernel)(out, x)
    return out
