"""A family's spec, resolved into the classes that `accelerate` swaps and `report` describes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from spotweld._blocks.linears import Linear


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """What `accelerate` replaces in one architecture."""

    name: str
    blocks: Mapping[type, type]
    """From the stock class of the block to ours."""
    parts: Mapping[type, type]
    """From each other stock class to ours."""
    self_attention: str
    """The name of a block's self-attention module."""
    linears: tuple[str, ...]
    """The paths of a block's linear layers. A block may lack some."""
    absorbed: tuple[type, ...]
    """The stock classes that are not swapped, because a neighbouring fusion does their work."""
    outside_blocks: tuple[str, ...]
    """The names of the modules outside the blocks that are swapped too, such as `lm_head`."""
    finish: Callable[[nn.Module], None]
    """Runs on each block after its modules have been swapped."""

    @cached_property
    def replacements(self) -> Mapping[type, type]:
        return {nn.Linear: Linear, **self.blocks, **self.parts}


def find_linears(block: nn.Module, paths: tuple[str, ...]) -> Iterator[tuple[str, nn.Module]]:
    """Each path that the block has, with its layer. Under an adapter, that is the base layer."""
    modules = dict(block.named_modules(remove_duplicate=False))
    for path in paths:
        inner = path
        while f"{inner}.base_layer" in modules:
            inner += ".base_layer"
        if inner in modules:
            yield path, modules[inner]
