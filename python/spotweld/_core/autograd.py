"""Keeps autograd from passing over an operator in silence: none of them has a derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta

_LIBRARY = torch.library.Library("spotweld", "FRAGMENT")


def outputs_with_history(operator: str, outputs: list[Tensor]) -> list[Tensor]:
    """Those that autograd is to track."""
    for output in outputs:
        root = output if output._base is None else output._base
        if root.is_leaf and root.requires_grad:
            raise ValueError(f"{operator}: out must be writable, got a leaf that requires grad")
    return [t for t in outputs if t.is_floating_point() and _takes_history(t)]


def _takes_history(output: Tensor) -> bool:
    """PyTorch gives none to a view from `split` or `unbind`, or one made under `no_grad`."""
    if output.requires_grad or output._base is None:
        return True
    return bool(torch.ops.spotweld.one_if_ordinary_view(output).numel())


def _one_if_ordinary_view(view: Tensor) -> Tensor:
    is_ordinary = view._base is None or _get_creation_meta(view) == CreationMeta.DEFAULT
    return view.new_empty(int(is_ordinary))


# Traced Python cannot ask how a view was made. It can call an operator, and read a result's size.
_LIBRARY.define("one_if_ordinary_view(Tensor view) -> Tensor")
_LIBRARY.impl("one_if_ordinary_view", _one_if_ordinary_view, "CompositeImplicitAutograd")


def forbid_backward(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Puts the outputs in the autograd graph, behind a node that raises."""
    # The outputs may be among the inputs, so all nodes are made before any history is replaced.
    mark: Callable[..., Tensor] = _InferenceOnly.apply
    marked = [(t, mark(t.detach(), *inputs)) for t in outputs]
    for output, alias in marked:
        # PyTorch takes an older view for a leaf once another view of its buffer has a history.
        target = output if output._base is None else output.view_as(output)
        target.copy_(alias)  # The same memory, so this moves only the history.


def _raise_inference_only(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("spotweld's operators are for inference only, and have no backward pass")


# The compiler traces a backward pass ahead of time, so the error has to wait inside an operator.
_LIBRARY.define("no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("no_backward", _raise_inference_only, "CompositeExplicitAutograd")
torch.library.register_fake(
    "spotweld::no_backward",
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        no_backward = torch.ops.spotweld.no_backward.default
        return None, *[no_backward(gradient, shape, dtype) for shape, dtype in ctx.inputs]
