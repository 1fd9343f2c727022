"""dsa.Layer as a module: moved, copied, stored, and sharded over ranks."""

import copy
import io
import multiprocessing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from arguments import clone
from dsa_calls import BF16, decoding_call, glm_attention, layer_call, moved, small_layer
from helpers import assert_same_bits, column_major
from spotweld import dsa

MATRICES = {"in_proj", "q_proj", "key_up", "value_up", "out_proj"}
TIMEOUT = timedelta(minutes=3)


def stored_and_loaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def test_a_cast_changes_only_the_matrices(default_device):
    layer = dsa.Layer.from_transformers(glm_attention())
    before = clone(layer.state_dict())
    assert layer.to(default_device, BF16) is layer
    for name, weight in layer.named_parameters():
        assert weight.device == default_device
        assert_same_bits(weight, before[name].bfloat16() if name in MATRICES else before[name])
    assert_same_bits(torch.nn.Sequential(layer).half().cpu()[0].ape, before["ape"])


def test_a_cast_before_or_after_loading_gives_the_same_layer(default_device):
    attention = glm_attention(dtype=BF16).to(default_device)
    after = dsa.Layer.from_transformers(attention).bfloat16()
    before = dsa.Layer.from_transformers(attention.bfloat16())
    assert before.in_proj.device == default_device
    assert_same_bits(before.state_dict(), after.state_dict())


@pytest.mark.parametrize("heads", [1, 4])
def test_the_layer_shares_no_memory_with_transformers(heads):
    attention = glm_attention(heads)
    layer = dsa.Layer.from_transformers(attention)
    before = clone(layer.state_dict())
    for weight in attention.parameters():
        weight.zero_()
    assert_same_bits(layer.state_dict(), before)


def test_copies_and_round_trips(default_device):
    layer = small_layer(default_device)
    arguments = decoding_call(layer, (45, 4))
    expected = layer(**clone(arguments))
    state = stored_and_loaded(layer.state_dict(), weights_only=True)
    loaded = small_layer(default_device)
    loaded.load_state_dict(state)
    layers = [loaded, dsa.Layer(**state, top_k=32), copy.deepcopy(layer)]
    layers += [stored_and_loaded(layer, weights_only=False)]
    layers += [copy.deepcopy(layer).cpu().float().to(default_device, BF16)]
    for weight in layer.parameters():
        weight.zero_()
    for other in layers:
        for duplicate in (copy.deepcopy, lambda cache: stored_and_loaded(cache, weights_only=True)):
            cache = duplicate(arguments["cache"])
            assert type(cache) is dsa.Cache
            assert_same_bits(other(**arguments | {"cache": cache}), expected)


def test_a_stored_layer_and_cache_keep_their_meaning(device):
    """The file has a sequence of 30 tokens, its cache after 27, and the output of the last 3."""
    path = Path(__file__).parents[1] / "data" / "dsa_layer_v1.pt"
    stored = moved(torch.load(path, weights_only=True), device)
    layer = dsa.Layer(**stored["state_dict"], **stored["options"])
    assert list(layer.state_dict()) == [*stored["state_dict"], "settings"]
    layer.load_state_dict(stored["state_dict"], strict=True)
    x, cache, table = stored["x"], stored["cache"], stored["block_table"]
    positions = torch.arange(30, device=device)
    seq_ids = torch.zeros_like(positions)

    fresh = layer.new_cache(*cache.latents.shape[:2])
    layer(x[:27], fresh, table, positions[:27], seq_ids[:27])
    torch.testing.assert_close(fresh, cache, rtol=0, atol=2.0**-17)
    y = layer(x[27:], cache, table, positions[27:], seq_ids[27:])
    torch.testing.assert_close(y, stored["y"], rtol=0, atol=2.0**-17)


SETTINGS = {"eps": 0.3, "key_eps": np.float32(0.5), "top_k": 8, "tail": False, "cache_scale": 0.037}


def through_safetensors(tensors, device):
    return moved(safetensors.torch.load(safetensors.torch.save(tensors)), device)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_state_dict_carries_each_setting(name, default_device):
    usual = small_layer(default_device)
    layer = dsa.Layer(**usual.state_dict(), **{name: np.array(SETTINGS[name]).item()})
    arguments = layer_call(layer)
    expected, before = layer(**clone(arguments)), usual(**clone(arguments))
    assert not torch.equal(expected, before)
    original = clone(usual.state_dict())
    setattr(layer, name, SETTINGS[name])
    state = through_safetensors(layer.state_dict(), default_device)
    usual.load_state_dict(state)
    for loaded in (usual, dsa.Layer(**state)):
        assert_same_bits(loaded(**clone(arguments)), expected)
    usual.load_state_dict(original)
    assert_same_bits(usual(**clone(arguments)), before)


COPIES = {
    "deepcopy": copy.deepcopy,
    "saved": lambda cache: stored_and_loaded(cache, weights_only=True),
    "pytree": clone,
    "replaced keys": lambda cache: cache._replace(keys=cache.keys.clone()),
    "safetensors": lambda cache: dsa.Cache(
        **through_safetensors(cache._asdict(), cache.keys.device)
    ),
}


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_cache_is_read_only_with_the_scale_that_wrote_it(duplicate, default_device):
    layer = small_layer(default_device)
    layer.cache_scale = 0.037
    arguments = decoding_call(layer, (45, 4))
    copied = arguments | {"cache": duplicate(arguments["cache"])}
    assert len(copied["cache"]) == 3
    assert_same_bits(layer(**copied), layer(**arguments))
    layer.cache_scale = 1.0
    with pytest.raises(ValueError, match=r"must be the one that wrote the cache, 0.037, got 1.0"):
        layer(**copied)


def test_a_compiled_layer_notes_its_scale_in_the_cache():
    layer = small_layer("cpu")
    layer.cache_scale = 0.5
    arguments = layer_call(layer)
    expected = layer(**clone(arguments))
    assert_same_bits(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(**arguments), expected
    )
    assert arguments["cache"].scale == 0.5


def test_settings_that_a_graph_would_not_see_are_refused(gpu):
    layer = small_layer(gpu)
    arguments, before = decoding_call(layer, (45, 4)), clone(layer.state_dict())
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(**arguments)
    state = small_layer(gpu, index_topk=8).state_dict()
    with pytest.raises(RuntimeError, match="as it is in a CUDA graph of the layer"):
        layer.load_state_dict(state)
    assert_same_bits(layer.state_dict(), before)
    layer.load_state_dict(state, assign=True)
    assert layer.top_k == 8


@pytest.mark.parametrize("change", [lambda t: t[0], lambda t: t[None]], ids=["lower", "higher"])
def test_a_weight_of_the_wrong_rank_is_named(change):
    weights = dict(small_layer("cpu").named_parameters())
    for name, weight in weights.items():
        with pytest.raises(ValueError, match=f"{name} shape must be of rank {weight.dim()}, got"):
            dsa.Layer(**weights | {name: change(weight)})


def check_rank(rank, path):
    store = dist.FileStore(path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    try:
        torch.manual_seed(0)
        attention = glm_attention(6)
        whole = dsa.Layer.from_transformers(attention)
        shard = dsa.Layer.from_transformers(attention, group=dist.group.WORLD)
        arguments = layer_call(whole)
        sharded = clone(arguments)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            y = shard(**sharded)
        assert all_reduce.call_count == 1
        assert_same_bits(shard.value_up, whole.value_up.chunk(2)[rank])
        torch.testing.assert_close(y, whole(**arguments), rtol=0, atol=2.0**-17)
        assert_same_bits(sharded["cache"], arguments["cache"])
        out = column_major(torch.zeros_like(y))
        assert_same_bits(copy.deepcopy(shard)(**sharded, out=out), y)
        assert_same_bits(dsa.Layer(**shard.state_dict(), group=shard.group)(**sharded), y)
        with pytest.raises(ValueError, match=f"got the heads of rank {rank} of 2"):
            dsa.Layer(**shard.state_dict())
        with pytest.raises(ValueError, match="got the heads of rank 0 of 1"):
            dsa.Layer(**whole.state_dict(), group=shard.group)
        cut_by_hand = whole.state_dict() | dict(shard.named_parameters())
        assert_same_bits(dsa.Layer(**cut_by_hand, group=shard.group)(**sharded), y)
        shard.load_state_dict(cut_by_hand)
        with pytest.raises(ValueError, match="num_attention_heads must be a multiple of the 2"):
            dsa.Layer.from_transformers(glm_attention(3), group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def test_heads_sharded_over_two_ranks(tmp_path, monkeypatch):
    """This process is one of them."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    path = str(tmp_path / "store")
    other = multiprocessing.get_context("spawn").Process(target=check_rank, args=(1, path))
    other.start()
    try:
        check_rank(0, path)
        other.join(TIMEOUT.total_seconds())
        assert other.exitcode == 0
    finally:
        other.kill()
        other.join()
