"""Detects the hooks and wrappers that a fusion would bypass if it did not call a module."""

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance overrides its class's `forward`.

    Libraries remove a wrapper by storing the class's bound method, which does not count.
    """
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def is_observed(module: nn.Module) -> bool:
    """Whether a call of the module would run anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or ("forward" in module.__dict__ and is_wrapped(module))
    )
