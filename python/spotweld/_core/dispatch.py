"""The one switch between calling a kernel directly and going through PyTorch's dispatcher.

A native operator only writes outputs, which its Python function allocates. Plain eager calls go
straight to it, as the dispatcher would double their cost. Anything that has to see the call (the
compiler, a tracer, a dispatch mode, a tensor subclass, autograd) gets the same function as a
`torch.ops.spotweld` operator.
"""

import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import _increment_version, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from spotweld._core import autograd, compiled, native
from spotweld._core.schema import Argument, read_schema

Tensors = tuple[Tensor | None, ...]
Scalars = tuple[int | float | str | None, ...]
Launch = Callable[[Tensors, Scalars, bool], None]
"""Takes an operator's tensors, its scalars, and whether the outputs came from the user."""

_Question = TypeVar("_Question", bound=Callable[..., Any])

_is_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # TorchScript is being removed.
_numpy = sys.modules.get("numpy")  # PyTorch has imported it, if it is installed.


def define(export_name: str) -> Launch:
    """Registers a native operator with PyTorch, and returns the function that launches it."""
    schema, export = read_schema(export_name), native.export(export_name)
    if schema.takes_scratch:
        export = _with_scratch(export)
    name, declared_tensors, declared_scalars = schema.operator, schema.tensors, schema.scalars
    written = [index for index, tensor in enumerate(declared_tensors) if tensor.is_written]
    read = [index for index, tensor in enumerate(declared_tensors) if not tensor.is_written]
    inputs = slice(max(read, default=-1) + 1)
    overloads = compiled.register(schema, export)
    operator, traced = overloads.default, overloads.traced

    def outputs_among(tensors: Tensors) -> list[Tensor]:
        return [tensor for tensor in [tensors[index] for index in written] if tensor is not None]

    def checked(tensors: Tensors, values: Scalars) -> list[Any]:
        """Checks what the native code cannot see, and gives the scalars as Python's own."""
        for declared, tensor in zip(declared_tensors, tensors, strict=True):
            if tensor is not None or not declared.is_optional:
                _require_local_values(name, declared.name, tensor, tensors[0])
        return [_scalar(name, *pair) for pair in zip(declared_scalars, values, strict=True)]

    def through_dispatcher(tensors: Tensors, scalars: Scalars) -> None:
        numbers = checked(tensors, scalars)
        tensors = tuple(_without_e8m0(tensor) for tensor in tensors)
        tracked = [t for t in tensors if t is not None and t.requires_grad and is_grad_enabled()]
        outputs = autograd.outputs_with_history(name, outputs_among(tensors)) if tracked else []
        # PyTorch refuses a history for some views, and that must come before the write. The
        # compiler records only what comes after it, and has its errors while it traces.
        if not is_compiling():
            autograd.forbid_backward(outputs, tracked)
        expands = is_compiling() or any(t is not None and t.is_neg() for t in tensors)
        with torch.no_grad():
            (traced if expands else operator)(*tensors, *numbers)
        if is_compiling():
            autograd.forbid_backward(outputs, tracked)

    def launch(tensors: Tensors, scalars: Scalars, user_outputs: bool) -> None:
        if is_dynamo_compiling():
            return through_dispatcher(tensors, scalars)
        # This runs on every eager call, so it is written out and not put in a function.
        grad = is_grad_enabled()
        watched = _len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0
        direct = not (watched or tensors[0] is None)
        for t in tensors if user_outputs else tensors[inputs]:
            if t is not None and (
                (type(t) is not Tensor and type(t) is not Parameter)
                or (grad and t.requires_grad)
                or t.is_neg()
            ):
                direct = False
        if direct and not tensors[0].is_meta:  # type: ignore[union-attr]
            try:
                export(*(tensors + scalars))
            except TypeError:
                # Nothing has run. The binding takes a recent NumPy's scalars for tensors.
                export(*tensors, *checked(tensors, scalars))
            except (BufferError, OverflowError, RuntimeError):
                # The binding could not take an argument: say which, if it is one of the usual.
                checked(tensors, scalars)
                raise
        else:
            through_dispatcher(tensors, scalars)
        if user_outputs:
            _increment_version(outputs_among(tensors))
        return None

    return launch


def _with_scratch(export: Callable[..., int]) -> Callable[..., Any]:
    """For an export whose last argument is its scratch, and that gives the size if that is None.

    The scratch is allocated inside the operator, so the compiler need not know its size.
    """

    def call(first: Tensor, *rest: Any) -> None:
        export(first, *rest, first.new_empty(export(first, *rest, None), dtype=torch.uint8))

    return call


def constant_when_compiled(question: _Question) -> _Question:
    """All that `torch.compiler.assume_constant_result` does, besides importing the compiler."""
    vars(question)["_dynamo_marked_constant"] = True
    return question


def require_tensor(operator: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"{operator}: {name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout is not strided:
        kind = "nested" if value.is_nested else str(value.layout).removeprefix("torch.")
        raise ValueError(f"{operator}: {name} must be a dense tensor, got a {kind} one")
    return value


def require_tensors(operator: str, **values: object) -> None:
    for name, value in values.items():
        require_tensor(operator, name, value)


def as_int64(word: int) -> int:
    """Reinterprets an unsigned 64-bit value as a signed one, which is what the bindings take."""
    return word - 2**64 if word >= 2**63 else word


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a dispatch mode sees the operators that are called."""
    return bool(is_compiling() or _len_torch_dispatch_stack() or _is_tracing())


def is_capturing(x: Tensor) -> bool:
    """Whether a launch on the device of `x` would go into a CUDA graph."""
    if not x.is_cuda or is_compiling():
        return False
    if x.get_device() == torch.cuda.current_device():  # This saves layers the cost of a switch.
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(x.get_device()):
        return torch.cuda.is_current_stream_capturing()


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor, without importing that class."""
    return hasattr(value, "device_mesh")


def from_numpy(value: Any) -> Any:
    """A NumPy scalar as Python's own, and anything else as it is.

    The compiler sees such a scalar as an array with no dimensions.
    """
    if _numpy and isinstance(value, (_numpy.generic, _numpy.ndarray)) and value.ndim == 0:
        return value.item()
    return value


def is_number(value: object) -> bool:
    return isinstance(from_numpy(value), (Real, torch.SymInt, torch.SymFloat))


def require_integer(operator: str, name: str, value: object) -> int:
    number: int = value if type(value) is int else from_numpy(value)
    if not isinstance(number, (int, torch.SymInt, Integral)):
        raise ValueError(f"{operator}: {name} must be an integer, got {type(value).__name__}")
    return number


def _scalar(operator: str, declared: Argument, value: Any) -> Any:
    name, kind, value = declared.name, declared.kind, from_numpy(value)
    if value is None and declared.is_optional:
        return None
    if kind == "int":
        require_integer(operator, name, value)
    elif kind != "str" and not is_number(value):
        raise ValueError(f"{operator}: {name} must be a number, got {type(value).__name__}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{operator}: {name} must be within 64 bits, got {value}")
    return value


def _require_local_values(operator: str, name: str, value: object, first: Any) -> None:
    """That it is a tensor of plain numbers, on the device of the operator's first."""
    tensor = require_tensor(operator, name, value)
    # The dispatcher would take one meta tensor among real ones as a reason to run nothing.
    if tensor.device != first.device:
        raise ValueError(f"{operator}: {name} device must be {first.device}, got {tensor.device}")
    if is_distributed(tensor):
        raise ValueError(
            f"{operator}: {name} must be a local tensor, got a DTensor. Use spotweld.nn's "
            "modules, or pass to_local() of one that has whole rows on each rank."
        )
    if tensor.is_complex() or tensor.is_quantized:
        raise ValueError(f"{operator}: {name} dtype must be a plain real one, got {tensor.dtype}")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{operator}: {name} must be free of forward-mode gradients, got one")


def _without_e8m0(tensor: Tensor | None) -> Tensor | None:
    """Inductor cannot lower an operator that writes its arguments if one of them has this dtype."""
    if tensor is None or tensor.dtype != torch.float8_e8m0fnu:
        return tensor
    return tensor.view(torch.uint8)
