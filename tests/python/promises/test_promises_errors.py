"""Bad input gets a clear error before anything is written."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from arguments import blank_like, clone, map_inputs, results, tensor_names
from helpers import assert_same_bits, raw
from row_operators import ROW_OPERATORS
from spotweld import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, Quantized

every_operator = pytest.mark.parametrize("op", ROW_OPERATORS, ids=repr)
SHAPE = (2, 5, 96)
INTEGERS = ("position_ids", "top_k", "seed", "offset")
OUT = r"\w*out(\.\w+)?"
FOLLOWERS = {"k": "k_weight|k_out", "cos": "sin"}
"""Arguments with a size that is free, and the ones that have to match it."""


def assert_refused(op, arguments, buffers, subject):
    before = clone(buffers)
    pattern = rf"^{op.function.__name__}: {subject}.* must be .+, got .+"
    with pytest.raises(ValueError, match=pattern):
        op(arguments, buffers)
    if buffers is not None:
        assert_same_bits(buffers, before)


def good_call(op, device):
    arguments = op.make(SHAPE, torch.bfloat16, device)
    return arguments, blank_like(op(arguments))


def placed(arena, start, tensor):
    """A tensor of the same shape and dtype, from byte `start` of `arena`."""
    size = tensor.numel() * tensor.element_size()
    return arena[start : start + size].view(tensor.dtype).view(tensor.shape)


def with_each_output(buffers, change):
    """The buffers, with `change` applied to one of them at a time."""
    parts = results(buffers)
    for index in range(len(parts)):
        changed = tuple(map_inputs(dict(enumerate(parts)), change, only=index).values())
        yield changed if isinstance(buffers, tuple) else changed[0]


@every_operator
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int16, torch.bool], ids=str)
def test_unsupported_dtype(op, dtype, default_device):
    arguments, buffers = good_call(op, default_device)
    for name in tensor_names(arguments):
        if isinstance(arguments[name], Quantized) and dtype.itemsize > 1:
            continue  # Wider codes would change its shape, which is reported first.
        if (name, dtype) == ("mask", torch.bool) or (name in INTEGERS and dtype == torch.int64):
            continue
        bad = map_inputs(arguments, lambda tensor: raw(tensor).to(dtype), only=name)
        assert_refused(op, bad, buffers, rf"{name}(\.data)? dtype")


@every_operator
def test_mismatched_dtype(op, default_device):
    arguments, buffers = good_call(op, default_device)
    for name in tensor_names(arguments)[1:]:
        if op.draws and name not in INTEGERS:
            continue  # These take any activation dtype.
        bad = map_inputs(arguments, torch.Tensor.half, only=name)
        assert_refused(op, bad, buffers, f"{name} dtype")
    for bad in with_each_output(buffers, lambda t: raw(t).to(torch.int8)):
        assert_refused(op, arguments, bad, f"{OUT} dtype")


@every_operator
def test_wrong_shape(op, default_device):
    def wider(tensor):
        return torch.cat([raw(tensor)] * 2, -1).view(tensor.dtype)

    def more_rows(tensor):
        return torch.cat([torch.atleast_2d(raw(tensor))] * 3, -2).view(tensor.dtype)

    arguments, buffers = good_call(op, default_device)
    for change in (wider, more_rows):
        for name in tensor_names(arguments)[1:]:
            if (op.name, name, change) == ("qk_norm_rope", "q_weight", wider):
                continue  # That is the weight of a norm across its two heads.
            subject = f"({name}|{FOLLOWERS[name]})" if name in FOLLOWERS else name
            if op.is_matmul and (name, change) == ("weight", more_rows):
                subject = "bias"  # N is free, and the bias has to match it.
            bad = map_inputs(arguments, change, only=name)
            assert_refused(op, bad, buffers, f"{subject} shape")
        for bad in with_each_output(buffers, change):
            assert_refused(op, arguments, bad, f"{OUT} shape")


UNUSUAL = {
    "complex": lambda tensor: raw(tensor).to(torch.complex64),
    "conjugated": lambda tensor: raw(tensor).to(torch.complex64).conj(),
    "sparse": lambda tensor: tensor.to_sparse(),
    "compressed": lambda tensor: torch.ones(2, 96, dtype=tensor.dtype).to_sparse_csr(),
    "nested": lambda tensor: torch.nested.nested_tensor([tensor, tensor]),
    "jagged": lambda tensor: torch.nested.nested_tensor([tensor, tensor], layout=torch.jagged),
}


@every_operator
@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")
def test_a_complex_sparse_or_nested_tensor(op, change):
    arguments, buffers = good_call(op, "cpu")
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            assert_refused(op, arguments | {name: change(value)}, None, name)
    if isinstance(buffers, torch.Tensor):
        with pytest.raises(ValueError, match=f"^{op.function.__name__}: out .*must be"):
            op(arguments, change(buffers))


@every_operator
def test_a_forward_mode_gradient_is_not_dropped(op):
    arguments = op.make(SHAPE, torch.float32, "cpu")
    with forward_ad.dual_level():
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                dual = forward_ad.make_dual(value, torch.ones_like(value))
                with pytest.raises(ValueError, match="must be free of forward-mode gradients"):
                    op(arguments | {name: dual})


@every_operator
def test_not_a_tensor(op):
    arguments, buffers = good_call(op, "cpu")
    for name in tensor_names(arguments):
        assert_refused(op, {**arguments, name: [1.0]}, buffers, name)
    first = tensor_names(arguments)[0]
    with pytest.raises(ValueError, match=f": {first} must be .*, got NoneType"):
        op({**arguments, first: None})


@every_operator
@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("cpu", "meta"),
        pytest.param("cpu", "cuda", marks=pytest.mark.cuda),
        pytest.param("cuda", "cpu", marks=pytest.mark.cuda),
    ],
)
def test_mixed_devices(op, here, there):
    arguments, buffers = good_call(op, here)
    for name in tensor_names(arguments)[1:]:
        bad = map_inputs(arguments, lambda tensor: tensor.to(there), only=name)
        assert_refused(op, bad, buffers, f"{name} device")
    for bad in with_each_output(buffers, lambda tensor: tensor.to(there)):
        with pytest.raises(ValueError, match=f"{OUT} device must be"):
            op(arguments, bad)


@every_operator
def test_an_output_that_overlaps_itself(op, default_device):
    arguments, buffers = good_call(op, default_device)
    for bad in with_each_output(buffers, lambda tensor: tensor[:1].expand(tensor.shape)):
        assert_refused(op, arguments, bad, f"{OUT} strides")


@every_operator
def test_an_output_that_partly_overlaps_an_input(op, default_device):
    arena = torch.zeros(2**14, dtype=torch.uint8, device=default_device)
    arguments, buffers = good_call(op, default_device)
    for name in tensor_names(arguments):
        moved = map_inputs(arguments, partial(placed, arena, 8), only=name)
        for bad in with_each_output(buffers, partial(placed, arena, 0)):
            assert_refused(op, moved, bad, f"{OUT} memory(?=.* {name})")


@pytest.mark.parametrize(
    "op", [op for op in ROW_OPERATORS if op.two_results and not op.has_heads], ids=repr
)
def test_two_outputs_in_one_buffer(op, default_device):
    arguments, buffers = good_call(op, default_device)
    assert_refused(op, arguments, (buffers[0], buffers[0]), "residual_out memory")


@pytest.mark.parametrize("op", [op for op in ROW_OPERATORS if op.takes_quant], ids=repr)
@pytest.mark.parametrize(
    "scheme", [FP8_GROUP, FP8_TENSOR, FP8_BLOCK], ids=["fp8_group", "fp8_tensor", "fp8_block"]
)
def test_a_quantized_output_that_overlaps(op, scheme, default_device):
    """Scales that span rows take a second step, and its faults too come before any write."""
    arguments = {**op.make(SHAPE, torch.bfloat16, default_device), "quant": scheme}
    *sums, q = results(blank_like(op(arguments)))

    def assert_parts_refused(arguments, sums, parts, subject):
        bad = Quantized(parts["data"], parts["scale"], scheme)
        assert_refused(op, arguments, (*sums, bad) if sums else bad, subject)

    arena = torch.zeros(2**14, dtype=torch.uint8, device=default_device)
    parts = {"data": q.data, "scale": q.scale}
    for part in parts:
        moved = map_inputs(parts, partial(placed, arena, 0), only=part)
        for name in tensor_names(arguments):
            inputs = map_inputs(arguments, partial(placed, arena, 0), only=name)
            assert_parts_refused(inputs, sums, moved, f"out.{part} memory(?=.* {name})")
        if sums:
            assert_parts_refused(arguments, [placed(arena, 0, *sums)], moved, "residual_out memory")
    assert_parts_refused(
        arguments, sums, map_inputs(parts, partial(placed, arena, 0)), "out.scale memory"
    )
    repeated = {**parts, "data": q.data[:1].expand(q.shape)}
    assert_parts_refused(arguments, sums, repeated, "out.data strides")


@pytest.mark.parametrize("op", [op for op in ROW_OPERATORS if "norm" in op.name], ids=repr)
@pytest.mark.parametrize("eps", [-1e-6, float("nan"), float("inf"), 1e60, "small", None])
def test_eps_out_of_range(op, eps, default_device):
    arguments, buffers = good_call(op, default_device)
    name = "epsilon" if "input" in arguments else "eps"
    assert_refused(op, {**arguments, name: eps}, buffers, name)
