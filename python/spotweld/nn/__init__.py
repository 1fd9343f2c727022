"""Modules on top of the operators."""

from spotweld.nn._codes import Codes as Codes  # Private, but pickles look for it here.
from spotweld.nn._linear import QuantizedLinear
from spotweld.nn._norms import LayerNorm, RMSNorm
from spotweld.nn._weight import QuantizedWeight

__all__ = ["LayerNorm", "QuantizedLinear", "QuantizedWeight", "RMSNorm"]
