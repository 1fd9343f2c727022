"""PyTorch's norm modules, on the fused kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld._core.dispatch import is_distributed, require_tensor
from spotweld._core.scheme import Scheme
from spotweld.nn._distributed import on_rows, whole
from spotweld.nn._hooks import is_observed
from spotweld.norm import add_layernorm, add_rmsnorm, layernorm, rmsnorm
from spotweld.quant import quantize


def readable(tensor: Any, x: Tensor) -> Any:
    """`tensor` as the kernels take it beside `x`: all on this rank, and in a dtype that suits."""
    tensor = whole(tensor)
    return tensor if tensor is None or tensor.dtype in (x.dtype, torch.float32) else tensor.float()


class RowNorm(torch.nn.Module):
    """The calls of a norm module. A subclass names the operators and gives their arguments."""

    _alone: Any
    _after_add: Any

    def forward(self, x: Tensor, *, quant: Scheme | None = None) -> Any:
        """The norm of `x`: a tensor, or with `quant` a `Quantized`."""
        if is_distributed(x):
            return on_rows(type(self).__name__, partial(RowNorm.forward, self), x, quant=quant)
        return self._alone(x, *self._arguments(x), quant=quant)

    def add_and_normalize(
        self, x: Tensor, residual: Tensor, *, quant: Scheme | None = None
    ) -> tuple[Tensor, Any]:
        """`x + residual` and its norm, in one launch.

        A module with a hook or another `forward` is called on the sum, so that those run too.
        """
        if not is_observed(self) and type(self).forward is RowNorm.forward:
            return self._in_one_launch(x, residual, quant=quant)
        name = type(self).__name__
        total = require_tensor(name, "x", x) + require_tensor(name, "residual", residual)
        return total, self(total) if quant is None else quantize(self(total), quant)

    def _in_one_launch(
        self, x: Tensor, residual: Tensor, *, quant: Scheme | None = None
    ) -> tuple[Tensor, Any]:
        total: Tensor
        if is_distributed(x) or is_distributed(residual):
            total, y = on_rows(type(self).__name__, self._in_one_launch, x, residual, quant=quant)
        else:
            total, y = self._after_add(x, residual, *self._arguments(x), quant=quant)
        return total, y

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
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
        return x.new_ones(self.normalized_shape) if weight is None else readable(weight, x)


class RMSNorm(_TorchNorm, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` over the last dimension, with its arguments and state dict."""

    __module__ = "spotweld.nn"
    _alone, _after_add = staticmethod(rmsnorm), staticmethod(add_rmsnorm)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        return self._weight(x), torch.finfo(torch.float32).eps if self.eps is None else self.eps


class LayerNorm(_TorchNorm, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last dimension, with its arguments and state dict."""

    __module__ = "spotweld.nn"
    _alone, _after_add = staticmethod(layernorm), staticmethod(add_layernorm)

    def _arguments(self, x: Tensor) -> tuple[Any, ...]:
        return self._weight(x), readable(self.bias, x), self.eps
