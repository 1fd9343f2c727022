"""What Python must know of its arguments to allocate an output. The native code checks the rest."""

from torch import Size

from spotweld._core.dispatch import require_tensor


def shape_of(operator: str, name: str, tensor: object, form: str) -> Size:
    """`form` names the dimensions, as in "[T, heads, D]"."""
    shape = require_tensor(operator, name, tensor).shape
    if len(shape) != form.count(",") + 1:
        raise ValueError(f"{operator}: {name} shape must be {form}, got {list(shape)}")
    return shape
