"""A block's norms, fused with the residual add before them and the quantizer after."""

from typing import Any

from torch import Tensor, nn

import spotweld.nn
from spotweld.integrations._linears import Activations, offered_scheme
from spotweld.integrations._modules import is_direct
from spotweld.integrations._replacing import replaces
from spotweld.nn._norms import RowNorm


@replaces(nn.LayerNorm)
class LayerNorm(spotweld.nn.LayerNorm):
    pass


@replaces(nn.RMSNorm)
class RMSNorm(spotweld.nn.RMSNorm):
    pass


def normalize(norm: Any, x: Tensor, reader: Any) -> Activations:
    """`norm(x)`, as the input of the module `reader`."""
    if not is_direct(norm, RowNorm):
        return norm(x)  # type: ignore[no-any-return]
    y: Activations = RowNorm.forward(norm, x, quant=offered_scheme(reader, x))
    return y


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor, reader: Any
) -> tuple[Tensor, Activations]:
    """`residual + x`, and `normalize` of that."""
    if is_direct(norm, RowNorm) and x.dtype == residual.dtype and x.shape == residual.shape:
        both: tuple[Tensor, Activations] = norm._fused_add_norm(
            x, residual, quant=offered_scheme(reader, x)
        )
        return both
    total = residual + x
    return total, normalize(norm, total, reader)
