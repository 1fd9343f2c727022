"""Verifies several implementations of attention on one shape, and times them in turns."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from spotweld.bench.families.attention.shapes import Qkv, Shape
from spotweld.bench.harness.case import READ, Function
from spotweld.bench.harness.limits import read_calls
from spotweld.bench.harness.memory_bound import tensor_bytes
from spotweld.bench.harness.peers import left_out
from spotweld.bench.harness.spot_check import checked_rows
from spotweld.bench.harness.timing import ROUNDS, Call, rotation_size, time_interleaved

_TOLERANCE = 0.01
_FP8_TOLERANCE = 0.2
_LONG_FLOPS = 2e12
"""From this much work on, one round keeps an H100 busy for tens of milliseconds."""
_LONG_ROUNDS = 3


def _exact(shape: Shape, inputs: Qkv, rows: Tensor) -> Tensor:
    """Computes these queries of each sequence in FP64. The reference cannot pick queries."""
    q = inputs.q[:, rows].double().unflatten(2, (shape.kv_heads, -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q, inputs.k.double()) * shape.qk_dim**-0.5
    if shape.causal:
        positions = rows[:, None] + shape.keys - shape.queries
        scores.masked_fill_(torch.arange(shape.keys, device=rows.device) > positions, -math.inf)
    return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), inputs.v.double()).flatten(2)


class Comparison:
    """Implementations that must all give the attention of `inputs`, in whatever form they take it.

    Each gets its own copies of its tensors, so none finds in L2 what another has left there.
    """

    def __init__(self, shape: Shape, inputs: Qkv) -> None:
        self.inputs = inputs
        self.notes: list[str] = []
        self._shape, self._device = shape, inputs.q.device
        self._rows = checked_rows(shape.queries, self._device)
        self._exact = _exact(shape, inputs, self._rows)
        self._settings: dict[str, dict[str, list[Call]]] = {}

    def add(self, name: str, function: Function, inputs: Qkv, *, fp8: bool = False) -> None:
        """Adds a form of Spotweld, which must be right. `fp8` says that it multiplies in 8 bits."""
        self._verify(name, function(*inputs), fp8)
        self._settings[name] = {"": [partial(function, *copy) for copy in self._rotation(inputs)]}

    def add_peer(
        self, name: str, settings: Mapping[str, Function], inputs: Qkv, *, fp8: bool = False
    ) -> None:
        """Adds a peer, whose fastest setting counts. One that fails is left out with a note."""
        sets = self._rotation(inputs)
        for setting, function in settings.items():
            try:
                self._verify(name, function(*inputs), fp8)
            except Exception as error:
                self.notes.append(left_out(f"{name} with {setting}", error))
            else:
                calls: list[Call] = [partial(function, *copy) for copy in sets]
                self._settings.setdefault(name, {})[setting] = calls

    def add_read_limit(self, size: int) -> None:
        """Adds a kernel that only reads this many bytes."""
        random = partial(torch.randn, size // 4, device=self._device)
        self._settings[READ], notes = read_calls([random() for _ in range(rotation_size(size))])
        self.notes += notes

    def times(self) -> dict[str, float]:
        """Returns the µs of each implementation, and notes the setting that each peer ran with."""
        calls = {
            f"{name} {setting}": rotation
            for name, settings in self._settings.items()
            for setting, rotation in settings.items()
        }
        rounds = _LONG_ROUNDS if self._shape.flops >= _LONG_FLOPS else ROUNDS
        measured = time_interleaved(calls, self._device, rounds=rounds)
        times = {}
        for name, settings in self._settings.items():
            times[name], best = min((measured[f"{name} {each}"], each) for each in settings)
            if best and name != READ:
                self.notes.append(f"{name} ran with {best}")
        return times

    def _rotation(self, inputs: Qkv) -> list[Qkv]:
        """A prefill on the CPU is compute-bound, so it needs no rotation."""
        if self._device.type == "cpu" and self._shape.queries > 1:
            return [inputs]
        copies = rotation_size(tensor_bytes(inputs))
        return [Qkv(*(x.clone() for x in inputs)) for _ in range(copies)]

    def _verify(self, name: str, output: Tensor, fp8: bool) -> None:
        """Judges each query alone, as the first causal ones are far larger than the rest."""
        actual = output.reshape(self._shape.batch, self._shape.queries, -1)[:, self._rows]
        errors = (actual - self._exact).norm(dim=-1) / self._exact.norm(dim=-1)
        worst = errors.max()
        assert worst < (_FP8_TOLERANCE if fp8 else _TOLERANCE), f"{name} is off by {worst:.3f}"
        note = f"{name} has a relative error of {errors.mean():.1%}"
        if fp8 and note not in self.notes:
            self.notes.append(note)
