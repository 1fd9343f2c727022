"""The promises of layouts and of PyTorch, for the operators of the DSA block."""

from itertools import product

import pytest
import torch

from dsa_calls import (
    BF16,
    CALLS,
    CHECKS,
    attention_call,
    head_linear_call,
    rows_of,
    scores_call,
    select_call,
)
from helpers import (
    LAYOUTS,
    assert_nothing_written_around,
    assert_same_bits,
    compiled,
    framed,
    launches_of,
    raw,
)
from operators import clone, map_inputs, tensor_names
from spotweld import dsa


def each_of(operators):
    return pytest.mark.parametrize("operator", operators, ids=lambda operator: operator.__name__)


def assert_as_good(operator, result, expected, arguments):
    """A GPU has other kernels for unaligned rows, whose sums have another order."""
    if operator in (dsa.index_write, dsa.select_tokens) or not result.is_cuda:
        assert_same_bits(result, expected)
    else:
        CHECKS[operator](result, arguments)


@each_of(CALLS)
def test_strides_and_alignment_of_inputs(operator, device):
    arguments = CALLS[operator](device)
    expected = operator(**clone(arguments))
    for change, name in product(LAYOUTS, tensor_names(arguments)):
        call = map_inputs(clone(arguments), change, only=name)
        result = operator(**call)
        assert_as_good(operator, result, expected, arguments)
        if operator is dsa.index_write and name in ("keys", "pools"):
            assert_nothing_written_around(call[name])


@each_of(CHECKS)
def test_out_is_all_that_is_written_and_is_returned(operator, device):
    arguments = CALLS[operator](device)
    before = clone(arguments)
    expected = operator(**arguments)
    for change in [*LAYOUTS, lambda tensor: framed(tensor, aligned=True)]:
        out = change(torch.full_like(expected, 77))
        version = out._version
        assert operator(**arguments, out=out) is out
        assert out._version == version + 1
        assert_as_good(operator, out, expected, arguments)
        assert_nothing_written_around(out)
    for name in tensor_names(arguments):
        assert_same_bits(arguments[name], before[name])


@each_of(CALLS)
def test_no_tokens(operator, device):
    arguments = rows_of(CALLS[operator](device), slice(0))
    result = operator(**arguments)
    if operator is dsa.index_write:
        assert all(part.isnan().all() for part in result)
    else:
        assert result.shape == (0, *operator(**CALLS[operator](device)).shape[1:])
    if device.type == "cuda":
        assert not launches_of(lambda: operator(**arguments))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("operator", "make", "size"),
    [
        *((dsa.index_scores, scores_call, size) for size in ("heads", "width")),
        *((dsa.sparse_attention, attention_call, size) for size in ("heads", "keys")),
        *((dsa.head_linear, head_linear_call, size) for size in ("heads", "n", "k")),
    ],
)
def test_other_empty_axes(operator, make, size, dtype, device):
    arguments = make(device, dtype=dtype, **{size: 0})
    CHECKS[operator](operator(**arguments), arguments)


def test_a_selection_with_no_pools(device):
    arguments = select_call(device, pools=0)
    indices = dsa.select_tokens(**arguments)
    assert indices[0, :4].tolist() == [0, 1, 2, -1]
    CHECKS[dsa.select_tokens](indices, arguments)


def make_sized(operator, device, tokens):
    size = {"lengths": (tokens, 3, 9)} if operator is dsa.index_write else {"tokens": tokens}
    return clone(CALLS[operator](device, **size))


@each_of(CALLS)
def test_compiles_with_dynamic_shapes(operator, default_device):
    """The compiler ties sizes that are equal in the first call, so those that change are not."""
    function = compiled(operator, dynamic=True)
    for count, tokens in enumerate([43, 7, 21]):
        arguments = make_sized(operator, default_device, tokens)
        expected = operator(**clone(arguments))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_same_bits(function(**arguments), expected)


@each_of([operator for operator in CALLS if operator is not dsa.select_tokens])
def test_forward_takes_grad_and_backward_raises(operator, default_device):
    arguments = CALLS[operator](default_device)
    expected = operator(**clone(arguments))
    next(iter(arguments.values())).requires_grad_()
    result = operator(**arguments)
    assert_same_bits(result, expected)
    with pytest.raises(RuntimeError, match="inference only"):
        result[0].sum().backward()


@each_of(CHECKS)
def test_meta_tensors(operator):
    arguments = CALLS[operator]("cpu")
    expected = operator(**arguments)
    result = operator(**map_inputs(arguments, lambda tensor: tensor.to("meta")))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


def copy_tensors(target, source):
    for name in tensor_names(target):
        raw(target[name]).copy_(raw(source[name]))


@each_of(CALLS)
def test_runs_on_the_current_stream(operator, gpu):
    source, arguments = (CALLS[operator](gpu) for _ in range(2))
    expected = operator(**clone(source))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        copy_tensors(arguments, source)
        result = operator(**arguments)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@each_of(CALLS)
def test_a_cuda_graph_replays_on_new_values_and_pages(operator, gpu):
    fresh, arguments = (CALLS[operator](gpu) for _ in range(2))
    expected = operator(**clone(fresh))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = operator(**arguments)
    copy_tensors(arguments, fresh)
    graph.replay()
    assert_same_bits(result, expected)


@each_of(CALLS)
def test_one_launch_and_one_to_merge_split_keys(operator, gpu):
    arguments = CALLS[operator](gpu)
    launches = launches_of(lambda: operator(**arguments))
    assert len(launches) == (2 if operator is dsa.sparse_attention else 1)


@each_of(CALLS)
def test_thread_counts_agree(operator, limit_cpu):
    arguments = make_sized(operator, "cpu", 300 if operator is dsa.index_write else 40)
    limit_cpu("avx2", 1)
    expected = operator(**clone(arguments))
    limit_cpu("avx2", 3)
    assert_same_bits(operator(**arguments), expected)
