"""Whether anything would notice that a fusion skipped the call of a module."""

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


def is_wrapped(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own. Removing a wrapper leaves the class's."""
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
