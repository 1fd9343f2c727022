"""Guards the few places in other libraries where the weight alone cannot keep a model right.

A layer cannot reach the model that holds it, which may even be built later. So the guards wrap
methods of the libraries' classes, once a quantized layer exists. They pass any other model through.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from spotweld.nn import _distributed, _stored
from spotweld.nn._codes import Codes, refuse_values
from spotweld.nn._weight import QuantizedWeight

Method = Callable[..., Any]


def install_guards() -> None:
    """In the libraries that have been imported."""
    for module, kind, name, guard in _GUARDS:
        owner = getattr(sys.modules.get(module), kind, None)
        method = None if owner is None else getattr(owner, name, None)
        if method is not None and not hasattr(method, "_spotweld_guard"):
            guarded = wraps(method)(guard(method))
            vars(guarded)["_spotweld_guard"] = True
            setattr(owner, name, guarded)


def _refusing_codes(save: Method) -> Method:
    def save_pretrained(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _require_loadable(model)
        return save(model, *arguments, **keywords)

    return save_pretrained


def _require_loadable(model: Any) -> None:
    """Raises unless `from_pretrained` would give back each quantized layer of the model."""
    # With an adapter of its own loaded, a transformers model saves nothing but that.
    if getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "get_adapter_state_dict"):
        return
    has_config = getattr(getattr(model, "config", None), "quantization_config", None) is not None
    for name, layer in model.named_modules():
        if hasattr(type(layer), "quantized_weight") and not (has_config and _is_as_loaded(layer)):
            raise ValueError(
                f"save_pretrained: {name} must not be quantized by spotweld, as from_pretrained "
                "would take its FP8 codes for weights. Save the model before quantizing, or save "
                "its state_dict() and load that into a model accelerated in the same way."
            )


def _is_as_loaded(layer: Any) -> bool:
    """Whether it was a checkpoint's FP8 layer, and computes as the model's config describes."""
    if not hasattr(layer, "activation_scheme"):  # transformers' layer leaves these two behind.
        return False
    return bool(
        layer.scheme.block == tuple(layer.block_size or (0, 0))
        and layer.input_scheme == _stored.default_input_scheme(layer.scheme)
        and (layer.activation_scale is not None) == (layer.activation_scheme == "static")
    )


def _offloading_codes(initialize: Method) -> Method:
    """diffusers offloads a group to disk through safetensors, which takes only plain tensors."""

    def __init__(group: Any, /, *arguments: Any, **keywords: Any) -> None:
        initialize(group, *arguments, **keywords)
        for tensor, key in list(getattr(group, "tensor_to_key", {}).items()):
            if isinstance(tensor, QuantizedWeight):
                del group.tensor_to_key[tensor]
                group.tensor_to_key[tensor.codes], group.key_to_tensor[key] = key, tensor.codes

    return __init__


def _refusing_beforehand(unmerge: Method) -> Method:
    """PEFT forgets that an adapter was merged before it writes the weight, which may raise."""

    def checked(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for adapter in module.modules():
            if getattr(adapter, "merged_adapters", None):
                weight = getattr(adapter.get_base_layer(), "weight", None)
                if isinstance(_distributed.local(weight), Codes):
                    refuse_values("unmerging an adapter")
        return unmerge(module, *arguments, **keywords)

    return checked


_GUARDS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _refusing_codes),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _refusing_codes),
    ("diffusers.hooks.group_offloading", "ModuleGroup", "__init__", _offloading_codes),
    ("peft.tuners.tuners_utils", "BaseTuner", "unmerge_adapter", _refusing_beforehand),
    ("peft.tuners.lora.layer", "Linear", "unmerge", _refusing_beforehand),
)
