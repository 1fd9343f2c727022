"""A block's norms, fused with the residual add before them and the quantizer after."""

from typing import Any

from torch import Tensor, nn

import spotweld.nn
from spotweld._blocks.linears import Activations
from spotweld._blocks.sublayer import accepted_scheme
from spotweld._patching.modules import is_fusable
from spotweld._patching.replacing import replaces
from spotweld.nn._norms import RowNorm


@replaces(nn.LayerNorm)
class LayerNorm(spotweld.nn.LayerNorm):
    pass


@replaces(nn.RMSNorm)
class RMSNorm(spotweld.nn.RMSNorm):
    pass


TORCH_NORMS: dict[type, type] = {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}


def normalize(norm: Any, x: Tensor, sublayer: Any) -> Activations:
    """`norm(x)`, quantized if `sublayer`, which reads it next, accepts that."""
    if not is_fusable(norm, RowNorm):
        return norm(x)  # type: ignore[no-any-return]
    y: Activations = RowNorm.forward(norm, x, quant=accepted_scheme(sublayer, x))
    return y


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor, sublayer: Any
) -> tuple[Tensor, Activations]:
    """`residual + x` and `normalize` of that sum, in one launch where possible."""
    if is_fusable(norm, RowNorm) and x.dtype == residual.dtype and x.shape == residual.shape:
        both: tuple[Tensor, Activations] = norm._fused_add_norm(
            x, residual, quant=accepted_scheme(sublayer, x)
        )
        return both
    total = residual + x
    return total, normalize(norm, total, sublayer)
