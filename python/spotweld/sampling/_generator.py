"""Takes the key of a draw from PyTorch's generator.

The seed is always the bits of the two floats that `torch.rand(2)` would return, and the generator
advances as that call would advance it. On a GPU the call costs a launch, so eager mode computes the
seed on the host from the generator's state. The launch remains in two cases:

- In a CUDA graph, because PyTorch offers only its own kernels the state of each replay.
- While Python has other threads. Reading and then setting the offset is not atomic, so it could
  undo the advance of an operator that another thread runs, which would then repeat its numbers.
"""

import ctypes
import sys
import threading
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling

from spotweld._core import native
from spotweld._core.compiled import define_opaque
from spotweld._core.dispatch import (
    Scalars,
    Tensors,
    as_int64,
    constant_when_compiled,
    is_capturing,
    is_recorded,
    require_tensor,
)

_OFFSET_PER_DRAW = 4
"""How far `torch.rand(2)` advances a CUDA generator's offset."""

_generator_seed = native.export("generator_seed")
_lock = threading.Lock()
"""For a caller whose thread entered Python after another caller had counted the threads."""


def next_key(operator: str, logits: Tensor, generator: Generator | None) -> tuple[Tensors, Scalars]:
    """Returns the tensors and the numbers of a seed and an offset, and advances the generator."""
    device = require_tensor(operator, "logits", logits).device
    if generator is not None and (
        not isinstance(generator, Generator) or generator.device.type != device.type
    ):
        actual = generator.device if isinstance(generator, Generator) else type(generator).__name__
        raise ValueError(f"{operator}: generator must be a Generator on {device}, got {actual}")
    if _launches_now(logits) and _is_only_thread():
        source = torch.cuda.default_generators[device.index] if generator is None else generator
        return (None, None), (_computed_seed(source), 0)
    return (_launched_seed(device, generator), None), (0, 0)


def _is_only_thread() -> bool:
    """`threading` does not count the threads of a program that embeds Python, but frames do."""
    return len(sys._current_frames()) == 1


def _launches_now(logits: Tensor) -> bool:
    """Whether the call runs on a GPU, with nothing recording it to be run again."""
    if is_recorded() or not logits.is_cuda or type(logits) is not Tensor:
        return False
    return not is_capturing(logits)


def _computed_seed(generator: Generator) -> int:
    with _lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _OFFSET_PER_DRAW)
    key: int = _generator_seed(as_int64(seed), as_int64(offset))
    return key


def _launched_seed(device: torch.device, generator: Generator | None) -> Tensor:
    # Two floats give at least 48 random bits, and take 0.5 µs less than `randint` on an H100.
    if generator is not None and is_compiling():
        floats = torch.empty(2, dtype=torch.float32, device=device)
        torch.ops.spotweld.fill_from_generator(floats, _keep_generator(id(generator)))
    else:
        source: dict[str, Any] = {} if generator is None else {"generator": generator}
        floats = torch.rand(2, dtype=torch.float32, device=device, **source)
    return floats.view(torch.int64)[0]


# torch.compile can neither put a generator into a graph nor pass one to a function that it runs
# while tracing. It can guard on an object's `id`, so the graph looks the generator up by that.
_COMPILED_GENERATORS: dict[int, Generator] = {}


@constant_when_compiled
def _keep_generator(address: int) -> int:
    """Registers the generator whose `id` is `address`.

    This runs once, during tracing, while the frame that is being compiled keeps the generator
    alive.
    """
    _COMPILED_GENERATORS[address] = ctypes.cast(address, ctypes.py_object).value
    return address


def _fill_from_generator(out: Tensor, address: int) -> None:
    out.uniform_(generator=_COMPILED_GENERATORS[address])


define_opaque(
    "fill_from_generator",
    ["Tensor(a!) out", "int address"],
    _fill_from_generator,
    torch.Tag.cudagraph_unsafe,
)
