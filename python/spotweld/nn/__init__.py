"""Modules on top of the operators."""

from spotweld.nn._linear import QuantizedLinear
from spotweld.nn._norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "QuantizedLinear", "RMSNorm"]
