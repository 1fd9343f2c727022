"""`merge_attention`. The table of operators covers its layouts and its place in PyTorch."""

from math import inf, nan

import pytest
import torch

from arguments import clone
from helpers import DTYPES, assert_same_bits, short_name
from merges import check_merge, merge_call
from spotweld import attention, merge_attention, reference


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("width", [1, 7, 72, 128, 512, 4097])
def test_any_width_and_in_place(dtype, width, device):
    original = merge_call(11, dtype, device, width=width)
    expected = merge_attention(**original)
    check_merge(expected, **original)
    for out, lse in [("out_a", "lse_a"), ("out_b", "lse_b"), ("out_a", None)]:
        arguments = clone(original)
        result = merge_attention(**arguments, out=(arguments[out], arguments.get(lse)))
        assert result[0] is arguments[out]
        assert_same_bits(result, expected)


def test_a_row_is_the_same_in_any_batch_and_either_order(device):
    out_a, lse_a, out_b, lse_b = merge_call(300, torch.bfloat16, device).values()
    out, lse = merge_attention(out_a, lse_a, out_b, lse_b)
    assert_same_bits(merge_attention(out_b, lse_b, out_a, lse_a), (out, lse))
    one_row = [tensor[299, 1] for tensor in (out_a, lse_a, out_b, lse_b)]
    assert_same_bits(merge_attention(*one_row), (out[299, 1], lse[299, 1]))


@pytest.mark.parametrize("empty", [-inf, inf])
@pytest.mark.parametrize("function", [merge_attention, reference.merge_attention])
def test_empty_parts(function, empty, device):
    out, lse, garbage, no_keys = merge_call(4, torch.float32, device).values()
    garbage.fill_(nan), no_keys.fill_(empty)
    for result in (function(out, lse, garbage, no_keys), function(garbage, no_keys, out, lse)):
        assert_same_bits([part.float() for part in result], [out, lse])
    for other in (no_keys, -no_keys):
        out, lse = function(garbage, no_keys, garbage, other)
        assert not out.any()
        assert (lse == -inf).all()


def test_huge_lses(device):
    arguments = merge_call(1, torch.float32, device, heads=6)
    arguments["lse_a"][0] = torch.tensor([3e38, 3e38, -3e38, 1e6, -1e6, 5e4])
    arguments["lse_b"][0] = torch.tensor([3e38, -3e38, -3e38, 1e6 + 1, -1e6 - 2, 200])
    check_merge(merge_attention(**arguments), **arguments)


@pytest.mark.parametrize("name", ["out_a", "lse_a", "out_b", "lse_b"])
def test_nan_stays_visible_and_in_its_row(name, device):
    arguments = merge_call(3, torch.bfloat16, device, heads=1)
    arguments[name][1] = nan
    out, lse = merge_attention(**arguments)
    assert out.isnan().sum((1, 2)).tolist() == [0, 64, 0]
    assert lse.isnan().flatten().tolist() == [False, name.startswith("lse"), False]


def test_a_shared_prefix(device):
    """Three requests share 40 keys, and the second has no keys of its own."""
    q, sinks = torch.randn(3, 1, 4, 64, device=device), torch.randn(4, device=device)
    prefix, own = (
        torch.randn(2, 1, 40, 2, 64, device=device),
        torch.randn(2, 3, 9, 2, 64, device=device),
    )
    lengths = torch.tensor([9, 0, 4], device=device)
    shared = attention(q.transpose(0, 1), *prefix, sinks=sinks, return_lse=True)
    private = attention(q, *own, key_lengths=lengths, return_lse=True)
    result = merge_attention(*(part.transpose(0, 1) for part in shared), *private)

    whole = torch.cat([prefix.expand(-1, 3, -1, -1, -1), own], 2)
    expected = reference.attention(
        q, *whole, sinks=sinks, key_lengths=40 + lengths, return_lse=True
    )
    torch.testing.assert_close(list(result), [part.float() for part in expected])


def test_a_ring_accumulates_in_place(device):
    q, k, v = torch.randn(3, 2, 24, 2, 32, device=device)
    total = torch.full_like(q, nan), torch.full_like(q[..., 0], -inf)
    for keys, values in zip(k.chunk(4, 1), v.chunk(4, 1), strict=True):
        merge_attention(*total, *attention(q, keys, values, return_lse=True), out=total)
    expected = reference.attention(q, k, v, return_lse=True)
    torch.testing.assert_close(list(total), [part.float() for part in expected])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("out_a", lambda a: a["out_a"].double(), "out_a dtype must be float32, float16 or"),
        ("out_a", lambda a: a["out_a"][..., :0], "out_a head size must be at least 1"),
        ("out_b", lambda a: a["out_b"].float(), "out_b dtype must be bfloat16"),
        ("out_b", lambda a: a["out_b"][1:], r"out_b shape must be \[5, 3, 64\]"),
        ("lse_a", lambda a: a["lse_a"].T, r"lse_a shape must be \[5, 3\]"),
        ("lse_b", lambda a: a["lse_b"].bfloat16(), "lse_b dtype must be float32"),
        ("lse_b", lambda a: None, "lse_b must be a tensor"),
        ("out", lambda a: a["out_a"], r"out must be a pair \(result, lse\)"),
        ("out", lambda a: (None, a["lse_a"][:4].clone()), r"lse shape must be \[5, 3\]"),
        (
            "out",
            lambda a: (None, a["lse_b"].view(3, 5).T),
            "lse memory must be the same as or apart",
        ),
    ],
)
def test_a_bad_argument(name, change, message, default_device):
    arguments = merge_call(5, torch.bfloat16, default_device)
    with pytest.raises(ValueError, match=f"^merge_attention: {message}"):
        merge_attention(**arguments | {name: change(arguments)})
