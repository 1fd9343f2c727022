"""The values of sparse_attention and head_linear."""

import pytest
import torch

from caches import EXTRA_BYTES, blank_cache
from dsa_calls import (
    attention_call,
    check_attention,
    check_head_linear,
    head_linear_call,
    rows_of,
    with_int64,
)
from helpers import DTYPES, assert_same_bits, short_name
from spotweld.dsa import head_linear, latent_write, sparse_attention

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
half_dtypes = pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
either_kernel = pytest.mark.parametrize("heads", [24, 40])
"""Hopper has a kernel of its own for more than 32 heads."""


def attend_and_check(arguments):
    result = sparse_attention(**arguments)
    check_attention(result, arguments)
    return result


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "heads", "width", "keys", "layout"),
    [
        (5, 8, 512, 100, "plain"),
        (5, 24, 512, 129, "with_rope"),
        (1, 64, 512, 33, "plain"),
        (5, 3, 512, 70, "tiled"),
        (17, 1, 256, 300, "plain"),
        (16, 24, 48, 128, "with_rope"),
        (2, 8, 48, 2500, "plain"),
        (5, 8, 16, 1, "plain"),
        (5, 9, 100, 70, "with_rope"),
        (2, 2, 1024, 40, "tiled"),
        (2, 2, 1024, 40, "plain"),
    ],
)
def test_attention(tokens, heads, width, keys, layout, dtype, device):
    attend_and_check(attention_call(device, tokens, heads, width, keys, layout, dtype))


@half_dtypes
@pytest.mark.parametrize(
    ("tokens", "heads", "width", "keys"),
    [
        pytest.param(1, 64, 512, 2051, id="16 heads to a block, 17 parts"),
        pytest.param(2, 64, 512, 2081, id="32 heads to a block"),
        pytest.param(16, 64, 512, 2051, id="the most heads to a block, and several parts"),
        pytest.param(16, 24, 256, 4700, id="24 of 32 heads, 37 parts"),
        pytest.param(9, 100, 208, 1000, id="more heads than a block has, and a ragged width"),
        pytest.param(17, 64, 512, 2051, id="longer parts"),
        pytest.param(130, 64, 512, 300, id="one part"),
        pytest.param(130, 40, 48, 2176, id="the longest part"),
        pytest.param(260, 8, 48, 2177, id="the longest part and one key"),
        pytest.param(16, 33, 16, 6000, id="spans of unequal length"),
    ],
)
def test_each_split_of_heads_and_keys(tokens, heads, width, keys, dtype, gpu):
    attend_and_check(attention_call(gpu, tokens, heads, width, keys, dtype=dtype))


def test_attention_at_the_real_size(default_device):
    arguments = with_int64(attention_call(default_device, 2, 64, 512, 2051))
    arguments["cache"] = arguments["cache"].view(torch.float8_e4m3fn)
    expected = attend_and_check(arguments)
    arguments["cache_scale"] = torch.tensor([arguments["cache_scale"]], device=default_device)
    assert_same_bits(sparse_attention(**arguments), expected)


@every_dtype
@pytest.mark.parametrize("keys", [100, 1100])
@pytest.mark.parametrize("heads", [32, 64])
def test_a_token_has_the_same_bits_among_up_to_16(heads, keys, dtype, device):
    width = 512 if device.type == "cuda" else 48
    arguments = attention_call(device, 16, heads, width, keys, dtype=dtype)
    together = sparse_attention(**arguments)
    for rows in torch.arange(16, device=device).tensor_split([1, 3, 6, 10]):
        assert_same_bits(sparse_attention(**rows_of(arguments, rows)), together[rows])


@every_dtype
@pytest.mark.parametrize("keys", [100, 300])
@either_kernel
def test_skipped_keys(heads, keys, dtype, device):
    arguments = with_int64(attention_call(device, 8, heads, width=64, keys=keys, dtype=dtype))
    indices = arguments["indices"]
    indices[0, :-1], indices[0, -1] = -1, 5
    indices[1] = arguments["positions"][1] + 1
    indices[2] = 2**32
    indices[4, 1:] = -(2**32)
    arguments["q"][1:4] = torch.nan
    assert not attend_and_check(arguments)[1:4].any()


@pytest.mark.parametrize("keys", [100, 300])
@pytest.mark.parametrize(("size", "scale"), [(2.0**60, 2.0**-63), (2.0**-60, 2.0**57), (300, -1)])
@either_kernel
def test_queries_and_scores_beyond_float16(heads, size, scale, keys, device):
    arguments = attention_call(device, heads=heads, width=64, keys=keys)
    attend_and_check(arguments | {"q": arguments["q"] * size, "scale": scale})


@every_dtype
@pytest.mark.parametrize("keys", [1, 200])
@either_kernel
def test_every_code_comes_through_exactly(heads, keys, dtype, device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    codes[127] = codes[255] = 0
    zeros = torch.zeros(1, keys, dtype=torch.int32, device=device)
    q = torch.zeros(1, heads, 256, dtype=dtype, device=device)
    zeros[:, 1:] = -1
    result = sparse_attention(q, codes[None, None], zeros, zeros[:, :1], zeros[:, 0], scale=1.0)
    assert torch.equal(result, codes.view(torch.float8_e4m3fn).to(dtype).expand_as(q))


@every_dtype
@pytest.mark.parametrize("keys", [100, 300])
@either_kernel
def test_nan_stays_in_its_head_or_token(heads, keys, dtype, device):
    arguments = attention_call(device, 3, heads, 128, keys, dtype=dtype)
    arguments["indices"][2, -1] = 1
    expected = sparse_attention(**arguments)
    arguments["q"][0, 9, 70] = torch.nan
    arguments["cache"][arguments["block_table"][2, 0], 1, 100] = 0x7F
    result = sparse_attention(**arguments)
    spoiled = torch.zeros_like(result, dtype=torch.bool)
    spoiled[0, 9] = spoiled[2] = True
    assert torch.equal(result.isnan(), spoiled)
    assert_same_bits(result[~spoiled], expected[~spoiled])


@pytest.mark.parametrize("layout", EXTRA_BYTES)
def test_attending_to_two_slots_among_nan_bytes(layout, device):
    cache = blank_cache(512 + EXTRA_BYTES[layout](512), device)
    kv = torch.randn(3, 512, device=device)
    kv[1] = torch.nan
    slots = torch.tensor([5, -1, 9], device=device)
    latent_write(kv, None, cache, slots, eps=0.0)
    arguments = {
        "q": torch.randn(1, 8, 512, device=device).bfloat16(),
        "cache": cache,
        "indices": slots[None],
        "block_table": torch.arange(3, device=device)[None],
        "positions": slots[2:],
        "seq_ids": torch.zeros_like(slots[2:]),
    }
    attend_and_check(arguments | {"scale": 1 / 16, "cache_scale": 1.0})


@every_dtype
@pytest.mark.parametrize("keys", [100, 300])
@either_kernel
def test_attention_in_place(heads, keys, dtype, device):
    arguments = attention_call(device, heads=heads, width=64, keys=keys, dtype=dtype)
    expected = sparse_attention(**arguments)
    assert sparse_attention(**arguments, out=arguments["q"]) is arguments["q"]
    assert_same_bits(arguments["q"], expected)


@half_dtypes
def test_pages_past_4_gib(dtype, default_device):
    """The operating system backs only the memory that is touched."""
    arguments = attention_call(default_device, keys=20, dtype=dtype)
    cache = arguments["cache"]
    stride = 2**32 // (len(cache) - 2) // 16 * 16 + 16
    far = cache.new_empty_strided(cache.shape, (stride, 512, 1)).copy_(cache)
    assert_same_bits(sparse_attention(**arguments | {"cache": far}), sparse_attention(**arguments))


@every_dtype
@pytest.mark.parametrize(
    ("heads", "n", "k"), [(1, 512, 256), (8, 48, 512), (24, 7, 100), (3, 100, 1024), (64, 16, 8)]
)
def test_head_linear(heads, n, k, dtype, device):
    for tokens in (1, 9, 16, 17, 130):
        arguments = head_linear_call(device, tokens, heads, n, k, dtype)
        result = head_linear(**arguments)
        assert result.dtype == dtype
        check_head_linear(result, arguments)
        wide = torch.full_like(result, torch.nan, dtype=torch.float32)
        check_head_linear(head_linear(**arguments, out=wide), arguments)


@every_dtype
@pytest.mark.parametrize(("n", "k"), [(512, 256), (256, 512)])
def test_head_linear_at_the_real_size(n, k, dtype, gpu):
    for tokens in (1, 16, 17, 300):
        arguments = head_linear_call(gpu, tokens, 64, n, k, dtype)
        check_head_linear(head_linear(**arguments), arguments)


@every_dtype
def test_head_linear_has_the_same_bits_among_up_to_16(dtype, device):
    arguments = head_linear_call(device, 16, 64 if device.type == "cuda" else 3, 256, 512, dtype)
    together = head_linear(**arguments)
    for rows in torch.arange(16, device=device).tensor_split([1, 2, 5]):
        assert_same_bits(head_linear(**rows_of(arguments, rows)), together[rows])


@every_dtype
@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_head_linear_of_columns_with_nan_around_them(tokens, dtype, device):
    arguments = head_linear_call(device, tokens, 2, 48, 64, dtype)
    rows = torch.full((tokens, 6288), torch.nan, dtype=dtype, device=device)
    x = rows[:, 6144:6272].unflatten(1, (2, 64)).copy_(arguments["x"])
    assert_same_bits(head_linear(x, arguments["weight"]), head_linear(**arguments))
