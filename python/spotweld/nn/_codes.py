"""A weight's FP8 codes without their scales, which is the form of a shard or offloaded weight."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten
_DATA: Any = Tensor.data

_MOVES = {
    *(aten._pin_memory, aten._to_copy, aten.cat, aten.clone, aten.constant_pad_nd, aten.copy_),
    *(aten.empty_like, aten.is_pinned, aten.new_empty, aten.new_zeros, aten.record_stream),
}
"""The operators, besides views, that sharding and offloading apply to a parameter."""

_NO_MEMORY = (
    "QuantizedLinear: weight must be dequantized to be shared as plain memory, got its storage, "
    "which is empty. Use weight.dequantize()."
)


class Wrapper(Tensor):
    """A tensor subclass that holds a weight's codes. `_run` handles each operator on it."""

    codes: Tensor
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def _wrap(cls, codes: Tensor, like: Tensor, dtype: torch.dtype) -> Self:
        """Wraps `codes` in a tensor that has the shape and strides of `like`."""
        # A view is an inference tensor only if its base is, whichever mode it is made in.
        with torch.inference_mode(codes.is_inference()):
            self = Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=dtype,
                device=codes.device,
            )
        # `plain.data = self` runs no operator, and would leave that tensor with a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, _NO_MEMORY)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        # In inference mode, operators such as `to` and `chunk` arrive before they are broken up.
        result = function.decompose(*arguments, **keywords)
        return cls._run(function, arguments, keywords) if result is NotImplemented else result

    @classmethod
    def _run(cls, function: Any, arguments: Any, keywords: Any) -> Any:
        raise NotImplementedError

    def _become(self, other: Self) -> None:
        """Takes over the contents of `other`, as `tensor.data = other` does for a plain tensor."""
        _DATA.__set__(self, other)
        self.codes.data = other.codes
        vars(self).update(vars(other), codes=self.codes)

    def data_ptr(self) -> int:
        """Returns null, since the values are not in memory. Offloading needs some answer."""
        return 0

    def is_shared(self) -> bool:
        return bool(self.codes.is_shared())


class Codes(Wrapper):
    """Codes that can be moved, split and gathered. An operator that needs values raises.

    Attributes:
        origin: For a shard, the row and column of the whole weight at which it starts.
    """

    __module__ = "spotweld.nn"

    origin: tuple[int, int]

    def __new__(
        cls, data: Tensor, requires_grad: bool = False, origin: tuple[int, int] = (0, 0)
    ) -> Self:
        """Takes `Parameter`'s arguments, as offloading rebuilds a parameter through its class."""
        codes = data.codes if isinstance(data, Wrapper) else data
        if codes.itemsize != 1:
            raise ValueError(
                f"QuantizedLinear: weight must be rebuilt from its codes, got {codes.dtype}. Use "
                "load_state_dict for codes, and weight.copy_ for values."
            )
        self = cls._wrap(codes.detach(), codes, codes.dtype)
        self.origin = origin
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Codes):
            refuse_values("an assignment")
        self._become(other)

    @classmethod
    def _run(cls, function: Any, arguments: Any, keywords: Any) -> Any:
        operator = function.overloadpacket
        if function.name() == "c10d::scatter_":  # Not every back end can send FP8 tensors.
            as_bytes = pytree.tree_map_only(cls, lambda t: t.codes.view(torch.uint8), arguments)
            return arguments[0], function(*as_bytes, **keywords)[1]
        tensors = [t for t in pytree.tree_leaves((arguments, keywords)) if isinstance(t, Tensor)]
        first = tensors[0]
        is_move = function.is_view or operator in _MOVES
        if not is_move or not all(isinstance(t, cls) for t in tensors):
            refuse_values(function)
        result = function(*pytree.tree_map_only(cls, lambda t: t.codes, arguments), **keywords)
        if operator is aten.copy_:
            return first

        def wrap(codes: Tensor) -> Tensor:
            if codes.dtype != first.dtype:
                refuse_values(function)
            return cls(codes, origin=first.origin)  # type: ignore[attr-defined]

        return pytree.tree_map_only(Tensor, wrap, result)

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Any, strides: Any, module: Any, policy: Any
    ) -> Any:
        """Gives FSDP bytes, which mixed precision does not cast, padded to equal shards."""
        missing = -(-shape[0] // mesh.size()) - len(self) if self.shape[1] == shape[1] else 0
        part = self.codes.view(torch.uint8)
        return (torch.nn.functional.pad(part, (0, 0, 0, missing)) if missing else part,), None

    def fsdp_post_all_gather(self, parts: Any, *rest: Any, out: Tensor | None = None) -> Any:
        if out is not None:  # `out` is already a view of the gathered bytes.
            return None
        return Codes(parts[0].view(self.dtype), origin=self.origin), parts

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, int]]:
        return ["codes"], self.origin

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], origin: Any, *layout: Any) -> "Codes":
        return Codes(parts["codes"], origin=origin)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles the codes as bytes, because `pickle.loads` cannot read an FP8 tensor."""
        return Codes._from_bytes, (self.codes.view(torch.uint8), self.dtype, self.origin)

    @classmethod
    def _from_bytes(cls, codes: Tensor, dtype: torch.dtype, origin: tuple[int, int]) -> Self:
        return cls(codes.view(dtype), origin=origin)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Codes(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def refuse_values(function: object) -> NoReturn:
    raise ValueError(
        f"QuantizedLinear: weight must be whole, and not sharded or offloaded, for {function}, got "
        "codes without their scales. Use state_dict and load_state_dict. To cut a whole weight "
        "into chunks of values, call dequantize() first."
    )
