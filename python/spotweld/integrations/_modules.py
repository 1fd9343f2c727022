"""Changes what a module runs, without changing what it is to the code around it.

A module's class is swapped for one with another `forward`. Its parameters, hooks and place in the
model stay as they were. A fusion skips the call of a module only while nobody could tell.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import CellType
from typing import Any

from torch import nn

from spotweld.integrations._known import objection_to
from spotweld.nn._hooks import is_observed, is_wrapped


@dataclass(frozen=True)
class Family:
    """What `accelerate` replaces in one architecture. Each mapping is from stock class to ours."""

    name: str
    blocks: Mapping[type, type]
    parts: Mapping[type, type]
    """For the modules inside a block, and the ends."""
    linears: tuple[str, ...]
    """Their paths from the block. Those that it lacks are passed over."""
    ends: tuple[str, ...] = ()
    """The names of what else is replaced, in the modules above the blocks."""
    finish: Callable[[Any], None] = field(default=lambda block: None)
    """The last step for each block."""


def has_hub_kernels(module: Any) -> bool:
    """Whether `kernelize` has replaced a helper function, such as RoPE, for this module."""
    helpers = module.__dict__.get("_kernel_funcs")
    return helpers is not None and any(map(is_wrapped, helpers.values()))


def is_direct(module: Any, kind: Any) -> bool:
    """Whether a fusion may do the module's work in its stead, or hand it a quantized input."""
    if not isinstance(module, kind) or is_observed(module):
        return False
    return objection_to(type(module)) is None


def is_idle(dropout: Any) -> bool:
    return is_direct(dropout, nn.Dropout) and (not dropout.training or dropout.p == 0)


def _inner_forwards(module: nn.Module) -> Iterator[Callable[[Any], None]]:
    """A setter for each place where a library's wrapper keeps the `forward` that it wrapped."""

    def is_inner(value: object) -> bool:
        bound = getattr(value, "__self__", None) is module
        return bound and getattr(value, "__func__", None) is type(module).forward

    # Accelerate keeps it in the module, and diffusers in its registry of hooks.
    for holder in (module, *getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())):
        for name in ("_old_forward", "original_forward", "forward"):
            if is_inner(forward := vars(holder).get(name)):
                yield partial(setattr, holder, name)
            for cell in _tensor_parallel_cells(forward):
                if is_inner(cell.cell_contents):
                    yield partial(setattr, cell, "cell_contents")


def _tensor_parallel_cells(forward: Any) -> tuple[CellType, ...]:
    """transformers' wrapper is a closure. One of the user's own is not ours to rewrite."""
    if getattr(forward, "__module__", None) != "transformers.distributed.tensor_parallel":
        return ()
    return getattr(forward, "__closure__", None) or ()


def keeps_stock_forward(module: nn.Module) -> bool:
    """Whether a wrapper that we cannot see into would go on calling the code of today's class."""
    return is_wrapped(module) and not any(_inner_forwards(module))


def swap_class(module: nn.Module, replacement: type) -> None:
    if not is_wrapped(module):
        module.__dict__.pop("forward", None)
    setters = list(_inner_forwards(module))
    module.__class__ = replacement
    for setter in setters:
        setter(type(module).forward.__get__(module))
