"""Softmax. The module is private so that `spotweld.softmax` can be the function."""

from torch import Tensor

from spotweld import _dispatch, _outputs

_softmax = _dispatch.define("softmax", ["x", "mask", "out!"], ["int dim"])


def softmax(
    x: Tensor, dim: int = -1, mask: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`exp(x - max) / sum` along `dim`, in one launch.

    A row with nothing left but -inf gives zeros, where `torch.softmax` gives NaN.

    Args:
        x: Any shape and strides, as float32, float16 or bfloat16.
        mask: Broadcasts to `x`, with no copy. A bool mask keeps the elements where it is True, and
            ignores the others even if they are NaN. One of float32 or the dtype of `x` is added.
        out: Where to write. It may be `x`.
    """
    y = _outputs.empty_like("softmax", x) if out is None else out
    _softmax((x, mask, y), (dim,), out is not None)
    return y
