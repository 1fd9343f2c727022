"""Guards that keep other libraries from saving or loading FP8 codes as plain weights."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module

from spotweld._core.scheme import FP8_DTYPES
from spotweld.nn import _distributed, _stored
from spotweld.nn._stored import SCALE
from spotweld.nn._weight import QuantizedWeight

Method = Callable[..., Any]


def is_quantized(layer: object) -> bool:
    return hasattr(type(layer), "quantized_weight")


def guard_save_pretrained(save: Method) -> Method:
    def save_pretrained(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _require_loadable(model)
        return save(model, *arguments, **keywords)

    return save_pretrained


def _require_loadable(model: Any) -> None:
    """Raises unless `from_pretrained` would give back each quantized layer of the model."""
    # A transformers model that has loaded an adapter saves only the adapter.
    if getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "get_adapter_state_dict"):
        return
    has_config = getattr(getattr(model, "config", None), "quantization_config", None) is not None
    for name, layer in model.named_modules():
        if is_quantized(layer) and not (has_config and _is_as_loaded(layer)):
            raise ValueError(
                f"save_pretrained: {name} must not be quantized by spotweld, as from_pretrained "
                "would take its FP8 codes for weights. Save the model before quantizing, or save "
                "its state_dict() and load that into a model accelerated in the same way."
            )


def _is_as_loaded(layer: Any) -> bool:
    """Whether the layer came from an FP8 checkpoint and still matches the model's config."""
    # `activation_scheme` and `block_size` remain from transformers' FP8Linear.
    if not hasattr(layer, "activation_scheme"):
        return False
    return bool(
        layer.scheme.block == tuple(layer.block_size or (0, 0))
        and layer.input_scheme == _stored.default_input_scheme(layer.scheme)
        and (layer.activation_scale is not None) == (layer.activation_scheme == "static")
    )


def guard_load_state_dict(load: Method) -> Method:
    """Stops a plain layer from casting FP8 codes to weights, as it would with `strict=False`."""

    def _load_from_state_dict(
        layer: Any, /, state_dict: Any, prefix: str, *rest: Any, **keywords: Any
    ) -> Any:
        given, own = state_dict.get(f"{prefix}weight"), layer._parameters.get("weight")
        has_scales = hasattr(given, _stored.NEEDS_SCALES) or prefix + SCALE in state_dict
        is_plain = has_scales and not hasattr(layer, SCALE) and getattr(own, "itemsize", 1) > 1
        if is_plain and isinstance(given, Tensor) and _may_be_codes(given):
            errors = keywords["error_msgs"] if "error_msgs" in keywords else rest[-1]
            return errors.append(_lost_scales("load_state_dict", prefix))
        return load(layer, state_dict, prefix, *rest, **keywords)

    return _load_from_state_dict


def guard_distributed_load(read: Method) -> Method:
    """Stops torch.distributed.checkpoint from casting FP8 codes and skipping their scales."""

    def read_data(reader: Any, /, plan: Any, planner: Any) -> Any:
        stored = getattr(getattr(planner, "metadata", None), "state_dict_metadata", {})
        wanted = getattr(planner, "state_dict", {})
        unread = [key for key in stored if key.endswith(SCALE) and key not in wanted]
        for prefix in (key.removesuffix(SCALE) for key in unread):
            key = f"{prefix}weight"
            is_plain = key in stored and getattr(wanted.get(key), "itemsize", 1) > 1
            if is_plain and stored[key].properties.dtype in FP8_DTYPES:
                raise ValueError(_lost_scales("load", prefix))
        return read(reader, plan, planner)

    return read_data


# The next two guards wrap private methods, whose arguments and results may change in any release.
# They must never break the loading of other models, so they pass on whatever they do not recognize.


def guard_transformers_load(adjust: Method) -> Method:
    def checked(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()):
            _require_no_lost_scales(model, getattr(argument, "unexpected_keys", ()))
        return adjust(model, *arguments, **keywords)

    return checked


def guard_diffusers_load(load: Method) -> Method:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        match result := load(*arguments, **keywords):
            case (Module() as model, _, list(unexpected_keys), *_):
                _require_no_lost_scales(model, map(str, unexpected_keys))
        return result

    return checked


def _require_no_lost_scales(model: Any, unused_keys: Iterable[str]) -> None:
    """Raises if `from_pretrained` loaded codes without their scales, which it would only log."""
    base = f"{getattr(model, 'base_model_prefix', '')}."
    scales = {key.removeprefix(base) for key in unused_keys if key.endswith(SCALE)}
    for name, weight in model.named_parameters() if scales else ():
        if f"{name.removeprefix(base)}_scale_inv" in scales and _may_be_codes(weight):
            raise ValueError(_lost_scales("from_pretrained", name.removesuffix("weight")))


def _may_be_codes(weight: Tensor) -> bool:
    """Whether the weight is not all zeros, and each of its values is an FP8 number.

    Scales alone prove nothing, because a checkpoint that was dequantized may still list them.
    """
    weight = _distributed.local(weight.detach())
    if weight.is_meta or weight.itemsize == 1:
        return True
    if isinstance(weight, QuantizedWeight) or not weight.any():
        return False
    return any(weight.to(dtype).to(weight.dtype).equal(weight) for dtype in FP8_DTYPES)


def _lost_scales(operator: str, prefix: str) -> str:
    return (
        f"{operator}: {prefix}weight must be values for a plain layer, got FP8 codes with a "
        f"{SCALE}. Quantize the model as the saved one was, and then call load_state_dict."
    )
