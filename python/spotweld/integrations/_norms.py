"""The norms of an LLM's block, fused with the residual add before them and the quantizer after."""

from typing import Any

from torch import Tensor

from spotweld.integrations._linears import Activations, offered_scheme
from spotweld.integrations._modules import is_direct
from spotweld.nn._norms import RowNorm


def normalize(norm: Any, x: Tensor, reader: Any) -> Activations:
    """`norm(x)`, as the input of the module `reader`."""
    y: Activations = (
        norm.forward(x, quant=offered_scheme(reader, x)) if is_direct(norm, RowNorm) else norm(x)
    )
    return y


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor, reader: Any
) -> tuple[Tensor, Activations]:
    """`residual + x`, and `normalize` of that."""
    if is_direct(norm, RowNorm) and x.dtype == residual.dtype and x.shape == residual.shape:
        both: tuple[Tensor, Activations] = norm.add_and_normalize(
            x, residual, quant=offered_scheme(reader, x)
        )
        return both
    total = residual + x
    return total, normalize(norm, total, reader)
