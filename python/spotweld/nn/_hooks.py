"""Detects the hooks and wrappers that a fusion would bypass if it did not call a module."""

import sys
from functools import cache
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from spotweld._core.dispatch import constant_when_compiled

_DEFAULT_KERNELS = {
    f"kernels-community/{name}" for name in ("activation", "liger-kernels", "rotary")
}
"""The Hub kernels that transformers' `from_pretrained` puts into a model on a GPU, unasked."""


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance overrides its class's `forward`.

    Libraries remove a wrapper by storing the class's bound method, which does not count. Nor does
    one of transformers' default kernels, which computes what the class does.
    """
    if (forward := module.__dict__.get("forward")) is None:
        return False
    if not isinstance(forward, MethodType):
        return True
    function = forward.__func__
    return function is not type(module).forward and not _is_default_kernel(function)


@constant_when_compiled
def _is_default_kernel(function: Any) -> bool:
    return _is_default_package(getattr(function, "__globals__", {}).get("__name__", ""))


@cache
def _is_default_package(name: str) -> bool:
    return any(
        kernel.module.__name__ == name.partition(".")[0]
        and getattr(kernel.repo_info, "repo_id", None) in _DEFAULT_KERNELS
        for kernel in getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    )


def is_observed(module: nn.Module) -> bool:
    """Whether a call of the module would run anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or ("forward" in module.__dict__ and is_wrapped(module))
    )
