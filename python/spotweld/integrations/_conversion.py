"""Turns a model's linear layers into `QuantizedLinear`s, in place, so that their hooks stay."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from spotweld._core.dispatch import is_distributed
from spotweld._core.scheme import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, PRESETS, Scheme
from spotweld._patching.modules import keeps_stock_forward, swap_class
from spotweld.nn import QuantizedLinear, _distributed
from spotweld.quant import Quantized

_WEIGHT_SCHEMES = {FP8_GROUP: FP8_BLOCK, FP8_ROW: FP8_ROW}
_SETTINGS = ("in_features", "out_features", "scheme", "input_scheme", "dtype")

Conversion = Callable[[], None]


def weight_scheme(quant: object) -> Scheme | None:
    if quant is None:
        return None
    if not isinstance(quant, Scheme) or quant not in _WEIGHT_SCHEMES:
        got = PRESETS.get(quant, quant) if isinstance(quant, Scheme) else repr(quant)
        raise ValueError(f"accelerate: quant must be None, FP8_GROUP or FP8_ROW, got {got}")
    return _WEIGHT_SCHEMES[quant]


def is_from_checkpoint(layer: Any) -> bool:
    """Whether the layer is transformers' `FP8Linear`, and was not dequantized as it was loaded."""
    kind = type(layer)
    is_fp8_linear = kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.")
    return is_fp8_linear and layer.weight.itemsize == 1


def plan_adoption(name: str, layer: Any, ancestors: list[nn.Module]) -> Conversion:
    """Checks that an FP8 checkpoint's layer can keep its codes, and returns the conversion.

    `ancestors` are the modules that hold the layer, from the root down to its block.
    """
    _require_convertible(name, layer, ancestors)
    scheme = FP8_TENSOR if layer.block_size is None else replace(FP8_BLOCK, block=layer.block_size)
    scheme = replace(scheme, scale_dtype=layer.weight_scale_inv.dtype)
    _require_whole_blocks(name, layer.weight, scheme)
    # An FP8 layer does not record its compute dtype, so take that of the block's norms.
    dtype = next(p.dtype for key, p in ancestors[-1].named_parameters() if "norm" in key)

    def adopted() -> QuantizedLinear:
        weight = Quantized(layer.weight, layer.weight_scale_inv, scheme)
        with _inference_mode_of(layer):
            quantized = QuantizedLinear.from_quantized(weight, layer.bias, dtype=dtype)
            quantized.activation_scale = layer.activation_scale
        return quantized

    adopted()  # A dry run, which copies nothing, raises any error before the model is changed.
    return lambda: _convert_in_place(layer, adopted())


def plan_quantization(
    name: str, layer: Any, ancestors: list[nn.Module], scheme: Scheme
) -> Conversion:
    """Checks that the layer can be quantized, and returns the conversion."""
    _require_convertible(name, layer, ancestors)
    if not isinstance(layer, nn.Linear) and type(layer).__name__ != "Conv1D":
        _refuse(name, "a linear layer's", f"a {type(layer).__name__}. Put the layer in skip")
    weight = layer.weight
    if weight.is_meta:
        _refuse(
            name, "loaded", "one on the meta device. Call accelerate before enabling offloading"
        )
    if type(weight) is not nn.Parameter and not is_distributed(weight):
        _refuse(name, "a plain parameter", f"a {type(weight).__name__}. Put the layer in skip")
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        _refuse(name, "float32, float16 or bfloat16", str(weight.dtype))
    with _inference_mode_of(layer):
        _require_whole_blocks(name, _matrix(layer), scheme)

    def convert() -> None:
        with _inference_mode_of(layer):
            matrix = _matrix(layer)
            codes = _distributed.quantize_weight(matrix, scheme)
            _convert_in_place(
                layer, QuantizedLinear.from_quantized(codes, layer.bias, dtype=matrix.dtype)
            )
        vars(layer).pop("activation_scheme", None)  # It no longer matches a checkpoint.
        _update_adapter_layout(layer, ancestors[-1])

    return convert


def _update_adapter_layout(layer: nn.Module, block: Any) -> None:
    """PEFT records that a `Conv1D` weight is `[in, out]`, but a quantized one is `[out, in]`."""
    for adapter in block.modules():
        if hasattr(adapter, "get_base_layer") and adapter.get_base_layer() is layer:
            for module in adapter.modules():
                if "fan_in_fan_out" in vars(module):
                    vars(module)["fan_in_fan_out"] = False


def _inference_mode_of(layer: Any) -> torch.inference_mode:
    """The weight's own mode. Views of an ordinary DTensor fail in inference mode."""
    return torch.inference_mode(layer.weight.is_inference())


def _matrix(layer: Any) -> Any:
    """The weight as `[out_features, in_features]`."""
    return layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().t()


def _require_whole_blocks(name: str, weight: torch.Tensor, scheme: Scheme) -> None:
    shard = _distributed.shard_shape(where := f"accelerate: {name}", weight)
    _distributed.require_whole_blocks(where, shard, weight.shape, scheme)


def _require_convertible(name: str, layer: nn.Module, ancestors: list[nn.Module]) -> None:
    for module in (
        *ancestors,
        layer,
    ):  # Group offloading keeps lists of the parameters that it found.
        if "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                f"accelerate: {name} must not be offloaded to become FP8, got group offloading. "
                "Call accelerate before enabling offloading."
            )
    if getattr(layer, "_is_fsdp_managed_module", False):  # FSDP would put the old weight back.
        raise ValueError(
            f"accelerate: {name} must not be under FSDP to become FP8, got a layer that is. "
            "Call accelerate before fully_shard."
        )
    if keeps_stock_forward(layer):
        raise ValueError(
            f"accelerate: {name} must have its class's forward to become FP8, got a wrapper that "
            "would go on calling the stock code. Call accelerate first, or put the layer in skip."
        )


def _refuse(name: str, wanted: str, got: str) -> NoReturn:
    raise ValueError(f"accelerate: {name}.weight must be {wanted} to be quantized, got {got}.")


def _convert_in_place(layer: Any, quantized: QuantizedLinear) -> None:
    vars(layer).update({name: getattr(quantized, name) for name in _SETTINGS})
    for name in quantized._buffers:  # A checkpoint's layer has its scales as parameters.
        layer._parameters.pop(name, None)
    layer._parameters.update(quantized._parameters)
    layer._buffers.update(quantized._buffers)
    swap_class(layer, QuantizedLinear)
    layer._set_weight(quantized.weight, quantized.weight_scale_inv)
