"""dsa.Layer's promises of bits, of its cache, and of PyTorch."""

import pytest
import torch
from torch.utils import _pytree as pytree

from arguments import clone
from dsa_calls import (
    BF16,
    NO_PAGE,
    decoding_call,
    glm_attention,
    layer_call,
    rows_of,
    small_layer,
    with_int64,
)
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_nothing_written_around,
    assert_rounded_once,
    assert_same_bits,
    compiled,
    framed,
    launches_of,
    padded_rows,
    raw,
    short_name,
)
from spotweld import dsa

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


def assert_same_bits_in_any_company(layer, arguments):
    """Of 16 tokens: at once, one by one, and in uneven groups."""
    expected = clone(arguments)
    together = layer(**expected)
    assert together.isfinite().all()
    for sizes in (1, [2, 9, 5]):
        call = clone(arguments)
        parts = torch.arange(16, device=together.device).split(sizes)
        assert_same_bits(torch.cat([layer(**rows_of(call, rows)) for rows in parts]), together)
        assert_same_bits(call["cache"], expected["cache"])


@every_dtype
def test_sequences_have_the_same_bits_alone(dtype, device):
    layer = small_layer(device, dtype)
    assert_same_bits_in_any_company(layer, decoding_call(layer, range(1, 49, 3)))


@every_dtype
def test_drafts_have_the_same_bits_alone(dtype, device):
    layer = small_layer(device, dtype, index_topk=160)
    arguments = layer_call(layer, [174])
    layer(**rows_of(arguments, slice(-16)))
    assert_same_bits_in_any_company(layer, rows_of(arguments, slice(-16, None)))


def real_layer(device):
    with torch.device(device):
        return dsa.Layer.from_transformers(glm_attention(64, sizes={})).bfloat16()


def test_the_same_bits_and_12_launches_at_the_real_size(gpu):
    layer = real_layer(gpu)
    arguments = decoding_call(layer, [4100, 2052, 2051, *range(1, 1300, 100)])
    assert_same_bits_in_any_company(layer, arguments)
    for call in (rows_of(arguments, slice(1)), arguments):
        assert 0 < len(launches_of(lambda call=call: layer(**call))) <= 12


@every_dtype
def test_rejected_drafts_leave_no_trace(dtype, device):
    """The drafts complete a pool, and begin the next. With a top-k of one pool, its key counts."""
    layer = small_layer(device, dtype, index_topk=4)
    plain = layer_call(layer, [24])
    drafted = clone(plain)
    for call in (plain, drafted):
        layer(**rows_of(call, slice(6)))
    drafts = rows_of(drafted, slice(6, 10))
    assert layer(**drafts | {"x": torch.full_like(drafts["x"], torch.nan)}).isnan().all()
    for rows in (slice(6, 8), slice(8, 9), slice(9, 24)):
        expected = layer(**rows_of(plain, rows))
        assert expected.isfinite().all()
        assert_same_bits(layer(**rows_of(drafted, rows)), expected)
    assert_same_bits(drafted["cache"], plain["cache"])


@every_dtype
def test_nan_bytes_in_the_cache_are_never_read_and_stay(dtype, device):
    layer = small_layer(device, dtype)
    arguments = layer_call(layer)
    zeros = layer.new_cache(*arguments["cache"].latents.shape[:2])
    assert_same_bits(layer(**arguments), layer(**arguments | {"cache": zeros}))
    for part, count in zip(arguments["cache"], (58, 58, 13), strict=True):
        assert (part.view(torch.uint8) != 0xFF).any(-1).sum() == count


@every_dtype
@pytest.mark.parametrize("lengths", [(5, 3, 6), (45, 9, 11)])
def test_padding_and_nan_stay_in_their_rows(lengths, dtype, device):
    layer = small_layer(device, dtype)
    arguments = layer_call(layer, lengths)
    middle = arguments["seq_ids"] == 1
    expected = layer(**clone(arguments))
    arguments["x"][middle] = torch.nan
    y = layer(**clone(arguments))
    assert y[middle].isnan().all()
    assert_same_bits(y[~middle], expected[~middle])

    arguments["positions"][middle], arguments["seq_ids"][middle] = -2, NO_PAGE
    y = layer(**arguments)
    assert not y[middle].any()
    assert_same_bits(y[~middle], expected[~middle])
    for part in arguments["cache"]:
        assert (part[arguments["block_table"][1, 0]].view(torch.uint8) == 0xFF).all()


@pytest.mark.parametrize("sequences", [3, 1030])
def test_without_seq_ids_each_token_has_its_own_row(sequences, default_device):
    layer = small_layer(default_device)
    arguments = decoding_call(layer, [1 + index % 5 for index in range(sequences)])
    plain = with_int64(clone(arguments)) | {"seq_ids": None}
    assert_same_bits((layer(**plain), plain["cache"]), (layer(**arguments), arguments["cache"]))


def test_drafts_may_each_have_a_copy_of_their_row(device):
    layer = small_layer(device, index_topk=4)
    arguments = layer_call(layer, [26])
    layer(**rows_of(arguments, slice(10)))
    drafts = rows_of(arguments, slice(10, None))
    flat = clone(drafts) | {"block_table": drafts["block_table"].repeat(16, 1), "seq_ids": None}
    assert_same_bits((layer(**flat), flat["cache"]), (layer(**drafts), drafts["cache"]))


def test_sequences_may_share_whole_pages(default_device):
    layer = small_layer(default_device)
    arguments = layer_call(layer, (45, 45))
    arguments["x"][45:85] = arguments["x"][:40]
    layer(**arguments)
    own = rows_of(arguments, slice(85, None))
    for part in own["cache"]:
        part[own["block_table"][1, :5]] = part[own["block_table"][0, :5]]
    expected = layer(**own)
    own["block_table"][1, :5] = own["block_table"][0, :5]
    assert_same_bits(layer(**own), expected)


@pytest.mark.parametrize("extra", [64, 132])
def test_entries_with_rope_or_scales(extra, default_device):
    """A tile's scale is a power of two, so only the smallest values get other codes."""
    layer = small_layer(default_device, torch.float32, kv_lora_rank=128)
    layer.cache_scale = 2.0**-6 if extra == 132 else 1.0
    arguments = layer_call(layer)
    expected, cache = layer(**arguments), arguments["cache"]
    layer.cache_scale = 1.0
    latents = cache.latents.new_full((*cache.latents.shape[:2], 128 + extra), 0xFF)
    y = layer(**arguments | {"cache": cache._replace(latents=latents)})
    torch.testing.assert_close(y, expected, rtol=0, atol=2.0**-15)


@every_dtype
@pytest.mark.parametrize("lengths", [(7, 3), (45, 2, 11)])
def test_out_and_in_place(lengths, dtype, default_device):
    layer = small_layer(default_device, dtype)
    arguments = layer_call(layer, lengths)
    before, x = clone(arguments), arguments["x"]
    expected = layer(**arguments)
    for name in ("x", "block_table", "positions", "seq_ids"):
        assert_same_bits(arguments[name], before[name])

    for aligned in (True, False):
        out = framed(torch.zeros_like(x), aligned)
        versions = [tensor._version for tensor in (out, *arguments["cache"])]
        assert layer(**arguments, out=out) is out
        assert [tensor._version - 1 for tensor in (out, *arguments["cache"])] == versions
        assert_same_bits(out, expected)
        assert_nothing_written_around(out)
    wide = layer(**arguments, out=torch.empty_like(x, dtype=torch.float32))
    assert_rounded_once(expected, wide.double(), 2.0**-18)
    assert layer(**arguments, out=x) is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=short_name)
def test_strides_and_alignment(dtype, default_device):
    """A GPU's tensor cores need aligned rows, so there the other layouts would change bits."""
    layer = small_layer(default_device, dtype)
    arguments = decoding_call(layer, (45, 4, 11))
    expected = clone(arguments)
    y = layer(**expected)
    by_tensor_cores = default_device.type == "cuda" and dtype == BF16
    for change in [padded_rows] if by_tensor_cores else LAYOUTS:
        call = pytree.tree_map(change, arguments)
        assert_same_bits((layer(**call), call["cache"]), (y, expected["cache"]))
        for part in call["cache"]:
            assert_nothing_written_around(part)


def test_no_tokens_and_no_pages(default_device):
    layer = small_layer(default_device)
    arguments = rows_of(layer_call(layer), slice(0))
    assert layer(**arguments).shape == (0, 64)
    assert (arguments["cache"].latents == 0xFF).all()
    x = torch.ones(2, 64, dtype=BF16, device=default_device)
    table = torch.empty(2, 0, dtype=torch.int32, device=default_device)
    y = layer(x, layer.new_cache(0), table, table.new_full((2,), -1))
    assert_same_bits(y, torch.zeros_like(x))


def test_compiles_with_dynamic_shapes(default_device):
    layer = small_layer(default_device)
    function = compiled(layer, dynamic=True)
    for count, lengths in enumerate([(45, 2, 11), (9, 3), (70, 5, 6, 7, 30)]):
        arguments = clone(layer_call(layer, lengths))
        eager = clone(arguments)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            y = function(**arguments)
        assert_same_bits((y, arguments["cache"]), (layer(**eager), eager["cache"]))


def test_forward_takes_grad_and_backward_raises(default_device):
    layer = small_layer(default_device)
    arguments = layer_call(layer)
    with torch.inference_mode():
        expected = layer(**clone(arguments))
    arguments["x"].requires_grad_()
    y = layer(**arguments)
    assert_same_bits(y, expected)
    with pytest.raises(RuntimeError, match="inference only"):
        y.sum().backward()


def test_runs_on_the_current_stream(gpu):
    layer = small_layer(gpu, index_topk=160)
    arguments = layer_call(layer, (200, 9))
    expected = layer(**clone(arguments))
    x = torch.zeros_like(arguments["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = layer(**arguments | {"x": x.copy_(arguments["x"])})
    torch.cuda.synchronize()
    assert_same_bits(y, expected)


@every_dtype
def test_a_cuda_graph_replays_as_the_positions_advance(dtype, gpu):
    """Over pools and pages, and the start of the selection. A sync would fail the capture."""
    layer = small_layer(gpu, dtype, index_topk=160)
    eager = layer_call(layer, (180, 30))
    layer(**rows_of(eager, slice(150)))
    step = clone(rows_of(eager, [150, 180]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(**step)
        step["positions"] += 1
    for index in range(30):
        call = rows_of(eager, [150 + index, 180 + index])
        step["x"].copy_(call["x"])
        graph.replay()
        assert_same_bits(y, layer(**call))
    assert_same_bits(step["cache"], eager["cache"])


def test_a_long_prompt_needs_no_more_scratch(gpu):
    layer = small_layer(gpu, index_topk=2048)
    arguments = layer_call(layer, [32768], 64)
    out = torch.empty_like(arguments["x"])
    peaks = []
    for rows in (slice(1024), slice(None)):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        layer(**rows_of(arguments, rows), out=out[rows])
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert out.isfinite().all()
    # A chunk's scores take 32 MiB, and its indices 8.
    assert 0 < peaks[1] == peaks[0] <= 48 * 2**20


def test_a_new_cache_is_zeros_that_grow_with_the_tokens(default_device):
    cache = small_layer(default_device).new_cache(5, 12)
    assert [part.shape for part in cache] == [(5, 12, 64), (5, 12, 32), (5, 3, 16)]
    assert [part.dtype for part in cache] == [torch.uint8, BF16, BF16]
    assert not any(raw(part).any() or part.device != default_device for part in cache)
