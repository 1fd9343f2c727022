"""`write_kv_cache`, by itself and fused into the rotary embedding."""

from itertools import permutations
from math import inf, nan

import pytest
import torch

import spotweld
from arguments import clone
from helpers import (
    DTYPES,
    assert_same_bits,
    compiled,
    launches_of,
    offset,
    raises_fault,
    raw,
    short_name,
)
from kv_writes import E4M3, blank, check_write, rope_call, split_rope_call, write_call
from spotweld import qk_norm_rope_and_cache, reference, write_kv_cache

both_caches = pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
both_operators = pytest.mark.parametrize(
    ("function", "make"),
    [(write_kv_cache, write_call), (qk_norm_rope_and_cache, rope_call)],
    ids=["alone", "fused"],
)


def caches_of(arguments):
    return arguments["k_cache"], arguments["v_cache"]


def assert_writes(arguments):
    before = clone(arguments)
    check_write(write_kv_cache(**arguments), **before)


def assert_fusion_is_exact(arguments):
    rotation, write = split_rope_call(clone(arguments))
    rope = spotweld.qk_norm_rope if "q_weight" in rotation else spotweld.apply_rotary_pos_emb
    q, k = rope(**rotation)
    expected = q, k, *write_kv_cache(k, **write)
    assert_same_bits((*qk_norm_rope_and_cache(**arguments), *caches_of(arguments)), expected)


@both_caches
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_any_sizes(fp8, dtype, device):
    for tokens, heads, widths, page_size in [
        (1, 8, (128, 128), 16),
        (300, 1, (64, 64), 1),
        ((3, 7), 5, (192, 128), 64),
        ((4, 1), 300, (8, 24), 3),
        (9, 3, (1, 7), 2),
        (4, 2, (4097, 33), 5),
        (4, 2, (96, 4096), 5),
    ]:
        arguments = write_call(tokens, dtype, device, fp8, heads, widths, page_size)
        assert_writes(arguments)
        assert_writes(arguments | {"k": -arguments["k"], "slots": arguments["slots"].int()})


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("scale", [None, 0.037, 3.0, 1e-30, 1e30])
def test_an_fp8_cache_gets_the_codes_of_quantize(dtype, scale, device):
    every_half = torch.arange(-(2**15), 2**15, device=device).short()
    x = every_half.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    x = x.view(256, 2, 128)
    on_device = torch.tensor([scale or 1.0], device=device)
    expected = spotweld.quantize(x, spotweld.FP8_TENSOR, scale=on_device).data
    caches = blank((2, 16, 16, 2, 128), E4M3, device)
    slots = torch.arange(256, device=device)
    write_kv_cache(x, x, *caches, slots, k_scale=scale, v_scale=on_device)
    assert_same_bits([cache.flatten(0, 1) for cache in caches], [expected, expected])


def test_saturation_and_nan(device):
    x = torch.tensor([[[1, -1, 300, inf, -inf, nan]]], device=device)
    caches = blank((2, 1, 1, 1, 6), E4M3, device)
    write_kv_cache(x, x, *caches, torch.tensor([0], device=device), k_scale=0.5)
    assert raw(caches[0]).flatten().tolist() == [0x40, 0xC0, 0x7E, 0x7E, 0xFE, 0x7F]


def engine_caches(pages, page_size, heads, width, dtype, device):
    """Yields the two views of each layout that vLLM, FlashInfer or SGLang gives a cache."""
    sizes = (pages, page_size, heads)
    # vLLM has a key and a value side by side, and any order of the other axes.
    for order in permutations(range(3)):
        buffer = blank([*(sizes[axis] for axis in order), 2 * width], dtype, device)
        yield buffer.permute(*map(order.index, range(3)), 3).split(width, -1)
    # Its pages may end in padding.
    used = page_size * heads * 2 * width
    buffer = blank((pages, used + 16), dtype, device)
    yield buffer[:, :used].unflatten(1, (page_size, heads, 2 * width)).split(width, -1)
    # FlashInfer has the keys and then the values of each page, with the tokens or the heads first.
    yield blank((pages, 2, page_size, heads, width), dtype, device).unbind(1)
    yield blank((pages, 2, heads, page_size, width), dtype, device).transpose(2, 3).unbind(1)
    # SGLang has one list of slots for the keys, and another for the values.
    yield blank((2, pages * page_size, heads, width), dtype, device).unsqueeze(2).unbind()


@both_caches
def test_the_caches_of_other_engines(fp8, device):
    alone = write_call(11, torch.bfloat16, device, fp8)
    fused = rope_call(11, torch.bfloat16, device, fp8=fp8)
    for call, check in [(alone, assert_writes), (fused, assert_fusion_is_exact)]:
        for k_cache, v_cache in engine_caches(4, 5, 2, 32, call["k_cache"].dtype, device):
            check(call | {"k_cache": k_cache, "v_cache": v_cache})


@both_caches
def test_views_of_one_buffer_compile(fp8, default_device):
    def write(buffer, **arguments):
        write_kv_cache(**arguments, k_cache=buffer[..., :32], v_cache=buffer[..., 32:])

    arguments = write_call(11, torch.bfloat16, default_device, fp8)
    expected = reference.write_kv_cache(**arguments)
    dtype = arguments.pop("k_cache").dtype
    del arguments["v_cache"]
    buffer = blank((4, 5, 2, 64), dtype, default_device)
    compiled(write, backend="aot_eager")(buffer, **arguments)
    assert_same_bits(buffer.split(32, -1), expected)


@both_operators
def test_a_page_beyond_32_bits(function, make, device):
    arguments = make(4, torch.float16, device)
    arguments["slots"] = torch.tensor([9, 0, -1, 5], device=device)
    expected = clone(arguments)
    function(**expected)
    buffer = torch.empty(2**31 + 640, dtype=torch.float16, device=device)  # Mostly never touched.
    caches = buffer.as_strided((2, 2, 5, 2, 32), (320, 2**31, 64, 32, 1))
    raw(caches).fill_(-1)
    function(**arguments | {"k_cache": caches[0], "v_cache": caches[1]})
    assert_same_bits(caches.unbind(), caches_of(expected))


@both_operators
def test_a_slot_past_the_end(function, make, device):
    for slot in (15, 2**32 + 1):
        arguments = make(7, torch.bfloat16, device)
        arguments["slots"][:] = -9
        arguments["slots"][6] = slot
        with raises_fault(f"^{function.__name__}: slots must be below 15, got {slot}"):
            function(**arguments)
        assert all((raw(cache) == -1).all() for cache in caches_of(arguments))


@both_operators
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("scale", [0.0, -1.0, inf, nan])
def test_a_bad_scale(function, make, name, scale, device):
    arguments = make(1, torch.bfloat16, device, fp8=True)
    with pytest.raises(ValueError, match=f"^{function.__name__}: {name} must be finite and above"):
        function(**arguments | {name: scale})
    with raises_fault(f"^{function.__name__}: .* positive and finite, got .* for head 1"):
        function(**arguments | {name: torch.tensor([1, scale], device=device)})


@both_operators
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("v", lambda a: a["v"].float(), "v dtype must be bfloat16"),
        ("v", lambda a: a["v"][1:], r"v shape must be \[7, 2, 32\]"),
        ("v", lambda a: a["v"][..., 1:], r"v shape must be \[7, 2, 32\]"),
        ("k", lambda a: a["k"][:, 1:], r"k shape must be \[7, 2, 32\]"),
        ("k", lambda a: a["k"][0], "k (shape|rank) must be"),
        ("slots", lambda a: a["slots"].float(), "slots dtype must be int32 or int64"),
        ("slots", lambda a: a["slots"][None], r"slots shape must be \[7\]"),
        ("slots", lambda a: None, "slots must be a tensor"),
        ("k_cache", lambda a: a["k_cache"].half(), "k_cache dtype must be bfloat16 or float8"),
        ("k_cache", lambda a: a["k_cache"][0], "k_cache shape must be"),
        ("k_cache", lambda a: a["k_cache"][:1].expand(3, -1, -1, -1), "k_cache strides must be"),
        ("v_cache", lambda a: a["v_cache"][1:], "v_cache shape must be"),
        ("v_cache", lambda a: a["k_cache"], "v_cache memory must be apart from k_cache"),
        ("v", lambda a: a["v_cache"].flatten(0, 1)[:7], "v_cache memory must be apart from v"),
        ("k_scale", lambda a: 2.0, "k_scale must be absent unless"),
    ],
)
def test_a_bad_argument(function, make, name, change, message, default_device):
    arguments = make(7, torch.bfloat16, default_device)
    with pytest.raises(ValueError, match=f"^{function.__name__}: {message}"):
        function(**arguments | {name: change(arguments)})
    assert all((raw(cache) == -1).all() for cache in caches_of(arguments))


@both_caches
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("norm", [None, "per head", "across heads"])
def test_fusion_is_exact(norm, fp8, dtype, device):
    for tokens, q_heads, heads, widths, pairs in [
        (1, 32, 8, (128, 128), 64),
        ((3, 5), 7, 1, (64, 64), 16),
        (4, 5, 5, (96, 96), 48),
        (3, 2, 70, (512, 512), 64),
        (5, 4, 2, (192, 128), 32),
        (5, 3, 3, (22, 22), 7),
    ]:
        shape = {"q_heads": q_heads, "heads": heads, "widths": widths, "pairs": pairs}
        for interleaved in (False, True):
            arguments = rope_call(tokens, dtype, device, norm, fp8=fp8, **shape)
            assert_fusion_is_exact(arguments | {"interleaved": interleaved})


@both_caches
@pytest.mark.parametrize("norm", [None, "per head", "across heads"])
def test_fusion_is_exact_for_a_long_prompt(norm, fp8, gpu):
    shape = {"q_heads": 28, "heads": 4, "widths": (128, 128), "page_size": 16}
    arguments = rope_call((2, 3000), torch.bfloat16, gpu, norm, fp8=fp8, **shape)
    assert_fusion_is_exact(arguments)
    assert_writes(write_call(6000, torch.bfloat16, gpu, fp8, 8, (128, 128), 16))


def test_fusion_in_place_on_a_packed_projection(device):
    arguments = rope_call((2, 3), torch.bfloat16, device, fp8=True)
    packed = torch.cat([arguments[name] for name in "qkv"], -2)
    arguments |= dict(zip("qkv", packed.split([4, 2, 2], -2), strict=True))
    options = {"position_ids": None, "k_scale": 0.01, "eps": 0.5, "weight_offset": 1.0}
    assert_fusion_is_exact(arguments | options)
    copied = clone(arguments)
    expected = *qk_norm_rope_and_cache(**copied), copied["v"], *caches_of(copied)
    qk_norm_rope_and_cache(**arguments, inplace=True)
    assert_same_bits((*packed.split([4, 2, 2], -2), *caches_of(arguments)), expected)


def test_the_fused_call_reports_a_bad_position(device):
    arguments = rope_call(3, torch.bfloat16, device)
    arguments["position_ids"][2] = 50
    with raises_fault("^qk_norm_rope_and_cache: position_ids must be .* below 50, got 50"):
        qk_norm_rope_and_cache(**arguments)


@pytest.mark.parametrize("name", ["q_weight", "k_weight"])
def test_one_weight_alone_is_refused(name):
    with pytest.raises(ValueError, match="q_weight and k_weight must be given together"):
        qk_norm_rope_and_cache(**rope_call(3, torch.bfloat16, "cpu") | {name: None})


def test_only_an_unusual_fused_call_takes_two_launches(gpu):
    usual = rope_call(1, torch.bfloat16, gpu, fp8=True)
    calls = [
        usual,
        usual | {"v": offset(usual["v"])},
        rope_call(1, torch.bfloat16, gpu, widths=(32, 16)),
    ]
    launches = [launches_of(lambda call=call: qk_norm_rope_and_cache(**call)) for call in calls]
    assert list(map(len, launches)) == [1, 2, 2]


@pytest.mark.parametrize("norm", [None, "per head"])
def test_the_fused_reference(norm):
    arguments = rope_call(7, torch.float32, "cpu", norm)
    expected = [part.float() for part in reference.qk_norm_rope_and_cache(**arguments)]
    result = [*qk_norm_rope_and_cache(**arguments), *caches_of(arguments)]
    torch.testing.assert_close(result, expected, equal_nan=True)


def test_paged_attention_reads_what_was_written(device):
    q, k, v = torch.randn(3, 12, 2, 64, device=device)
    caches, table = (
        blank((2, 4, 5, 2, 64), k.dtype, device),
        torch.tensor([[3, 0, 2]], device=device),
    )
    positions = torch.arange(12, device=device)
    write_kv_cache(k, v, *caches, table[0, positions // 5] * 5 + positions % 5)
    result = spotweld.paged_attention(q[-1:], *caches, table, positions[-1:] + 1)
    expected = reference.attention(q[None, -1:], k[None], v[None])[0]
    torch.testing.assert_close(result, expected.float())
