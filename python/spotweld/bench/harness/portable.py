"""Makes a Hopper run the portable kernels, which other GPUs get."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spotweld._core import native


@contextmanager
def portable_path(device: torch.device) -> Iterator[None]:
    limit, before = native.export("limit_backend"), native.export("cuda_backend")(device.index)
    limit("portable")
    try:
        yield
    finally:
        limit(before)
