"""A block's linear layers, plain or FP8, with the steps around them fused in where that is safe.

A layer that has hooks or a wrapper, or that is not ours, is called with a plain tensor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, Self

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import Parameter, functional

from spotweld._core.dispatch import is_distributed
from spotweld._core.quantized import Quantized
from spotweld._core.scheme import Scheme
from spotweld._core.settings import note_capture
from spotweld.activation import gelu
from spotweld.gemm import linear, scaled_mm
from spotweld.integrations._merged import can_merge, merge, merged
from spotweld.integrations._modules import is_direct, takes_quantized
from spotweld.integrations._replacing import replaces
from spotweld.integrations._speed import suits_kernel
from spotweld.nn import QuantizedLinear, QuantizedWeight, _distributed
from spotweld.nn._codes import Codes
from spotweld.nn._stored import SCALE
from spotweld.quant import quantize

Activations = Tensor | Quantized

GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}
"""From an epilogue's name to `approximate`."""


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
    if type(weight) not in (Parameter, Tensor):  # Such as another library's quantized one.
        return functional.linear(x, weight, bias)
    return _multiply(x, weight, bias)


class PlainLinear(nn.Module):
    """The forward of a layer that keeps its dtype."""

    weight: Tensor
    bias: Any

    def matrix(self) -> Tensor:
        """`[out_features, in_features]`."""
        return self.weight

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


def _is_direct(layer: Any) -> bool:
    """A parametrization takes its tensor out of the layer's parameters."""
    if not is_direct(layer, _LAYERS):
        return False
    return type(layer._parameters.get("weight")) in _WEIGHTS and "bias" in layer._parameters


def _may_fuse(layers: Sequence[Any], x: Activations) -> bool:
    """An input is quantized only for layers that have just been found to be direct."""
    if isinstance(x, Quantized):
        return True
    return not is_distributed(x) and all(map(_is_direct, layers))


def input_scheme(*layers: Any) -> Scheme | None:
    """What the input of all these layers may be quantized to beforehand, if anything."""
    for layer in layers:
        if type(layer) is not QuantizedLinear or not _is_direct(layer):
            return None
        if layer._buffers["activation_scale"] is not None:
            return None
        if layer.input_scheme._text != layers[0].input_scheme._text:
            return None
    scheme: Scheme = layers[0].input_scheme
    return scheme


def project(
    layer: Any,
    x: Activations,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    quant: Scheme | None = None,
) -> Any:
    """`gelu(layer(x)) + residual`. `quant` is an offer: the result may come back plain."""
    if not _may_fuse((layer,), x):
        y = layer(x)
        if activation is not None:
            y = _distributed.map_elements(partial(gelu, approximate=GELU_FORMS[activation]), y)
        return y if residual is None else residual + y
    if isinstance(layer, QuantizedLinear):
        return layer.forward(x, activation=activation, residual=residual, quant=quant)
    assert isinstance(x, Tensor)
    return _multiply(x, layer.matrix(), layer.bias, activation, residual)


def shared_input(layers: Sequence[Any], x: Activations) -> Activations:
    """`x`, quantized once for all the layers if they take it so."""
    if isinstance(x, Quantized) or is_distributed(x):
        return x
    scheme = input_scheme(*layers)
    return x if scheme is None else quantize(x, scheme)


def project_merged(layers: Sequence[Any], x: Activations) -> Tensor | None:
    """The layers' outputs side by side from one matmul, or None if that cannot be had.

    The compiler cannot see where a parameter lies, so under it the layers stay apart.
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
        return _project_quantized(layers, weights, x, bias)
    weight = merged(weights) if kinds == {Parameter} else None
    if weight is None or isinstance(layers[0], QuantizedLinear):
        return None
    assert isinstance(x, Tensor)
    return _multiply(x, weight, bias)


def _project_quantized(
    layers: Sequence[Any], weights: Sequence[Any], x: Activations, bias: Tensor | None
) -> Tensor | None:
    if len({w.scheme._text for w in weights}) > 1:  # One has loaded another scheme in place.
        return None
    codes = merged([w.codes for w in weights])
    scale = merged([layer._buffers[SCALE] for layer in layers])
    dtype = x.dtype if isinstance(x, Tensor) else layers[0].dtype
    if codes is None or scale is None or not isinstance(a := shared_input(layers, x), Quantized):
        return None
    note_capture(codes, *layers)
    weight = Quantized._of_checked_parts(codes, scale, weights[0].scheme)
    return scaled_mm(a, weight, bias, out_dtype=dtype)


def _scales_line_up(layers: Sequence[QuantizedLinear]) -> bool:
    """Whether no block of the merged weight would span two layers."""
    rows = layers[0].scheme.block[0]
    alike = all(layer.scheme == layers[0].scheme for layer in layers)
    return alike and rows > 0 and all(layer.out_features % rows == 0 for layer in layers[:-1])


class Reader(nn.Module):
    """A module whose input goes to linear layers and nowhere else, so it may come quantized."""

    def readers(self) -> Sequence[Any]:
        raise NotImplementedError


def offered_scheme(module: Any, x: Tensor) -> Scheme | None:
    """What the norm of `x` before a `Reader` may quantize its output to, if anything."""
    scheme = input_scheme(*module.readers()) if isinstance(module, Reader) else None
    return None if scheme is None or is_distributed(x) or not takes_quantized(module) else scheme


class MergedReader(Reader):
    """Keeps its readers' parameters merged, through moves, casts and copies."""

    def merge_readers(self) -> None:
        layers = self.readers()
        kinds = set(map(type, layers))
        if kinds == {Linear}:
            groups = [[layer.weight for layer in layers]]
        elif kinds == {QuantizedLinear} and _scales_line_up(layers):
            weights = [layer.weight for layer in layers]
            groups = [[getattr(w, name, None) for w in weights] for name in ("codes", "scale")]
        else:
            return
        for parts in (*groups, [layer.bias for layer in layers]):
            if can_merge(parts):
                merge(parts)

    def _merge_again(self) -> None:
        """Not after `share_memory`, as the copy would be this process's alone."""
        if not all(p.is_cpu and p.is_shared() for p in self.parameters()):
            self.merge_readers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._merge_again()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._merge_again()
