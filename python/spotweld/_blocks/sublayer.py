"""The base class of a block's attention and MLP."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor, nn

from spotweld._blocks.linears import Linear, input_scheme
from spotweld._blocks.merged import can_merge, merge
from spotweld._core.dispatch import is_distributed
from spotweld._core.scheme import Scheme
from spotweld._patching.modules import takes_quantized
from spotweld.nn import QuantizedLinear


class Sublayer(nn.Module):
    """A module whose input goes only to its input projections, such as Q, K and V.

    So the input may arrive quantized, and the projections may run as one matmul. For that, the
    module keeps their parameters adjacent in memory through moves, casts and copies.
    """

    _modules: dict[str, Any]
    _input_projections: tuple[str, ...]

    def input_projections(self) -> list[Any]:
        modules = self._modules
        return [modules[name] for name in self._input_projections]

    def merge_projections(self) -> None:
        layers = self.input_projections()
        if len(layers) == 1:
            return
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
        """Merging copies the parameters, which would undo `share_memory`."""
        if not all(p.is_cpu and p.is_shared() for p in self.parameters()):
            self.merge_projections()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._merge_again()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._merge_again()


def accepted_scheme(module: Any, x: Tensor) -> Scheme | None:
    """The scheme in which `module` accepts the norm of `x`, or None if it needs a plain tensor."""
    scheme = input_scheme(*module.input_projections()) if isinstance(module, Sublayer) else None
    return None if scheme is None or is_distributed(x) or not takes_quantized(module) else scheme


def _scales_line_up(layers: Sequence[QuantizedLinear]) -> bool:
    """Whether no quantization block of the merged weight would span two layers."""
    rows = layers[0].scheme.block[0]
    alike = all(layer.scheme == layers[0].scheme for layer in layers)
    return alike and rows > 0 and all(layer.out_features % rows == 0 for layer in layers[:-1])
