"""Operators of any shape are accurate, take any strides, and give the same bits on every CPU.

test_promises_values.py holds the row operators to the same promises, over many more shapes.
"""

from itertools import product

import pytest
import torch

from arguments import blank_like, clone, map_inputs, results, tensor_names
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_nothing_written_around,
    assert_same_bits,
    framed,
    may_use_amx,
    short_name,
)
from operators import OTHER_OPERATORS

every_operator = pytest.mark.parametrize("op", OTHER_OPERATORS, ids=repr)


@every_operator
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_accurate(op, dtype, device):
    arguments = op.example(device, dtype)
    op.check(op.expected(arguments), **arguments)


@every_operator
def test_strides_and_alignment_of_each_argument(op, device):
    arguments = op.example(device)
    expected = op.expected(arguments)
    for layout, name in product(LAYOUTS, tensor_names(arguments)):
        call = map_inputs(clone(arguments), layout, only=name)
        op.assert_layout_changes_nothing(arguments, op(call), expected)
        if name in op.updates:
            assert_nothing_written_around(call[name])


@pytest.mark.parametrize("op", [op for op in OTHER_OPERATORS if not op.updates], ids=repr)
def test_strides_and_alignment_of_the_outputs(op, device):
    arguments = op.example(device)
    expected = op(arguments)
    for layout in [*LAYOUTS, lambda tensor: framed(tensor, aligned=True)]:
        buffers = blank_like(expected, layout)
        for buffer in results(buffers):
            buffer.fill_(
                77
            )  # A blank buffer would already hold the -1 that pads a list of indices.
        op(arguments, buffers)
        op.assert_layout_changes_nothing(arguments, buffers, expected)
        for buffer in results(buffers):
            assert_nothing_written_around(buffer)


@every_operator
def test_empty_input(op, device):
    arguments = op.make(op.sizes.empty, torch.bfloat16, device)
    parts = results(op.expected(arguments))
    if op.updates:
        assert_same_bits(parts, [arguments[name] for name in op.updates])
    else:
        usual = results(op(op.example(device)))
        assert [part.shape for part in parts] == [(0, *part.shape[1:]) for part in usual]


@every_operator
def test_cpu_builds_and_thread_counts_agree(op, limit_cpu):
    arguments = op.make(op.sizes.large, torch.bfloat16, "cpu")
    limit_cpu("avx512", 1)
    best = op.expected(arguments)
    limit_cpu("baseline", 1)
    baseline = op.expected(arguments)
    for backend, threads in [("avx2", 3), ("avx512", 2)]:
        limit_cpu(backend, threads)
        # AMX rounds in its own way, so its result need only be the same with other threads.
        on_amx = op.uses_amx and may_use_amx(torch.bfloat16)
        assert_same_bits(op.expected(arguments), best if on_amx else baseline)
