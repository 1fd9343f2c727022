"""Comparisons and memory layouts that the tests share."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils import _pytree as pytree

from spotweld import check
from spotweld._blocks.speed import has_amx, kernels_of
from spotweld._core import native

HAS_GPU = torch.cuda.is_available() and bool(native.BUILD["cuda_version"])
HAS_WGMMA = HAS_GPU and native.export("has_wgmma")(0)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FP32_ROUNDOFF = 2.0**-24


def short_name(value):
    return str(value).removeprefix("torch.")


def may_use_amx(dtype):
    """Whether the CPU multiplies this dtype on AMX, where a prefill rounds its weights too."""
    return dtype == torch.bfloat16 and has_amx() and kernels_of(torch.empty(0)) == "avx512"


def raw(tensor):
    """The tensor as integers of the same size, in the same memory."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def assert_same_bits(actual, expected):
    """Compares tensors, Quantized tensors and tuples of them, on any devices."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(raw(ours.detach()).cpu(), raw(theirs.detach()).cpu())


def assert_equal(actual, expected, context):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wrong = actual != expected
    assert not wrong.any(), (
        f"{context}: {int(wrong.sum())} of {wrong.numel()} elements differ, from "
        f"{wrong.nonzero()[0].tolist()} to {wrong.nonzero()[-1].tolist()}"
    )


@contextmanager
def raises_fault(message):
    """For a bad value inside a tensor, which the CPU raises at once and a GPU later."""
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        yield
        check()


def assert_rounded_once(actual, exact, fp32_error):
    """Each element is within half a unit of its dtype of a value within `fp32_error` of `exact`."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    half_unit = info.eps / 2 * (exact.abs() + fp32_error).clamp(min=info.smallest_normal)
    error = (actual.double() - exact).abs()
    wrong = ~(error <= half_unit + fp32_error)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} elements are out of bounds, the first at "
        f"{wrong.nonzero()[0].tolist()}: {actual[wrong][0].item()} for {exact[wrong][0].item()}"
    )


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


def launches_of(call):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def _poisoned(shape, like):
    """A buffer of bytes 0xFF, which is NaN in every dtype that has one."""
    return torch.full(shape, -1, dtype=torch.int32, device=like.device).to(raw(like).dtype)


def offset(tensor):
    """Starts one element into its buffer, and ends where the buffer does."""
    view = _poisoned([tensor.numel() + 1], tensor)[1:].view(tensor.shape)
    return view.copy_(raw(tensor)).view(tensor.dtype)


def padded_rows(tensor, padding=16):
    """The first columns of wider rows."""
    if tensor.ndim == 0:
        return tensor
    *leading, width = tensor.shape
    view = _poisoned([*leading, width + padding], tensor)[..., :width]
    return view.copy_(raw(tensor)).view(tensor.dtype)


def oddly_padded_rows(tensor):
    return padded_rows(tensor, 3)


def spread(tensor):
    """Every dimension has gaps, so that no two can be merged."""
    buffer = _poisoned([2 * size + 1 for size in tensor.shape], tensor)
    view = buffer[(slice(1, None, 2),) * tensor.ndim]
    return view.copy_(raw(tensor)).view(tensor.dtype)


def column_major(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return raw(tensor).permute(axes).contiguous().permute(axes).view(tensor.dtype)


def framed(tensor, aligned):
    """A copy with NaN on all four sides. If `aligned`, its rows start on multiples of 16 bytes."""
    *leading, width = tensor.shape
    step = 16 if tensor.element_size() == 1 else 8
    left, pitch = (step, (width // step + 3) * step) if aligned else (3, width // 2 * 2 + 7)
    size = [*(rows + 4 for rows in leading), pitch]
    buffer = _poisoned(size, tensor)
    view = buffer[(*[slice(2, -2)] * len(leading), slice(left, left + width))]
    return view.copy_(raw(tensor)).view(tensor.dtype)


def assert_nothing_written_around(out):
    raw(out).fill_(-1)
    assert (out.new_empty(0, dtype=torch.uint8).set_(out.untyped_storage()) == 0xFF).all()


LAYOUTS = [offset, padded_rows, oddly_padded_rows, spread, column_major]
"""Each gives a copy of a tensor with other strides or alignment, with NaN in the gaps."""
