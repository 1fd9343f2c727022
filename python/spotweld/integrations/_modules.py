"""Changes what a module runs, without changing what it is to the code around it.

A module's class is swapped for one with another `forward`. Its parameters, hooks and place in the
model stay as they were. A fusion skips the call of a module only while nobody could tell.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from spotweld.integrations._known import objection_to
from spotweld.nn._hooks import is_observed, is_wrapped

_OUTPUT_RECORDER = "transformers.utils.output_capturing"


def has_hub_kernels(module: Any) -> bool:
    """Whether `kernelize` has replaced a helper function, such as RoPE, for this module."""
    helpers = module.__dict__.get("_kernel_funcs")
    return helpers is not None and any(map(is_wrapped, helpers.values()))


def is_direct(module: Any, kind: Any) -> bool:
    """Whether a fusion may do the module's work in its stead."""
    if not isinstance(module, kind) or is_observed(module):
        return False
    return objection_to(type(module)) is None


def takes_quantized(module: nn.Module) -> bool:
    """Whether only code that we know would see the input, so that it may be quantized.

    One call with `output_hidden_states` leaves transformers' hooks on a model for good. Those on an
    attention module read only its output.
    """
    if is_observed(module):
        if module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks:
            return False
        homes = [getattr(hook, "__module__", None) for hook in module._forward_hooks.values()]
        if is_wrapped(module) or any(home != _OUTPUT_RECORDER for home in homes):
            return False
    return objection_to(type(module)) is None and not has_hub_kernels(module)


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
