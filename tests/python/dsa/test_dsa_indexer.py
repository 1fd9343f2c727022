"""The values of the indexer's operators: keys and pools, their scores, and the selection."""

import pytest
import torch

from arguments import clone
from dsa_calls import (
    NO_PAGE,
    check_index_write,
    check_scores,
    check_selection,
    rows_of,
    scores_call,
    select_call,
    with_int64,
    write_call,
)
from helpers import DTYPES, assert_same_bits, short_name
from spotweld import reference
from spotweld.dsa import index_scores, index_write, select_tokens

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


@every_dtype
@pytest.mark.parametrize(
    ("pool_size", "width"), [(4, 128), (1, 64), (3, 20), (16, 136), (64, 7), (4, 1), (2, 300)]
)
def test_keys_and_pools(pool_size, width, dtype, device):
    lengths = (5 * pool_size + 1, 1, 2 * pool_size, 3 * pool_size - 1)
    check_index_write(write_call(device, lengths, width, pool_size, dtype))


@every_dtype
def test_the_cache_has_a_dtype_of_its_own(dtype, device):
    for cache_dtype in DTYPES:
        check_index_write(with_int64(write_call(device, dtype=dtype, cache_dtype=cache_dtype)))


def test_large_means_and_gates(device):
    arguments = write_call(device, dtype=torch.float32)
    arguments["key"] += 1024
    arguments["gate"] = arguments["gate"] + 200 * arguments["gate"][0].sign()
    check_index_write(arguments)


def test_padding_writes_nothing(device):
    arguments = write_call(device, lengths=(9, 8, 14))
    padding = arguments["seq_ids"] == 1
    arguments["positions"][padding], arguments["seq_ids"][padding] = -1, NO_PAGE
    arguments["key"][padding] = torch.nan
    check_index_write(arguments)


@every_dtype
@pytest.mark.parametrize("pool_size", [3, 4, 16])
def test_the_order_and_the_split_of_tokens_change_no_bit(pool_size, dtype, device):
    arguments = write_call(device, (70, 33, 5), 128, pool_size, torch.float32, dtype)
    expected = index_write(**clone(arguments))
    shuffled = torch.randperm(108, device=device)
    assert_same_bits(index_write(**rows_of(clone(arguments), shuffled)), expected)
    interleaved = arguments["positions"].argsort(stable=True)
    for size in (1, 7, 40):
        in_parts = clone(arguments)
        for rows in interleaved.split(size):
            index_write(**rows_of(in_parts, rows.flip(0)))
        assert_same_bits((in_parts["keys"], in_parts["pools"]), expected)


def test_without_seq_ids_each_token_has_its_own_row(device):
    arguments = write_call(device, lengths=(9, 9, 9))
    expected = index_write(**clone(arguments))
    for position in range(9):
        step = rows_of(arguments, arguments["positions"] == position)
        result = index_write(**step | {"seq_ids": None})
    assert_same_bits(result, expected)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "width", "pool_size", "in_page"),
    [
        (32, 128, 4, 16),
        (3, 128, 1, 16),
        (40, 128, 3, 1),
        (40, 64, 16, 1),
        (32, 8, 4, 5),
        (3, 20, 4, 16),
        (32, 136, 4, 1),
    ],
)
def test_scores(heads, width, pool_size, in_page, dtype, device):
    lengths = (101 * pool_size + 1, pool_size, 32 * pool_size)
    for tokens in (1, 17):
        arguments = scores_call(device, tokens, lengths, heads, width, pool_size, in_page, dtype)
        check_scores(index_scores(**arguments), arguments)
    arguments = with_int64(arguments) | {"scale": -0.3, "weights": arguments["weights"].to(dtype)}
    check_scores(index_scores(**arguments), arguments)


@pytest.mark.parametrize("heads", [32, 40])
def test_scores_of_long_runs(heads, default_device):
    """On a GPU, enough that each warp takes several turns of pools."""
    tokens, length = (300, 8001) if default_device.type == "cuda" else (6, 2401)
    arguments = scores_call(default_device, tokens, (length, 1000), heads)
    scores = index_scores(**arguments)
    check_scores(scores, arguments)
    for rows in (slice(0, 1), slice(1, 17)):
        assert_same_bits(index_scores(**rows_of(arguments, rows)), scores[rows])


@every_dtype
def test_nan_stays_in_the_scores_of_its_token_or_pool(dtype, device):
    arguments = scores_call(device, dtype=dtype)
    arguments["q"][2, 30, 100] = arguments["q"][3, 0, 0] = torch.nan
    arguments["pools"][arguments["block_table"][0, 1], 3, 9] = torch.nan
    expected = reference.index_scores(**arguments).isnan()
    assert expected.sum(-1).tolist() == [1, 0, 17, 0, 0]
    assert torch.equal(index_scores(**arguments).isnan(), expected)


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize(
    ("pools", "k", "pool_size"),
    [
        (1, 1, 1),
        (1, 512, 4),
        (2, 1, 16),
        (33, 5, 3),
        (513, 512, 4),
        (700, 40, 16),
        (1025, 1024, 1),
        (3000, 300, 3),
        (5000, 2048, 1),
        (40000, 512, 4),
    ],
)
def test_selection(pools, k, pool_size, tail, device):
    arguments = select_call(device, 5, pools, k * pool_size, pool_size) | {"tail": tail}
    check_selection(select_tokens(**arguments), arguments)


def awkward_scores(pools):
    def drawn_from(*values):
        return torch.tensor(values)[torch.randint(len(values), (pools,))]

    def sprinkled(value, share):
        return torch.randn(pools).masked_fill(torch.rand(pools) < share, value)

    def of_bits(low, high):
        return torch.randint(low, high, (pools,), dtype=torch.int32).view(torch.float32)

    inf, nan, rising = torch.inf, torch.nan, torch.arange(float(pools))
    rows = [drawn_from(value) for value in (1.5, 0.0, inf, -inf, nan)]
    rows += [drawn_from(0.0, -0.0), drawn_from(inf, nan, -nan, 3e38), drawn_from(-inf, -3e38)]
    rows += [sprinkled(value, share) for value in (inf, -inf, nan, -0.0) for share in (0.02, 0.97)]
    rows += [of_bits(0, 5) * drawn_from(1.0, -1.0), of_bits(0, 2**23), of_bits(-(2**31), 2**31 - 1)]
    rows += [of_bits(0x3F800000, 0x3F800003), torch.randn(pools).round(), rising, -rising]
    return torch.stack(rows)


@pytest.mark.parametrize(("pools", "k"), [(50, 7), (3001, 512), (3001, 1500)])
def test_selection_of_ties_and_special_values(pools, k, device):
    scores = awkward_scores(pools).to(device)
    for length in (2 * pools + 1, 2 * k + 2):
        positions = torch.full((len(scores),), length - 1, device=device)
        arguments = {"scores": scores, "positions": positions, "top_k": 2 * k, "pool_size": 2}
        check_selection(select_tokens(**arguments), arguments)


@pytest.mark.parametrize("k", [20, 512, 700])
def test_selection_for_many_tokens(k, default_device):
    """A GPU then uses smaller blocks."""
    arguments = select_call(default_device, 300, 1500, 4 * k)
    special = awkward_scores(1500)
    arguments["scores"][-len(special) :] = special.to(default_device)
    arguments["positions"][-len(special) :] = 5999
    check_selection(select_tokens(**arguments), arguments)


def test_counts_of_selected_tokens_around_the_top_k(device):
    positions = torch.tensor([1, 3, 4, 5, 2051, 2052, 0], device=device) - 1
    out = torch.full((7, 2051), 77, dtype=torch.int32, device=device)
    select_tokens(torch.arange(513.0, device=device).expand(7, -1), positions, out=out)
    expected = [*(range(length) for length in (1, 3, 4, 5, 2051)), range(4, 2052), []]
    assert out.tolist() == [[*row] + [-1] * (2051 - len(row)) for row in expected]


def test_of_equal_scores_the_earlier_pool_wins(device):
    scores = torch.tensor([[1.0, 2.0, -5.0, 1.0, torch.nan, 1.0, 9.0]], device=device)
    indices = select_tokens(scores, torch.tensor([12], device=device), 6, pool_size=2)
    assert indices.tolist() == [[0, 1, 2, 3, 8, 9, 12]]
