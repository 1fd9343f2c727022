"""An operator's overloads in `torch.ops.spotweld`, and what it becomes under `torch.compile`.

- `default` is the kernel, with its floats as constants of the graph.
- `varying` can also take each float in a tensor on the CPU, the only form in which PyTorch lets one
  change without compiling again. It is read on the host, so it costs no launch and no wait.
- `traced` is what the compiler records. It later expands that call by running `expand` below on the
  symbolic arguments, whose storage and flags the traced Python cannot look at.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from spotweld._core.schema import Argument, Schema

_LIBRARY = torch.library.Library("spotweld", "DEF")
_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]

KERNELS: dict[object, Callable[..., None]] = {}
"""The function behind each operator's `default` overload."""


def register(declared: Schema, kernel: Callable[..., None]) -> Any:
    """Defines an operator's overloads, and returns them."""
    name, tensors = declared.name, declared.tensors
    written = [index for index, tensor in enumerate(tensors) if tensor.is_written]
    schema = [_spell(*pair) for pair in enumerate(tensors + declared.scalars)]
    floats = [index for index, argument in enumerate(schema) if argument.startswith("float")]

    def run_varying(*given: Any) -> None:
        arguments = list(given[: len(schema)])
        for index, tensor in zip(floats, given[len(schema) :], strict=True):
            if tensor is not None:
                arguments[index] = tensor.item()
        kernel(*arguments)

    def expand(*given: Any) -> None:
        arguments = list(given)
        for index, argument in enumerate(tensors):
            if given[index] is not None and given[index].is_neg():
                if index in written:
                    problem = "must be writable, got a lazily negated view"
                    raise ValueError(f"{declared.operator}: {argument.name} {problem}")
                arguments[index] = torch.ops.spotweld.resolve_neg(given[index])
        copied = _with_overlapping_bases({i: given[i] for i in written if given[i] is not None})
        for index in copied:
            arguments[index] = given[index].clone()
        varying = [_on_host(given[index]) if _may_vary(given[index]) else None for index in floats]
        for index, tensor in zip(floats, varying, strict=True):
            if given[index] is not None:
                arguments[index] = float(given[index]) if tensor is None else 0.0
        if any(tensor is not None for tensor in varying):
            overloads.varying(*arguments, *varying)
        else:
            overloads.default(*arguments)
        for index in copied:
            given[index].copy_(arguments[index])

    define_opaque(name, schema, kernel)
    if floats:
        # A CUDA graph would keep the values that the tensors had when it was captured.
        held = [f"Tensor? varying{index}" for index in floats]
        define_opaque(f"{name}.varying", schema + held, run_varying, torch.Tag.cudagraph_unsafe)
    symbolic = [re.sub("^float", "Scalar", argument) for argument in schema]
    _LIBRARY.define(f"{name}.traced({', '.join(symbolic)}) -> ()")
    _LIBRARY.impl(f"{name}.traced", expand, "CompositeImplicitAutograd")
    _LIBRARY.impl(f"{name}.traced", torch.library.fallthrough_kernel, "Negative")
    overloads = getattr(torch.ops.spotweld, name)
    KERNELS[overloads.default] = kernel
    return overloads


def _spell(index: int, argument: Argument) -> str:
    """In PyTorch's schema language, where names must differ and can have no dots."""
    name = f"{argument.name.replace('.', '_')}_{index}"
    if argument.kind == "Tensor":
        return f"Tensor(a{index}!)? {name}" if argument.is_written else f"Tensor? {name}"
    kind = "SymInt" if argument.kind == "int" else argument.kind
    return f"{kind}{'?' * argument.is_optional} {name}"


def define_opaque(
    name: str, arguments: Sequence[str], kernel: Callable[..., None], *tags: torch.Tag
) -> None:
    """Registers an operator that only writes its arguments, and that no tracer looks into."""
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> ()", tags=tags)
    _LIBRARY.impl(name, lambda *given: kernel(*given), "CompositeExplicitAutograd")
    torch.library.register_fake(f"spotweld::{name}", lambda *given: None, lib=_LIBRARY)


# Inductor would turn PyTorch's own `resolve_neg` of a graph's input into a copy of its memory.
_LIBRARY.define("resolve_neg(Tensor x) -> Tensor")
_LIBRARY.impl("resolve_neg", lambda x: x.new_empty(x.shape).copy_(x), "CompositeExplicitAutograd")
_LIBRARY.impl("resolve_neg", torch.library.fallthrough_kernel, "Negative")
torch.library.register_fake("spotweld::resolve_neg", lambda x: x.new_empty(x.shape), lib=_LIBRARY)


def _may_vary(value: object) -> bool:
    """A float is symbolic once it has changed between calls, or at once with `dynamic=True`.

    The second says nothing about the value, and must not cost a model its CUDA graphs.
    """
    if not isinstance(value, SymFloat | SymInt):
        return False
    has_changed = torch._dynamo.config.assume_static_by_default
    is_unknown = value.node.hint is None  # As a NumPy float32 is.
    return has_changed or is_unknown or not torch._inductor.config.triton.cudagraphs


def _on_host(value: float) -> Tensor:
    """The compiler keeps a float symbolic in a product, but not in `torch.tensor` or `full`."""
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _with_overlapping_bases(outputs: dict[int, Tensor]) -> list[int]:
    """The outputs that must be written through a copy.

    The compiler takes each output's base for a buffer of its own, and writes all of that back. A
    `view(dtype)` starts a new base, so a write to it would be undone by one to the same buffer.
    """
    return [
        index
        for index, output in outputs.items()
        if any(
            _share_storage(output, other) and _base_of(output) is not _base_of(other)
            for other in outputs.values()
        )
    ]


def _base_of(tensor: Tensor) -> Tensor:
    name = "_inference_mode_base" if torch.is_inference_mode_enabled() else "_base"
    base: Tensor | None = getattr(tensor, name, None)
    return tensor if base is None else base
