"""The gated activations. The gate is the first half of the last dimension."""

from torch import Tensor

from spotweld import activation as _activation

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Calls `spotweld.swiglu`."""
    return _activation.swiglu(input, out=out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Calls `spotweld.geglu`."""
    return _activation.geglu(input, out=out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Calls `spotweld.geglu` with `approximate="tanh"`."""
    return _activation.geglu(input, -1, "tanh", out=out)
