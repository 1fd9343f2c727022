"""Raises the faults that kernels on a GPU have reported."""

import torch

from spotweld._core import native

raise_device_fault = native.export("raise_device_fault")


def check() -> None:
    """Waits for the GPUs, and raises an error if a kernel has found a bad value inside a tensor.

    A bad value is a slot, position, page, offset or expert id out of range, or a row of logits with
    no token to draw. On the CPU, the operator itself raises the error. On a GPU, the next operator
    call from any thread raises it instead of running. Call `check` where no operator follows, such
    as after replaying a CUDA graph. An error that is never raised is printed at exit.

    The kernel that found the value still runs to its end, and the GPU stays usable. A row with a
    bad index becomes NaN and is not written to a cache, and a sampler gives it id 0. After bad
    offsets, no row of a grouped matmul can be trusted.

    Raises:
        ValueError: For the first bad value since the last error. The message names the operator.
    """
    if not torch.cuda.is_initialized():
        return
    for gpu in range(torch.cuda.device_count()):
        # Waiting for an unused GPU would start it up.
        if torch._C._cuda_hasPrimaryContext(gpu):  # type: ignore[attr-defined]
            torch.cuda.synchronize(gpu)
    raise_device_fault()
