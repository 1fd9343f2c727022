"""The one switch between calling a kernel directly and going through PyTorch's dispatcher.

A native operator only writes outputs, which its Python function allocates. Plain eager calls go
straight to it, as the dispatcher would double their cost. Anything that has to see the call (the
compiler, a tracer, a dispatch mode, a tensor subclass, autograd) gets the same function as a
`torch.ops.spotweld` operator.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from spotweld import _native

Tensors = tuple[Tensor | None, ...]
Scalars = tuple[int | float | str, ...]
Launch = Callable[[Tensors, Scalars, bool], None]
"""Takes an operator's tensors, its scalars, and whether the outputs came from the user."""

_LIBRARY = torch.library.Library("spotweld", "DEF")
_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # TorchScript is being removed.
_PLAIN = (Tensor, torch.nn.Parameter)


def define(
    name: str,
    tensors: Sequence[str],
    scalars: Sequence[str] = (),
    required: int = 1,
    takes_scratch: bool = False,
) -> Launch:
    """Registers the native export `name`.

    `tensors` names its tensor arguments in order, with a trailing "!" on those that it writes.
    The first `required` of them cannot be None. `scalars` declares the rest, as in "float eps".
    """
    export = _with_scratch(_native.export(name)) if takes_scratch else _native.export(name)
    names = [tensor.removesuffix("!") for tensor in tensors]
    written = [index for index, tensor in enumerate(tensors) if tensor.endswith("!")]
    declarations = [
        f"Tensor(a{index}!)? {tensor}" if index in written else f"Tensor? {tensor}"
        for index, tensor in enumerate(tensor.replace(".", "_") for tensor in names)
    ]
    _LIBRARY.define(f"{name}({', '.join([*declarations, *scalars])}) -> ()")
    _LIBRARY.impl(name, lambda *arguments: export(*arguments), "CompositeExplicitAutograd")
    torch.library.register_fake(f"spotweld::{name}", lambda *arguments: None, lib=_LIBRARY)
    operator = getattr(torch.ops.spotweld, name).default

    def outputs_among(tensors: Tensors) -> list[Tensor]:
        return [tensor for tensor in [tensors[index] for index in written] if tensor is not None]

    def check_types(tensors: Tensors, values: Scalars) -> None:
        for argument, tensor in zip(names[:required], tensors, strict=False):
            require_tensor(name, argument, tensor)
        _require_tensors_on_one_device(name, names, tensors)
        for argument, tensor in zip(names, tensors, strict=True):
            if is_distributed(tensor):
                raise ValueError(
                    f"{name}: {argument} must be a local tensor, got a DTensor. Use spotweld.nn's "
                    "modules, or pass to_local() of one that has whole rows on each rank."
                )
        for declaration, value in zip(scalars, values, strict=True):
            kind, scalar = declaration.split()
            if kind == "int":
                require_integer(name, scalar, value)
            elif kind != "str" and not isinstance(
                value, int | float | torch.SymInt | torch.SymFloat
            ):
                raise ValueError(f"{name}: {scalar} must be a number, got {type(value).__name__}")

    def through_dispatcher(tensors: Tensors, scalars: Scalars) -> None:
        check_types(tensors, scalars)
        tensors = tuple(_without_e8m0(tensor) for tensor in tensors)
        tracked = [t for t in tensors if t is not None and t.requires_grad and is_grad_enabled()]
        outputs = _outputs_with_history(name, outputs_among(tensors)) if tracked else []
        # PyTorch refuses a history for some views, and that must come before the write. The
        # compiler records only what comes after it, and has its errors while it traces.
        if not is_compiling():
            _forbid_backward(outputs, tracked)
        with torch.no_grad():
            operator(*tensors, *scalars)
        if is_compiling():
            _forbid_backward(outputs, tracked)

    def launch(tensors: Tensors, scalars: Scalars, user_outputs: bool) -> None:
        if is_compiling():
            return through_dispatcher(tensors, scalars)
        # This runs on every eager call, so it is written out and not put in a function.
        grad = is_grad_enabled()
        direct = not (_len_torch_dispatch_stack() or _is_tracing() or tensors[0] is None)
        for t in tensors:
            if t is not None and (type(t) not in _PLAIN or (grad and t.requires_grad)):
                direct = False
        if direct and not tensors[0].is_meta:  # type: ignore[union-attr]
            try:
                export(*(tensors + scalars))
            except (BufferError, TypeError, RuntimeError):
                # The binding could not take an argument: say which, if it is one of the usual.
                check_types(tensors, scalars)
                raise
        else:
            through_dispatcher(tensors, scalars)
        if user_outputs:
            increment_version(outputs_among(tensors))
        return None

    return launch


def _with_scratch(export: Callable[..., int]) -> Callable[..., Any]:
    """For an export whose last argument is its scratch, and that gives the size if that is None.

    The scratch is allocated inside the operator, so the compiler need not know its size.
    """

    def call(first: Tensor, *rest: Any) -> None:
        export(first, *rest, first.new_empty(export(first, *rest, None), dtype=torch.uint8))

    return call


def constant_when_compiled(question: Callable[[int], bool]) -> Callable[[int], bool]:
    """All that `torch.compiler.assume_constant_result` does, besides importing the compiler."""
    vars(question)["_dynamo_marked_constant"] = True
    return question


def require_tensor(operator: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"{operator}: {name} must be a tensor, got {type(value).__name__}")
    return value


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor, without importing that class."""
    return hasattr(value, "device_mesh")


def require_integer(operator: str, name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise ValueError(f"{operator}: {name} must be an integer, got {type(value).__name__}")


def require_tensors(operator: str, **values: object) -> None:
    for name, value in values.items():
        require_tensor(operator, name, value)


def _require_tensors_on_one_device(operator: str, names: list[str], tensors: Tensors) -> None:
    """The dispatcher would take one meta tensor among real ones as a reason to run nothing."""
    device = require_tensor(operator, names[0], tensors[0]).device
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None and require_tensor(operator, name, tensor).device != device:
            raise ValueError(f"{operator}: {name} device must be {device}, got {tensor.device}")


def _without_e8m0(tensor: Tensor | None) -> Tensor | None:
    """Inductor cannot lower an operator that writes its arguments if one of them has this dtype."""
    if tensor is None or tensor.dtype != torch.float8_e8m0fnu:
        return tensor
    return tensor.view(torch.uint8)


def _outputs_with_history(operator: str, outputs: list[Tensor]) -> list[Tensor]:
    """Those that autograd is to track. A view of an untracked buffer stays untracked: a history
    would spread to the whole buffer, and PyTorch would then refuse to use its other views."""
    for output in outputs:
        root = output if output._base is None else output._base
        if root.is_leaf and root.requires_grad:
            raise ValueError(f"{operator}: out must be writable, got a leaf that requires grad")
    return [t for t in outputs if t.is_floating_point() and (t.requires_grad or t._base is None)]


def _forbid_backward(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """Puts the outputs in the autograd graph, behind a node that raises."""
    # The outputs may be among the inputs, so all nodes are made before any history is replaced.
    mark: Callable[..., Tensor] = _InferenceOnly.apply
    marked = [(t, mark(t.detach(), *inputs)) for t in outputs]
    for output, alias in marked:
        output.copy_(alias)  # The same memory, so this moves only the history.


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
    def backward(ctx: Any, gradient: Tensor) -> Tensors:
        no_backward = torch.ops.spotweld.no_backward.default
        return None, *[no_backward(gradient, shape, dtype) for shape, dtype in ctx.inputs]
