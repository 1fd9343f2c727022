"""A stand-in for CUDA graphs on the CPU, with the same restrictions.

It records operators with the memory that they use, and replays them without the Python around them.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_FORBIDDEN_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.nondeterministic_seeded,
}
_FORBIDDEN = (aten.lift_fresh.default, aten.nonzero.default, aten.masked_select.default)
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten.empty_strided,
    aten.new_empty_strided,
)


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operator not in _FORBIDDEN, operator
        assert not _FORBIDDEN_TAGS & set(operator.tags), operator
        if operator.is_view or operator.overloadpacket in (*_ALLOCATIONS, aten._unsafe_view):
            return operator(*args, **kwargs)
        operands = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        assert not any(getattr(x, "is_meta", False) for x in tree_leaves(operands)), operator
        if operator._schema.is_mutable:  # A capture runs nothing.
            self.launches.append((operator, operands, None))
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        result = operator(*args, **kwargs)
        self.launches.append((operator, operands, [x.detach() for x in tree_leaves(result)]))
        return result


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.numpy), function
        return function(*args, **(kwargs or {}))


class CpuRecorder:
    def __init__(self):
        self.operators = []
        """The names of the operators in the latest graph."""

    def capture(self, step):
        # A tensor that is made with no device would be on the host, which a graph cannot read.
        with torch.device("meta"), _NoReading(), _Recording() as recording:
            result = step()
        self.operators = [launch[0].overloadpacket.__name__ for launch in recording.launches]

        def replay():
            with torch.inference_mode():
                for operator, (args, kwargs), outputs in recording.launches:
                    values = operator(*args, **kwargs)
                    for output, value in zip(outputs or (), tree_leaves(values), strict=False):
                        output.copy_(value)
            return result

        return replay
