"""Checks just enough of a tensor to allocate an output. The native code checks the rest."""

from torch import Size

from spotweld._core.dispatch import require_tensor


def shape_of(operator: str, name: str, tensor: object, form: str) -> Size:
    """Returns the tensor's shape, which must have the rank of `form`, such as "[T, heads, D]"."""
    shape = require_tensor(operator, name, tensor).shape
    if len(shape) != form.count(",") + 1:
        raise ValueError(f"{operator}: {name} shape must be {form}, got {list(shape)}")
    return shape
