"""Bad arguments, indices and configs, for the DSA block and its operators."""

import pytest
import torch

from arguments import clone, tensor_names
from dsa_calls import (
    BF16,
    CALLS,
    decoding_call,
    glm_attention,
    layer_call,
    rows_of,
    small_layer,
    with_int64,
)
from helpers import assert_same_bits, raises_fault
from spotweld import dsa


def assert_refused(function, arguments, cases, name=None):
    """Each case is a change of the arguments, and how its message begins. None writes anything."""
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor | tuple)]
    before = clone(tensors)
    for change, subject in cases:
        message = rf"^{name or function.__name__}: (?={subject}).* must be .+, got .+"
        with pytest.raises(ValueError, match=message):
            function(**arguments | change)
    assert_same_bits(tensors, before)


def bad_tensors(arguments):
    """What is wrong for every tensor."""
    for name in tensor_names(arguments):
        tensor = arguments[name]
        yield {name: tensor.double()}, f"{name} dtype"
        yield {name: tensor[None]}, f"{name} shape"
        yield {name: [1]}, f"{name} must be a tensor"
        # The first tensor sets the device, so the error may name another.
        for device in ("meta", "cpu") if tensor.is_cuda else ("meta",):
            yield {name: tensor.to(device)}, r"\w+ device"
    if "seq_ids" in arguments:
        yield {"positions": arguments["positions"][1:]}, "positions shape"
        yield {"seq_ids": arguments["seq_ids"][1:]}, "seq_ids shape"
        yield {"seq_ids": None}, "block_table shape"
        yield (
            {"block_table": arguments["block_table"][:, :1].expand(-1, 2**29)},
            "block_table shape",
        )
    if "out" in arguments:
        out = arguments["out"]
        yield {"out": out[1:]}, "out shape"
        yield {"out": out[..., 1:]}, "out shape"
        yield {"out": out[:1].expand_as(out)}, "out strides"


def with_out(operator, device):
    arguments = CALLS[operator](device)
    return arguments | {"out": torch.zeros_like(operator(**arguments))}


def inside(tensor, like):
    """A tensor like another, in the memory of the first."""
    return tensor.flatten().view(like.dtype)[: like.numel()].view(like.shape)


def test_bad_index_writes(default_device):
    arguments = CALLS[dsa.index_write](default_device)
    key, gate, weight, bias, ape, keys, pools, *_ = arguments.values()
    cases = [
        *bad_tensors(arguments),
        ({"key": key[:, 1:]}, "key shape"),
        ({"gate": gate[1:]}, "gate shape"),
        ({"gate": gate.float()}, "gate dtype"),
        ({"norm_weight": weight[1:]}, "norm_weight shape"),
        ({"norm_bias": bias.half()}, "norm_bias dtype"),
        *(({"ape": ape[:1].expand(size, -1)}, "ape shape") for size in (0, 65)),
        ({"ape": ape[:3]}, "keys page size must be a multiple of the pool size, 3"),
        ({"keys": keys[..., :128]}, "keys shape"),
        ({"keys": keys[:, :0]}, "keys shape"),
        ({"keys": keys[:1].expand_as(keys)}, "keys strides"),
        ({"pools": pools[1:]}, "pools shape"),
        ({"pools": pools.half()}, "pools dtype"),
        ({"pools": inside(keys, pools)}, "pools memory"),
        ({"key": inside(keys, key)}, "keys memory"),
        *(({"eps": eps}, "eps") for eps in (-1.0, torch.nan, None)),
    ]
    assert_refused(dsa.index_write, arguments, cases)


def test_bad_scores(default_device):
    arguments = with_out(dsa.index_scores, default_device)
    q, weights, pools, *_ = arguments.values()
    cases = [
        *bad_tensors(arguments),
        ({"q": q[..., 1:]}, "pools shape"),
        ({"q": q.half()}, "pools dtype"),
        ({"weights": weights[:, 1:]}, "weights shape"),
        ({"weights": weights.half()}, "weights dtype"),
        ({"pools": pools[:, :0]}, "pools shape"),
        ({"pools": pools[0], "out": None}, "pools shape"),
        ({"out": arguments["out"].bfloat16()}, "out dtype"),
        ({"out": inside(q, arguments["out"])}, "out memory"),
        *(({"pool_size": size}, "pool_size") for size in (0, -4, 65, 4.0)),
        *(({"scale": scale}, "scale") for scale in (torch.nan, torch.inf, "1")),
    ]
    assert_refused(dsa.index_scores, arguments, cases)


def test_bad_selections(default_device):
    arguments = with_out(dsa.select_tokens, default_device)
    scores, out = arguments["scores"], arguments["out"]
    scalars = [({"top_k": top_k}, "top_k") for top_k in (0, -4, 30, 2**30 + 4, 2**62, 32.0)]
    scalars += [({"pool_size": size}, "pool_size") for size in (0, -1, 65, None)]
    cases = [
        *bad_tensors(arguments),
        *scalars,
        *((change | {"out": None}, subject) for change, subject in scalars),
        ({"scores": scores.bfloat16()}, "scores dtype"),
        ({"positions": arguments["positions"][1:]}, "positions shape"),
        ({"tail": False}, "out shape"),
        ({"out": out.long()}, "out dtype"),
        ({"out": inside(scores, out)}, "out memory"),
    ]
    assert_refused(dsa.select_tokens, arguments, cases)


def test_bad_attention(default_device):
    arguments = with_out(dsa.sparse_attention, default_device)
    q, cache, indices, *_ = arguments.values()
    wide = q.new_zeros(5, 8, 1025)
    longer = q.new_zeros(6, 8, 512)
    cases = [
        *bad_tensors(arguments),
        ({"q": wide, "out": wide}, "latent width must be at most 1024"),
        ({"cache": cache[..., 1:]}, "cache entry size"),
        ({"cache": cache[0]}, "cache shape"),
        ({"cache": cache[:, :0]}, "cache shape"),
        ({"indices": indices[1:]}, "indices shape"),
        ({"out": q.float()}, "out dtype"),
        ({"out": inside(cache, q)}, "out memory"),
        ({"q": longer[1:], "out": longer[:5]}, "out memory"),
        *(({"scale": scale}, "scale") for scale in (torch.nan, torch.inf, None)),
        *(({"cache_scale": scale}, "(cache_)?scale") for scale in (0.0, -1.0, torch.nan, None)),
    ]
    assert_refused(dsa.sparse_attention, arguments, cases)


def test_bad_head_linears(default_device):
    arguments = with_out(dsa.head_linear, default_device)
    x, weight, out = arguments.values()
    cases = [
        *bad_tensors(arguments),
        ({"x": x[0], "out": None}, "x shape"),
        ({"x": x[:, :1].expand(-1, 65536, -1)}, "x heads"),
        ({"weight": weight[1:]}, "weight shape"),
        ({"weight": weight[..., 1:]}, "weight shape"),
        ({"weight": weight.float()}, "weight dtype"),
        ({"out": out.half()}, "out dtype"),
        ({"out": inside(x, out)}, "out memory"),
        ({"out": inside(weight, out)}, "out memory"),
    ]
    assert_refused(dsa.head_linear, arguments, cases)


def test_bad_layer_calls(default_device):
    layer = small_layer(default_device)
    arguments = layer_call(layer)
    x, cache = arguments["x"], arguments["cache"]
    arguments["out"] = torch.zeros_like(x)
    latents, keys, pools = cache
    longer = x.new_zeros(len(x) + 1, 64)
    parts = [
        ({"latents": latents.bfloat16()}, "(cache|latents) dtype"),
        ({"latents": latents[..., 1:]}, "(cache|latents) entry size"),
        ({"latents": latents.flatten(0, 1)}, "(cache|latents) shape"),
        ({"latents": latents[1:]}, "keys shape"),
        ({"latents": latents[:, :4]}, "keys shape"),
        ({"latents": None}, "latents must be a tensor"),
        ({"keys": keys.half(), "pools": pools.half()}, "keys dtype"),
        ({"pools": pools[:, :1]}, "pools shape"),
        ({"pools": inside(keys, pools)}, "pools memory"),
        ({"keys": inside(latents, keys)}, "keys memory"),
    ]
    cases = [
        *bad_tensors(arguments),
        *(({"cache": cache._replace(**change)}, subject) for change, subject in parts),
        *(({"cache": bad}, "cache must be a Cache") for bad in (None, latents, cache[:2])),
        ({"x": x.float()}, "x dtype"),
        ({"x": x[:, 1:]}, "x shape"),
        ({"out": x.half()}, "out dtype"),
        ({"x": longer[1:], "out": longer[:-1]}, "out memory"),
        ({"out": inside(layer.in_proj, x)}, "out memory"),
    ]
    assert_refused(layer, arguments, cases, name=r"dsa[._][Ll]ayer")


def test_weights_that_do_not_fit_together(default_device):
    layer = small_layer(default_device)
    arguments, weights = layer_call(layer), dict(layer.named_parameters())

    def run(cache, **changes):
        dsa.Layer(**changes)(**arguments | {"cache": cache})

    cases = [
        *(
            ({name: weights[name][None]}, f"(key_)?{name.removeprefix('key_')} shape")
            for name in weights
        ),
        *(({name: weights[name].half()}, f"{name} dtype") for name in ("q_proj", "out_proj")),
        ({"in_proj": weights["in_proj"][:-32]}, "in_proj rows"),
        ({"in_proj": weights["in_proj"][:-1]}, "q_proj shape"),
        ({"kv_norm": weights["kv_norm"][1:]}, "kv_norm shape"),
        ({"key_up": weights["key_up"][..., :0]}, "key_up shape"),
        ({"value_up": weights["value_up"][1:]}, "value_up shape"),
        ({"out_proj": weights["out_proj"][1:]}, "out_proj shape"),
        ({"ape": None}, "ape must be a tensor"),
        *(({"top_k": top_k}, "top_k") for top_k in (0, 30, 32.0)),
        ({"eps": -1.0}, "eps"),
        ({"key_eps": torch.nan}, "(key_)?eps"),
        ({"cache_scale": 0.0}, "(cache_)?scale"),
        ({"settings": torch.ones(3)}, "settings"),
    ]
    assert_refused(run, weights | {"cache": arguments["cache"]}, cases, name=r"dsa[._][Ll]ayer")


def test_bad_new_caches():
    cases = [({"num_pages": pages}, "num_pages") for pages in (-1, 2.0)]
    cases += [({"page_size": size}, "page_size") for size in (0, -4, 6, None)]
    assert_refused(small_layer("cpu").new_cache, {"num_pages": 2}, cases)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("qk_rope_head_dim", 64),
        ("q_lora_rank", None),
        ("attention_bias", True),
        ("num_key_value_heads", 2),
        ("kv_lora_rank", 1025),
        ("index_kpool", 0),
        ("index_kpool", 65),
        ("index_topk", 0),
        ("index_topk", 30),
    ],
)
def test_an_unsupported_config_field_is_named(field, value):
    attention = glm_attention()
    vars(attention.config)[field] = value  # Its own checks would refuse some of these.
    with pytest.raises(
        ValueError, match=rf"from_transformers: config\.{field} must .*got {value}(,|$)"
    ):
        dsa.Layer.from_transformers(attention)


def test_unsupported_modules():
    wrapped = glm_attention()
    wrapped.indexer.wk = torch.nn.Sequential(wrapped.indexer.wk)
    shared = glm_attention(indexer_types=["full"] * 3 + ["shared"] * 42)
    cases = [
        ({"attention": shared}, r"config\.indexer_types\[3\]"),
        ({"attention": wrapped}, r"indexer\.wk"),
        ({"attention": glm_attention().double()}, "q_a_proj dtype"),
        ({"attention": torch.nn.Linear(2, 2)}, "attention"),
    ]
    assert_refused(dsa.Layer.from_transformers, {}, cases, name=r"dsa\.Layer\.from_transformers")


def ways_to_lose(arguments, token, pages, page_size):
    """Copies of a call with a bad index for a token, which is the only one of its sequence."""
    sequence, position = (int(arguments[name][token]) for name in ("seq_ids", "positions"))
    sequences, columns = arguments["block_table"].shape
    for name, place, values in [
        ("positions", token, (columns * page_size, 2**32 + 1, 2**63 - 1)),
        ("seq_ids", token, (-1, sequences, 2**32)),
        ("block_table", (sequence, position // page_size), (-1, pages, 2**32)),
    ]:
        for value in values:
            call = with_int64(clone(arguments))
            call[name][place] = value
            yield call, f"{name} must be .*, got {value}(,|$)"


def result_with_fault(function, call, message):
    """On a GPU the call runs to its end. The CPU gives None, and must have written nothing."""
    if call["positions"].is_cuda:
        with raises_fault(message):
            return function(**call)
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor | tuple)]
    before = clone(tensors)
    with pytest.raises(ValueError, match=message):
        function(**call)
    assert_same_bits(tensors, before)
    return None


def test_index_write_of_a_lost_token(device):
    arguments = CALLS[dsa.index_write](device, lengths=(4, 4))
    dsa.index_write(**rows_of(arguments, slice(3)))
    arguments = rows_of(arguments, slice(3, None))
    expected = dsa.index_write(**rows_of(clone(arguments), slice(1, None)))
    for call, message in ways_to_lose(arguments, 0, *arguments["keys"].shape[:2]):
        result = result_with_fault(dsa.index_write, call, f"^index_write: {message}")
        if device.type == "cuda":
            assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_scores_of_a_lost_token(dtype, device):
    arguments = CALLS[dsa.index_scores](device, 3, (60, 150, 70), dtype=dtype)
    expected = dsa.index_scores(**arguments)
    for call, message in ways_to_lose(arguments, 0, len(arguments["pools"]), 64):
        result = result_with_fault(dsa.index_scores, call, f"^index_scores: {message}")
        if device.type == "cuda":
            assert result[0, :15].isnan().all()
            assert_same_bits(result[1:], expected[1:])


@pytest.mark.parametrize("position", [403, 2**32 + 1, 2**63 - 1])
def test_a_position_with_more_pools_than_scores(position, device):
    call = with_int64(CALLS[dsa.select_tokens](device))
    expected = dsa.select_tokens(**call)
    call["positions"][1], expected[1] = position, -1
    message = f"^select_tokens: positions must be .*below 403, got {position}(,|$)"
    result = result_with_fault(dsa.select_tokens, call, message)
    if device.type == "cuda":
        assert_same_bits(result, expected)


@pytest.mark.parametrize(("dtype", "keys"), [(BF16, 100), (BF16, 300), (torch.float32, 100)])
def test_attention_of_a_lost_token(dtype, keys, device):
    arguments = CALLS[dsa.sparse_attention](device, 3, width=64, keys=keys, dtype=dtype)
    arguments["indices"][0, -1] = arguments["positions"][0]
    expected = dsa.sparse_attention(**arguments)
    for call, message in ways_to_lose(arguments, 0, *arguments["cache"].shape[:2]):
        message = f"^sparse_attention: {message}"
        result = result_with_fault(dsa.sparse_attention, call, message)
        if device.type == "cuda":
            assert result[0].isnan().all()
            assert_same_bits(result[1:], expected[1:])


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("top_k", "length", "tail"), [(8, 20, True), (8, 21, True), (160, 20, True), (8, 17, False)]
)
def test_a_layer_with_a_lost_token(top_k, length, tail, dtype, device):
    layer = small_layer(device, dtype, index_topk=top_k, index_kpool_always_select_tail=tail)
    arguments = decoding_call(layer, (length, 12, 30))
    others, everyone = rows_of(clone(arguments), slice(1, None)), clone(arguments)
    expected = layer(**others)
    layer(**everyone)
    shape = arguments["cache"].latents.shape
    cases = [(*way, others["cache"]) for way in ways_to_lose(arguments, 0, *shape[:2])]
    # With only an earlier page missing, the token's own entries are written.
    arguments["block_table"][0, 0] = -1
    cases.append((arguments, "block_table must be .*, got -1(,|$)", everyone["cache"]))
    for call, message, cache in cases:
        result = result_with_fault(layer, call, rf"^dsa\.Layer: {message}")
        if device.type == "cuda":
            assert result[0].isnan().all()
            assert_same_bits((result[1:], call["cache"]), (expected, cache))


def test_a_bad_index_in_the_last_chunk_raises_before_the_first_is_written():
    layer = small_layer("cpu")
    call = layer_call(layer, [1030])
    call["seq_ids"][-1] = 1
    result_with_fault(layer, call, "seq_ids must be .*, got 1$")
