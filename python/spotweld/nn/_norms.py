"""PyTorch's norm modules, on the fused kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld._core.dispatch import is_distributed, require_tensor
from spotweld._core.scheme import Scheme
from spotweld.nn._distributed import gathered, map_rows
from spotweld.nn._hooks import is_observed
from spotweld.norm import add_layernorm, add_rmsnorm, layernorm, rmsnorm
from spotweld.quant import quantize


def as_operand(tensor: Any, x: Tensor) -> Any:
    """Gathers a weight or table onto this rank, in a dtype that the kernels accept with `x`."""
    if is_distributed(tensor):
        tensor = gathered(tensor)
    return tensor if tensor is None or tensor.dtype in (x.dtype, torch.float32) else tensor.float()


class RowNorm(torch.nn.Module):
    """The base of the fused norm modules.

    A subclass sets `_operator` and `_add_operator` to its operators, and defines `_arguments`.
    """

    _operator: Any
    _add_operator: Any

    def forward(self, x: Tensor, *, quant: Scheme | None = None) -> Any:
        """Returns the norm of `x` in the dtype of `x`, or as a `Quantized` if `quant` is given."""
        if is_distributed(x):
            return map_rows(type(self).__name__, partial(RowNorm.forward, self), x, quant=quant)
        return self._operator(x, *self._arguments(x), quant=quant)

    def add_and_normalize(
        self, x: Tensor, residual: Tensor, *, quant: Scheme | None = None
    ) -> tuple[Tensor, Any]:
        """Returns `x + residual` and the norm of that sum, from one kernel.

        If the module has a hook or another `forward`, the sum is computed separately and the module
        is called as usual.
        """
        if not is_observed(self) and type(self).forward is RowNorm.forward:
            return self._fused_add_norm(x, residual, quant=quant)
        name = type(self).__name__
        total = require_tensor(name, "x", x) + require_tensor(name, "residual", residual)
        return total, self(total) if quant is None else quantize(self(total), quant)

    def _fused_add_norm(
        self, x: Tensor, residual: Tensor, *, quant: Scheme | None = None
    ) -> tuple[Tensor, Any]:
        total: Tensor
        if is_distributed(x) or is_distributed(residual):
            total, y = map_rows(type(self).__name__, self._fused_add_norm, x, residual, quant=quant)
        else:
            total, y = self._add_operator(x, residual, *self._arguments(x), quant=quant)
        return total, y

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        """The operators' arguments after the input: the weight, any bias, and epsilon."""
        raise NotImplementedError


class _TorchNorm(RowNorm):
    normalized_shape: tuple[int, ...]
    weight: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if len(self.normalized_shape) != 1:
            raise ValueError(
                f"{type(self).__name__}: normalized_shape must be one size, "
                f"got {list(self.normalized_shape)}"
            )

    def _weight(self, x: Tensor) -> Any:
        require_tensor(type(self).__name__, "x", x)
        weight = self.weight
        return x.new_ones(self.normalized_shape) if weight is None else as_operand(weight, x)


class RMSNorm(_TorchNorm, torch.nn.RMSNorm):
    """A subclass of `torch.nn.RMSNorm`, with the same arguments and state dict.

    `normalized_shape` must be a single size. Without an `eps`, it uses float32's epsilon.
    """

    __module__ = "spotweld.nn"
    _operator, _add_operator = staticmethod(rmsnorm), staticmethod(add_rmsnorm)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        return self._weight(x), torch.finfo(torch.float32).eps if self.eps is None else self.eps


class LayerNorm(_TorchNorm, torch.nn.LayerNorm):
    """A subclass of `torch.nn.LayerNorm`, with the same arguments and state dict.

    `normalized_shape` must be a single size.
    """

    __module__ = "spotweld.nn"
    _operator, _add_operator = staticmethod(layernorm), staticmethod(add_layernorm)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        return self._weight(x), as_operand(self.bias, x), self.eps
