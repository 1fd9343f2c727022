"""Swaps a module's class in place, and decides when a fusion may bypass a module.

Swapping the class changes `forward`, and keeps the module's parameters, hooks and place in the
model. A fusion bypasses a module only if no hook, wrapper or patch would be skipped with it. Those
can come and go, so fusions ask on every call.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from spotweld._patching.known import unknown_code
from spotweld.nn._hooks import is_observed, is_wrapped

_OUTPUT_RECORDER = "transformers.utils.output_capturing"


def has_hub_kernels(module: Any) -> bool:
    """Whether `kernelize` has replaced a helper function, such as RoPE, for this module."""
    helpers = module.__dict__.get("_kernel_funcs")
    return helpers is not None and any(map(is_wrapped, helpers.values()))


def is_fusable(module: Any, kind: Any) -> bool:
    """Whether the module is a `kind` whose work a fusion may do, without calling it."""
    if not isinstance(module, kind) or is_observed(module):
        return False
    return unknown_code(type(module)) is None


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether a hook or a wrapper that we do not know sees the module's calls.

    One call with `output_hidden_states` installs transformers' recording hooks permanently. They
    read only a module's output, and only in such a call, so they do not count.
    """
    if not is_observed(module):
        return False
    if module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks:
        return True
    owners = [getattr(hook, "__module__", None) for hook in module._forward_hooks.values()]
    return is_wrapped(module) or any(owner != _OUTPUT_RECORDER for owner in owners)


def takes_quantized(module: nn.Module) -> bool:
    """Whether the module's input may be quantized, because only code that we know would see it."""
    if has_foreign_hooks(module):
        return False
    return unknown_code(type(module)) is None and not has_hub_kernels(module)


def is_noop_dropout(dropout: Any) -> bool:
    return is_fusable(dropout, nn.Dropout) and (not dropout.training or dropout.p == 0)


def _inner_forwards(module: nn.Module) -> Iterator[Callable[[Any], None]]:
    """A setter for each place where a library's wrapper keeps the `forward` that it wrapped."""

    def is_inner(value: object) -> bool:
        bound = getattr(value, "__self__", None) is module
        return bound and getattr(value, "__func__", None) is type(module).forward

    # Hugging Face's accelerate keeps it in the module, and diffusers in its registry of hooks.
    for holder in (module, *getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())):
        for name in ("_old_forward", "original_forward", "forward"):
            if is_inner(forward := vars(holder).get(name)):
                yield partial(setattr, holder, name)
            for cell in _tensor_parallel_cells(forward):
                if is_inner(cell.cell_contents):
                    yield partial(setattr, cell, "cell_contents")


def _tensor_parallel_cells(forward: Any) -> tuple[CellType, ...]:
    """The cells of transformers' tensor-parallel wrapper. A user's closure is never rewritten."""
    if getattr(forward, "__module__", None) != "transformers.distributed.tensor_parallel":
        return ()
    return getattr(forward, "__closure__", None) or ()


def keeps_stock_forward(module: nn.Module) -> bool:
    """Whether an unknown wrapper would keep calling the old `forward` after a class swap."""
    return is_wrapped(module) and not any(_inner_forwards(module))


def swap_class(module: nn.Module, replacement: type) -> None:
    """Changes the module's class, and points the known wrappers at the new `forward`."""
    if not is_wrapped(module):
        module.__dict__.pop("forward", None)
    setters = list(_inner_forwards(module))
    module.__class__ = replacement
    for setter in setters:
        setter(type(module).forward.__get__(module))
