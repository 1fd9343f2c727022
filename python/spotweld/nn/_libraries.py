"""Guards the few places in other libraries where the weight alone cannot keep a model right.

A layer cannot reach the model that holds it, and a stock model that loads its state dict has no
layer of ours. So the guards wrap methods of the libraries' classes. Other calls pass through.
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
    casting_no_codes,
    checking_diffusers_keys,
    checking_transformers_keys,
    is_quantized,
    reading_no_codes,
    refusing_codes,
)
from spotweld.nn._weight import QuantizedWeight


def install_guards(*_: object) -> None:
    """In the libraries that have been imported. It runs again whenever a model is built."""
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
        _install(kind, "merge", _adapters.keeping_the_weight)
    if "unmerge" in vars(kind):
        _install(kind, "unmerge", _adapters.restoring_the_weight)
    for subclass in kind.__subclasses__():
        _guard_adapters(subclass)


def require_fusable(attention: Any) -> None:
    """diffusers would make one plain layer of an attention's quantized projections."""
    is_fused = getattr(attention, "fused_projections", False)
    if not is_fused and any(map(is_quantized, attention.modules())):
        raise ValueError(
            "fuse_qkv_projections: the projections must not be FP8, as their scales would be lost. "
            "Call it before spotweld.accelerate."
        )


def _fusing_all_or_none(fuse: Method) -> Method:
    def checked(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for module in model.modules():
            if getattr(module, "_supports_qkv_fusion", False):
                require_fusable(module)
        return fuse(model, *arguments, **keywords)

    return checked


def _offloading_codes(initialize: Method) -> Method:
    """diffusers offloads a group to disk through safetensors, which takes only plain tensors."""

    def __init__(group: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialize(group, *arguments, **keywords)
        for tensor, key in list(getattr(group, "tensor_to_key", {}).items()):
            if isinstance(tensor, QuantizedWeight):
                del group.tensor_to_key[tensor]
                group.tensor_to_key[tensor.codes], group.key_to_tensor[key] = key, tensor.codes

    return __init__


_GUARDS = (
    ("torch.nn", "Module", "_load_from_state_dict", casting_no_codes),
    ("torch.distributed.checkpoint", "FileSystemReader", "read_data", reading_no_codes),
    (
        "transformers.modeling_utils",
        "PreTrainedModel",
        "_adjust_missing_and_unexpected_keys",
        checking_transformers_keys,
    ),
    (
        "diffusers.models.modeling_utils",
        "ModelMixin",
        "_load_pretrained_model",
        checking_diffusers_keys,
    ),
    ("diffusers.models.attention", "AttentionMixin", "fuse_qkv_projections", _fusing_all_or_none),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", refusing_codes),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", refusing_codes),
    ("diffusers.hooks.group_offloading", "ModuleGroup", "__init__", _offloading_codes),
    ("peft.tuners.tuners_utils", "BaseTuner", "unmerge_adapter", _adapters.refusing_beforehand),
    ("peft.tuners.lora", "dora", "dequantize_module_weight", _adapters.giving_values),
)

install_guards()
register_module_parameter_registration_hook(install_guards)
