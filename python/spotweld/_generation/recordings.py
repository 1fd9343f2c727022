"""Records the operators that a step calls on the CPU, and calls them again without its Python.

A recording is to the CPU what a CUDA graph is to a GPU. It reads and writes the same memory in each
replay, and owns only the memory that the step allocated, so it never keeps a weight alive.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spotweld._core.compiled import KERNELS

_MAX_BYTES = 256 << 20
"""A recording keeps every intermediate result. With more than this, Python's time is negligible."""

_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__array__, Tensor.__bool__}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_C: Any = torch._C
_aten = torch.ops.aten


class Recording:
    def __init__(self, step: Callable[[], Tensor]) -> None:
        """Runs `step`, which must take whatever changes from tensors that are updated in place."""
        tape = _Tape()
        with _HostReads(tape), tape:
            self.result = step()
        self._calls = tape.calls if tape.can_replay else None
        self._borrowed = [weakref.ref(memory) for memory in tape.borrowed]
        self.nbytes = tape.nbytes if tape.can_replay else self.result.nbytes
        """The memory that it owns."""

    def replay(self) -> bool:
        """Does the step's work again, into `result`. Returns False instead if that could be wrong.

        That is if Python read a tensor's value during the step, or some of its memory is now freed.
        """
        memory = [reference() for reference in self._borrowed]
        if self._calls is None or None in memory:
            return False
        with torch.inference_mode():
            for call in self._calls:
                call()
        return True


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.borrowed: set[UntypedStorage] = set()
        self.can_replay = True
        self.nbytes = 0
        self._owned: set[UntypedStorage] = set()

    def __enter__(self) -> None:
        """The base class also saves and restores flags that all threads share.

        Two threads that record at once would leave those set, which turns `torch.compile` off.
        """
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        if (
            self.nbytes > _MAX_BYTES
            or operator is _aten.lift_fresh.default
            or _DATA_DEPENDENT.intersection(operator.tags)
            or any(kind not in (Tensor, Parameter) for kind in types)
        ):
            self.can_replay = False
        if self.can_replay and torch.Tag.inplace_view not in operator.tags:
            self._note(operator, args, kwargs, result)
        return result

    def _note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operator._schema.is_mutable:
            self.calls.append(self._bind(KERNELS.get(operator, operator), args, kwargs))
            return
        outputs = _tensors_in(result)
        is_view = operator.is_view or operator is _aten._unsafe_view.default
        if not outputs or (is_view and _C._is_alias_of(outputs[0], args[0])):  # `reshape` may copy.
            return
        self._owned.update(output.untyped_storage() for output in outputs)
        self.nbytes += sum(output.nbytes for output in outputs)
        if "empty" not in operator.__name__:
            call = self._bind(operator, args, kwargs)
            self.calls.append(partial(_call_into, self._keep(outputs), call))

    def _bind(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], object]:
        keywords = {name: self._keep(value) for name, value in kwargs.items()}
        return partial(function, *self._keep(args), **keywords)

    def _keep(self, value: Any) -> Any:
        """A new view of each tensor in `value`, because code may change a shape in place."""
        if isinstance(value, (list, tuple)):
            return [self._keep(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if (memory := value.untyped_storage()) in self._owned:
            return value.detach()
        self.borrowed.add(memory)
        alias = _C._construct_storage_from_data_pointer(
            memory.data_ptr(), memory.device, memory.nbytes()
        )
        return value.new_empty(0).set_(alias, value.storage_offset(), value.shape, value.stride())


class _HostReads(TorchFunctionMode):
    """Watches for the reads of a tensor's values that bypass the dispatcher."""

    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HOST_READS:
            self._tape.can_replay = False
        return function(*args, **(kwargs or {}))


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _call_into(outputs: list[Tensor], call: Callable[[], object]) -> None:
    for output, value in zip(outputs, _tensors_in(call()), strict=True):
        output.copy_(value)
