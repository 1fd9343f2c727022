"""Installs guards on the methods of other libraries that could corrupt a quantized model.

A quantized layer cannot make these checks itself: it cannot reach the model that holds it, and a
stock model that loads its state dict has no such layer. So a guard wraps a method of the library's
class. Calls that involve no quantized weight pass through unchanged.
"""

import sys
from functools import cache, wraps
from inspect import getattr_static
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from spotweld.nn import _adapters
from spotweld.nn._checkpoints import (
    Method,
    guard_diffusers_load,
    guard_distributed_load,
    guard_load_state_dict,
    guard_save_pretrained,
    guard_transformers_load,
    is_quantized,
)
from spotweld.nn._weight import QuantizedWeight


def install_guards(*_: object) -> None:
    """Guards the libraries imported so far. It runs again whenever a parameter is registered."""
    if torch.compiler.is_compiling():
        return
    for module, kind, name, guard in _GUARDS:
        _install(getattr(sys.modules.get(module), kind, None), name, guard)
    if base := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None):
        _guard_adapters(base)


def _install(owner: Any, name: str, guard: Method) -> None:
    method = None if owner is None else getattr(owner, name, None)
    if method is not None and not hasattr(method, "_spotweld_guard"):
        is_of_class = isinstance(getattr_static(owner, name), classmethod)
        function = method.__func__ if is_of_class else method
        guarded = wraps(function)(guard(function))
        vars(guarded)["_spotweld_guard"] = True
        setattr(owner, name, classmethod(guarded) if is_of_class else guarded)


@cache
def _guard_adapters(kind: Any) -> None:
    """Each kind of PEFT adapter has its own methods to merge and unmerge."""
    if "merge" in vars(kind):
        _install(kind, "merge", _adapters.guard_merge)
    if "unmerge" in vars(kind):
        _install(kind, "unmerge", _adapters.guard_unmerge)
    for subclass in kind.__subclasses__():
        _guard_adapters(subclass)


def require_fusable(attention: Any) -> None:
    """Raises if diffusers would concatenate quantized projections into one plain layer."""
    is_fused = getattr(attention, "fused_projections", False)
    if not is_fused and any(map(is_quantized, attention.modules())):
        raise ValueError(
            "fuse_qkv_projections: the projections must not be FP8, as their scales would be lost. "
            "Call it before spotweld.accelerate."
        )


def _guard_fuse_projections(fuse: Method) -> Method:
    """Checks every attention module first, so that a refusal leaves the model unchanged."""

    def checked(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for module in model.modules():
            if getattr(module, "_supports_qkv_fusion", False):
                require_fusable(module)
        return fuse(model, *arguments, **keywords)

    return checked


def _guard_disk_offload(initialize: Method) -> Method:
    """Makes diffusers offload the codes to disk, since safetensors takes only plain tensors."""

    def __init__(group: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialize(group, *arguments, **keywords)
        for tensor, key in list(getattr(group, "tensor_to_key", {}).items()):
            if isinstance(tensor, QuantizedWeight):
                del group.tensor_to_key[tensor]
                group.tensor_to_key[tensor.codes], group.key_to_tensor[key] = key, tensor.codes

    return __init__


# Each row is a Python module, the class or submodule in it, the method to wrap, and its guard.
_GUARDS = (
    ("torch.nn", "Module", "_load_from_state_dict", guard_load_state_dict),
    ("torch.distributed.checkpoint", "FileSystemReader", "read_data", guard_distributed_load),
    (
        "transformers.modeling_utils",
        "PreTrainedModel",
        "_adjust_missing_and_unexpected_keys",
        guard_transformers_load,
    ),
    (
        "diffusers.models.modeling_utils",
        "ModelMixin",
        "_load_pretrained_model",
        guard_diffusers_load,
    ),
    (
        "diffusers.models.attention",
        "AttentionMixin",
        "fuse_qkv_projections",
        _guard_fuse_projections,
    ),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", guard_save_pretrained),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", guard_save_pretrained),
    ("diffusers.hooks.group_offloading", "ModuleGroup", "__init__", _guard_disk_offload),
    ("peft.tuners.tuners_utils", "BaseTuner", "unmerge_adapter", _adapters.guard_unmerge_of_codes),
    ("peft.tuners.lora", "dora", "dequantize_module_weight", _adapters.guard_dora_read),
)

install_guards()
register_module_parameter_registration_hook(install_guards)
