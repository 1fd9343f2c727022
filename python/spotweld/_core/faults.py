"""Raises the faults that kernels on a GPU have reported."""

import torch

from spotweld._core import native

_raise_device_fault = native.export("raise_device_fault")


def check() -> None:
    """Waits for the GPUs, and raises if a kernel has met a bad value inside a tensor.

    That is a slot, position, page, offset or expert id out of range, or a sampler's row with no
    token to draw. On the CPU the operator itself raises. On a GPU any later operator call raises
    it too, so this is for where none follows, as after the replay of a CUDA graph.

    Raises:
        ValueError: The first fault since the last one that was raised. It names the operator.
    """
    if not torch.cuda.is_initialized():
        return
    for gpu in range(torch.cuda.device_count()):
        # Waiting for an unused GPU would start it up.
        if torch._C._cuda_hasPrimaryContext(gpu):  # type: ignore[attr-defined]
            torch.cuda.synchronize(gpu)
    _raise_device_fault()
