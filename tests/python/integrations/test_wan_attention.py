"""The attention kernel that `accelerate` gives Wan on Hopper, and when a model takes it."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.transformers import transformer_wan
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import spotweld
from helpers import (
    DTYPES,
    FP32_ROUNDOFF,
    HAS_GPU,
    HAS_WGMMA,
    assert_rounded_once,
    assert_same_bits,
    offset,
    short_name,
)
from models import LAYERS, error, make_wan, make_wan_inputs, run_and_count
from spotweld._blocks.dit import attention as dit_attention
from spotweld._blocks.dit.dense_attention import attend, suits_kernel
from spotweld._core import native

pytestmark = pytest.mark.usefixtures("_no_grad")
half_dtypes = pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)


def on_hopper(test):
    return pytest.mark.cuda(pytest.mark.skipif(HAS_GPU and not HAS_WGMMA, reason="no wgmma")(test))


def operands(batch, queries, keys, heads, dtype=torch.bfloat16, device="cuda"):
    return [
        torch.randn(batch, tokens, heads, 128, device=device).to(dtype)
        for tokens in (queries, keys, keys)
    ]


def attend_and_check(q, k, v):
    assert suits_kernel(q, k, v)
    result, info, keys = attend(q, k, v), torch.finfo(q.dtype), k.shape[1]
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    q = q * 128**-0.5
    weights = (q @ k.mT).softmax(-1)
    exact = weights @ v
    # An error in a score moves its weight by that share, and the result by that of v - exact. The
    # tensor cores truncate each sum of 16 terms, which costs up to two roundings.
    shares = FP32_ROUNDOFF * (20 * q.abs() @ k.abs().mT + keys / 8 + 16)
    moved = (weights * shares) @ v.abs() + (weights * shares).sum(-1, keepdim=True) * exact.abs()
    # Weights are rounded to the dtype, and the largest is at least 1.
    rounded = info.eps / 2 * (weights + info.smallest_normal) @ v.abs()
    assert_rounded_once(result.transpose(1, 2), exact, moved + rounded)
    return result


@on_hopper
@half_dtypes
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [
        (1, 1, 1, 1),
        (2, 128, 128, 3),
        (3, 129, 63, 2),
        (1, 300, 129, 5),
        (2, 17, 1100, 1),
        pytest.param(1, 3000, 257, 24, id="several jobs to a block"),
        pytest.param(1, 100, 400, 300, id="more heads than blocks"),
        pytest.param(1, 300, 27280, 2, id="Wan 5B's keys"),
        (0, 5, 7, 2),
        (2, 0, 7, 2),
    ],
)
def test_values(batch, queries, keys, heads, dtype):
    q, k, v = operands(batch, queries, keys, heads, dtype)
    assert_same_bits(attend_and_check(q, k, v), attend(q, k, v))


@on_hopper
@half_dtypes
@pytest.mark.parametrize("slope", [-1, -0.1, -0.01, 0.01, 1])
def test_scores_that_rise_or_fall_along_the_keys(slope, dtype):
    """The steeper ones outgrow the softmax's reference in every tile, or never come near it."""
    q, k, v = operands(1, 200, 1000, 2, dtype)
    q[:, ::3, :, 0] = 128**0.5
    k[..., 0] = slope * torch.arange(1000, device="cuda")[:, None]
    attend_and_check(q, k, v)


@on_hopper
@half_dtypes
@pytest.mark.parametrize("sharpness", [0, 8, 100])
def test_flat_and_sharp_attention(sharpness, dtype):
    q, k, v = operands(1, 200, 700, 2, dtype)
    attend_and_check(q * sharpness, k, v)


@on_hopper
def test_keys_past_the_end_count_for_nothing():
    q, k, v = operands(1, 40, 130, 1)
    attend_and_check(q.abs() + 4, -k.abs() - 4, v)  # A zero key would outweigh them all.


@on_hopper
def test_columns_of_a_fused_projection_among_nan():
    buffer = torch.full((2, 310, 4, 2, 128), torch.nan, dtype=torch.bfloat16, device="cuda")
    buffer[:, :300, :3].normal_()
    q, k, v, _ = buffer[:, :300].unbind(2)
    assert_same_bits(attend_and_check(q, k, v), attend(*(x.contiguous() for x in (q, k, v))))


@on_hopper
@half_dtypes
def test_nan_stays_in_its_query_or_head(dtype):
    q, k, v = operands(2, 40, 700, 2, dtype)
    q *= 30
    q[0, 3, 0, 5] = k[1, 200, 1, 70] = torch.nan
    spoiled = torch.zeros_like(q, dtype=torch.bool)
    spoiled[0, 3, 0] = spoiled[1, :, 1] = True
    assert torch.equal(~attend(q, k, v).isfinite(), spoiled)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q.float(), k, v), "q dtype"),
        (lambda q, k, v: (q, k.half(), v), "k dtype"),
        (lambda q, k, v: (q[..., :64], k, v), "q shape"),
        (lambda q, k, v: (q, k[:, :0], v[:, :0]), "k shape"),
        (lambda q, k, v: (q, k[:, :, :1], v), "k shape"),
        (lambda q, k, v: (q, k, v[:, 1:]), "v shape"),
        (lambda q, k, v: (q, k, offset(v)), "v strides"),
        (lambda q, k, v: (q.transpose(1, 2).contiguous().transpose(1, 2), k, v), "q strides"),
    ],
)
def test_what_the_kernel_cannot_take(change, message, default_device):
    changed = change(*operands(1, 4, 6, 2, device=default_device))
    assert not suits_kernel(*changed)
    with pytest.raises(ValueError, match=f"dense_attention: {message}"):
        attend(*changed)


def test_it_needs_hopper(device):
    q, k, v = operands(1, 4, 6, 2, device=device)
    if device.type == "cuda" and native.export("has_wgmma")(0):  # Also asks the path.
        attend_and_check(q, k, v)
    else:
        assert not suits_kernel(q, k, v)
        with pytest.raises(ValueError, match="q device must be a Hopper GPU"):
            attend(q, k, v)


def wide_model(**options):
    model = make_wan("cuda", num_attention_heads=2, attention_head_dim=128, **options).bfloat16()
    return model, make_wan_inputs(True, "cuda", torch.bfloat16)


def kernel_calls(model, inputs):
    output, calls = run_and_count(model, inputs)
    return output, [block["dense_attention"] for block in calls]


@on_hopper
@pytest.mark.parametrize("fused_projections", [False, True])
def test_an_image_to_video_model_takes_it_thrice(fused_projections):
    stock, inputs = wide_model(image_dim=20, added_kv_proj_dim=256)
    inputs["encoder_hidden_states"] = torch.randn(2, 512, 32, device="cuda").bfloat16()
    inputs["encoder_hidden_states_image"] = torch.randn(2, 9, 20, device="cuda").bfloat16()
    if fused_projections:
        stock.fuse_qkv_projections()
    exact = copy.deepcopy(stock).float()(**{k: v.float() for k, v in inputs.items()}).sample
    actual, calls = kernel_calls(spotweld.accelerate(copy.deepcopy(stock)), inputs)
    assert calls == [3] * LAYERS
    assert error(actual, exact) <= 1.1 * error(stock(**inputs).sample, exact)


@contextmanager
def backend_of_model(model):
    model.set_attention_backend("native")
    yield


ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PassingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def replaced_function(_):
    stock = F.scaled_dot_product_attention
    return mock.patch.object(F, "scaled_dot_product_attention", lambda **named: stock(**named))


@on_hopper
@pytest.mark.parametrize(
    ("choice", "count"),
    [
        pytest.param(nullcontext, 2, id="none"),
        pytest.param(lambda _: torch.autocast("cuda", torch.bfloat16), 2, id="autocast"),
        pytest.param(backend_of_model, 0, id="the model's"),
        pytest.param(lambda _: diffusers.attention_backend("_native_math"), 0, id="diffusers'"),
        pytest.param(lambda _: sdpa_kernel(SDPBackend.MATH), 0, id="PyTorch's"),
        pytest.param(lambda _: sdpa_kernel(ALL_BUT_CUDNN), 0, id="all but one"),
        pytest.param(replaced_function, 0, id="a patch"),
        pytest.param(lambda _: PassingMode(), 0, id="a function mode"),
        pytest.param(lambda _: torch.device("cuda"), 2, id="a default device"),
    ],
)
def test_a_chosen_attention_is_kept(choice, count):
    model, inputs = wide_model()
    expected = model(**inputs).sample
    with choice(spotweld.accelerate(model)):
        actual, calls = kernel_calls(model, inputs)
    assert calls == [count] * LAYERS
    assert error(actual, expected) < 0.02


@on_hopper
def test_autocast_to_another_dtype_is_left_to_pytorch():
    with torch.autocast("cuda", torch.float16):
        assert not suits_kernel(*operands(1, 4, 6, 2))
        assert suits_kernel(*operands(1, 4, 6, 2, torch.float16))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ["ours", "ours"]),
        ("mask", ["diffusers'", "diffusers'"]),
        ("backend", ["diffusers'", "diffusers'"]),
        ("registered", ["diffusers'", "diffusers'"]),
        ("patched", ["diffusers'", "diffusers'"]),
        ("parallel", ["diffusers'", "ours"]),  # The text's tokens are not split over ranks.
    ],
)
def test_what_a_processor_leaves_to_diffusers(choice, expected, monkeypatch):
    """On any machine, with stand-ins for both attentions."""
    taken = []

    def stand_in(name):
        return lambda q, *_, **__: (taken.append(name), q)[1]

    monkeypatch.setattr(dit_attention, "suits_kernel", lambda *_: True)
    monkeypatch.setattr(dit_attention, "attend", stand_in("ours"))
    monkeypatch.setattr(
        transformer_wan, "dispatch_attention_fn", dispatch := stand_in("diffusers'")
    )
    if choice != "patched":
        monkeypatch.setattr(dit_attention, "_STOCK_DISPATCH", dispatch)
    model, x = spotweld.accelerate(make_wan()), torch.randn(1, 9, 96)
    if choice == "backend":
        model.set_attention_backend("native")
    if choice == "registered":
        name = diffusers.AttentionBackendName.NATIVE
        monkeypatch.setitem(_AttentionBackendRegistry._backends, name, stand_in("the user's"))
    mask = torch.ones(1, 1, 1, 9, dtype=torch.bool) if choice == "mask" else None
    for attention, context in ((model.blocks[0].attn1, None), (model.blocks[0].attn2, x)):
        attention.processor._parallel_config = object() if choice == "parallel" else None
        attention(x, context, mask)
    assert taken == expected


@on_hopper
def test_a_mask_is_kept():
    model, _ = wide_model()
    attention, x = model.blocks[0].attn2, torch.randn(1, 9, 256, device="cuda").bfloat16()
    spotweld.accelerate(model)
    masked = attention(x, x, (torch.arange(9, device="cuda") < 2).view(1, 1, 1, 9))
    assert error(masked, attention(x, x[:, :2])) < 0.02


@on_hopper
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles(backend):
    model, inputs = wide_model()
    inputs["timestep"] = inputs["timestep"][:, 0]
    # The compiler takes equal sizes for one, so no other is 5.
    longer = inputs | {"hidden_states": torch.randn(2, 16, 5, 8, 6, device="cuda").bfloat16()}
    expected = spotweld.accelerate(model)(**inputs).sample
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend=backend)
    model(**longer)
    with torch.profiler.profile() as profile:
        actual = model(**inputs).sample
    names = [event.name for event in profile.events()]
    assert names.count("spotweld::dense_attention") == 2 * LAYERS  # A new trace would add more.
    assert error(actual, expected) < 0.01


@on_hopper
def test_it_replays_in_a_cuda_graph():
    (q, k, v), graph = operands(2, 300, 200, 2), torch.cuda.CUDAGraph()
    attend(q, k, v)
    with torch.cuda.graph(graph):
        result = attend(q, k, v)
    k.normal_()
    graph.replay()
    assert_same_bits(result, attend(q, k, v))
