"""A block's linear layers, plain or FP8, with activations and residual adds in their epilogues.

A layer that has hooks or a wrapper, or that is not ours, is called as usual with a plain tensor.
"""

from collections.abc import Sequence
from functools import partial
from types import NoneType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import Parameter, functional

from spotweld._blocks.merged import merged
from spotweld._blocks.speed import suits_gated_kernel, suits_kernel
from spotweld._core.dispatch import is_distributed
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme
from spotweld._core.settings import note_capture
from spotweld._patching.modules import is_fusable
from spotweld._patching.replacing import replaces
from spotweld.activation import gelu
from spotweld.gemm import gated_linear, gated_scaled_mm, linear, scaled_mm
from spotweld.nn import QuantizedLinear, QuantizedWeight, _distributed
from spotweld.nn._codes import Codes
from spotweld.nn._stored import SCALE, STATIC_SCALE
from spotweld.quant import quantize

Activations = Tensor | Quantized

GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}
"""From the name of a GELU epilogue to the `approximate` argument of `gelu`."""


def _multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    has_epilogue = activation is not None or residual is not None
    if suits_kernel(x, weight, has_epilogue) and (residual is None or residual.dtype == x.dtype):
        return linear(x, weight, bias, activation=activation, residual=residual)
    y = functional.linear(x, weight, bias)
    if activation is not None:
        y = gelu(y, GELU_FORMS[activation])
    return y if residual is None else residual + y


def _multiply_any(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if type(weight) not in (Parameter, Tensor):  # Another library may have quantized it.
        return functional.linear(x, weight, bias)
    return _multiply(x, weight, bias)


class PlainLinear(nn.Module):
    """An unquantized linear layer. It runs our matmul or PyTorch's, whichever is faster."""

    weight: Tensor
    bias: Any
    is_transposed = False
    """Whether `weight` is `[in_features, out_features]`."""

    def matrix(self) -> Tensor:
        """The weight as `[out_features, in_features]`."""
        return self.weight.t() if self.is_transposed else self.weight

    def forward(self, input: Tensor) -> Tensor:
        weight = self.matrix()
        if is_distributed(weight) or is_distributed(input):
            return _distributed.linear("Linear", _multiply_any, input, weight, self.bias)
        return _multiply_any(input, weight, self.bias)


@replaces(nn.Linear)
class Linear(PlainLinear, nn.Linear):
    pass


_LAYERS = (PlainLinear, QuantizedLinear)
_WEIGHTS = (Parameter, QuantizedWeight, Codes)


def _is_fusable_linear(layer: Any) -> bool:
    """A parametrized weight or bias is missing from `_parameters`, so its layer must be called."""
    if not is_fusable(layer, _LAYERS):
        return False
    return type(layer._parameters.get("weight")) in _WEIGHTS and "bias" in layer._parameters


def _may_fuse(layers: Sequence[Any], x: Activations) -> bool:
    """A quantized `x` needs no check, because `input_scheme` has just approved these layers."""
    if isinstance(x, Quantized):
        return True
    return not is_distributed(x) and all(map(_is_fusable_linear, layers))


def input_scheme(*layers: Any) -> Scheme | None:
    """The scheme in which all these layers accept an input that is already quantized, or None."""
    scheme: Scheme | None = None
    for layer in layers:
        if type(layer) is not QuantizedLinear or not _is_fusable_linear(layer):
            return None
        if layer._buffers[STATIC_SCALE] is not None:
            return None
        if scheme is None:
            scheme = layer.input_scheme
        elif layer.input_scheme._text != scheme._text:
            return None
    return scheme


def project(
    layer: Any,
    x: Activations,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: Scheme | None = None,
) -> Any:
    """`activation(layer(x)) + residual`. Only a fusable FP8 layer applies `quant` to the result."""
    if not _may_fuse((layer,), x):
        y = layer(x)
        if activation is not None:
            y = _distributed.map_elements(partial(gelu, approximate=GELU_FORMS[activation]), y)
        return y if residual is None else residual + y
    if isinstance(layer, QuantizedLinear):
        return layer.forward(x, activation=activation, residual=residual, quant=quant)
    assert isinstance(x, Tensor)
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    return _multiply(x, weight.t() if layer.is_transposed else weight, bias, activation, residual)


def shared_input(layers: Sequence[Any], x: Activations) -> Activations:
    """Quantizes `x` once for all the layers if they accept that, and otherwise returns it."""
    if isinstance(x, Quantized) or is_distributed(x):
        return x
    scheme = input_scheme(*layers)
    return x if scheme is None else quantize(x, scheme)


def project_merged(layers: Sequence[Any], x: Activations) -> Tensor | None:
    """The layers' outputs, concatenated, from one matmul. None if they must run separately.

    They always run separately under torch.compile, which cannot see the parameters' addresses.
    """
    if is_compiling() or not _may_fuse(layers, x):
        return None
    biases = [layer._parameters["bias"] for layer in layers]
    bias = None if biases[0] is None else merged(biases)
    if bias is None and set(map(type, biases)) != {NoneType}:
        return None
    weights = [layer._parameters["weight"] for layer in layers]
    kinds = set(map(type, weights))
    if kinds == {QuantizedWeight}:
        if (operands := _quantized_operands(layers, x)) is None:
            return None
        return scaled_mm(*operands, bias, out_dtype=_result_dtype(layers, x))
    weight = merged(weights) if kinds == {Parameter} else None
    if weight is None or isinstance(layers[0], QuantizedLinear):
        return None
    assert isinstance(x, Tensor)
    return _multiply(x, weight, bias)


def project_gated(
    layers: Sequence[Any], x: Activations, activation: str, down: Any
) -> Activations | None:
    """`activation(gate) * up` from one operator, or None where that would gain nothing.

    The layers are the gate and the up projection, or one that holds both. If they are FP8, the
    result is quantized for the layer `down` if that accepts it.
    """
    if is_compiling() or not suits_gated_kernel(x.data if isinstance(x, Quantized) else x):
        return None
    if not _may_fuse(layers, x) or any(layer._parameters["bias"] is not None for layer in layers):
        return None
    weights = [layer._parameters["weight"] for layer in layers]
    kinds = set(map(type, weights))
    if kinds == {QuantizedWeight} and (operands := _quantized_operands(layers, x)) is not None:
        dtype, quant = _result_dtype(layers, x), input_scheme(down)
        return gated_scaled_mm(*operands, activation=activation, quant=quant, out_dtype=dtype)
    if kinds != {Parameter} or not all(map(_is_stored_as_matrix, layers)):
        return None
    assert isinstance(x, Tensor)
    weight = _joined(weights)
    if weight is None or not suits_kernel(x, weight, has_epilogue=True):
        return None
    return gated_linear(x, weight, activation=activation)


def _is_stored_as_matrix(layer: Any) -> bool:
    return isinstance(layer, PlainLinear) and not layer.is_transposed


def _joined(parts: Sequence[Tensor]) -> Tensor | None:
    return parts[0] if len(parts) == 1 else merged(parts)


def _result_dtype(layers: Sequence[Any], x: Activations) -> Any:
    return x.dtype if isinstance(x, Tensor) else layers[0].dtype


def _quantized_operands(
    layers: Sequence[Any], x: Activations
) -> tuple[Quantized, Quantized] | None:
    """The operands of one matmul for all these FP8 layers, or None if they must run separately."""
    weights = [layer._parameters["weight"] for layer in layers]
    if len({w.scheme._text for w in weights}) > 1:  # A layer has loaded another scheme in place.
        return None
    for layer, own in zip(layers, weights, strict=True):
        if layer._buffers[SCALE] is not own.scale:  # One was replaced, which the layer must check.
            return None
    codes, scale = _joined([w.codes for w in weights]), _joined([w.scale for w in weights])
    if codes is None or scale is None or not isinstance(a := shared_input(layers, x), Quantized):
        return None
    note_capture(codes, *layers)
    return a, Quantized._of_checked_parts(codes, scale, weights[0].scheme)
