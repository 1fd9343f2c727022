"""What the tests in promises/ need to know about an operator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import spotweld
from arguments import clone
from helpers import assert_same_bits


@dataclass(frozen=True)
class Sizes:
    """The sizes that the tests give to an operator's `make`. The defaults count tokens."""

    usual: object = 5
    empty: object = 0
    large: object = 40
    """Large enough that the CPU kernel uses several threads."""
    dynamic: tuple = (43, 7, 21)
    """Sizes that one compiled graph must serve. The compiler ties axes that are equally long in
    the first call, so an axis that changes must then differ from all the others."""
    launched: tuple = (5,)
    """The sizes at which launches and allocations are counted."""


ROW_SHAPES = Sizes(
    usual=(2, 5, 96),
    empty=(0, 4096),
    large=(40, 1024),
    dynamic=((3, 5, 96), (6, 7, 96), (7, 9, 96)),
    launched=((2, 129, 3072), (2, 3, 77)),
)


@dataclass(frozen=True, repr=False)
class Operator:
    name: str
    function: Callable
    make: Callable
    """(size, dtype, device) -> random keyword arguments, the leading one being the input."""
    check: Callable
    """(result, **arguments): asserts that the result is the reference's."""
    sizes: Sizes = Sizes()
    into: Callable = lambda buffers: {"out": buffers}
    """Buffers like the result -> the keyword arguments that write to them."""
    updates: tuple[str, ...] = ()
    """Arguments, such as a cache, that it writes and returns. It then takes no other buffers."""
    numbers: str = ""
    """The names of the numeric arguments that may change between compiled calls."""
    launches: Callable = lambda size: 1
    """How many kernels a call launches on a GPU."""
    takes_scratch: bool = False
    takes_quant: bool = False
    reorders_sums_on: tuple[str, ...] = ()
    """The kinds of device where other strides or alignment may change the order of its sums."""
    uses_amx: bool = False

    def __call__(self, arguments, buffers=None):
        return self.function(**arguments, **({} if buffers is None else self.into(buffers)))

    def example(self, device, dtype=torch.bfloat16):
        return self.make(self.sizes.usual, dtype, device)

    def expected(self, arguments):
        """The result of a plain call, which leaves `arguments` as they are."""
        return self(arguments | {name: clone(arguments[name]) for name in self.updates})

    def inputs(self, arguments):
        """The arguments that it only reads."""
        return {name: value for name, value in arguments.items() if name not in self.updates}

    def assert_layout_changes_nothing(self, arguments, result, expected):
        """`result` came from a call with other strides or alignment than `expected` did."""
        if next(iter(arguments.values())).device.type in self.reorders_sums_on:
            self.check(result, **arguments)
        else:
            assert_same_bits(result, expected)

    def __repr__(self):
        return self.name


@dataclass(frozen=True, repr=False)
class RowOperator(Operator):
    """Its `make` takes the shape of the input, of any rank and width."""

    sizes: Sizes = ROW_SHAPES
    replaces: tuple[str, ...] = ()
    """Arguments that any of the outputs may be."""
    has_heads: bool = False
    """It takes q and k, whose rows are heads, and each output may be only its own input."""
    draws: bool = False
    """It has one result for each row, and each option is a tensor with an element for each."""
    spans_rows: bool = False
    """Several rows share a scale."""
    is_matmul: bool = False
    """Its rows are as wide as the weight is high. Above 16 rows, the order of its sums may depend
    on the batch."""

    @property
    def two_results(self):
        return len(self.replaces) == 2 and self.function is not spotweld.gated_residual

    def in_place(self, arguments, backward=False):
        """The buffers that make a call write over its inputs."""
        names = self.replaces[::-1] if backward and not self.has_heads else self.replaces
        buffers = tuple(arguments[name] for name in names)
        return buffers if self.two_results else buffers[0]
