"""When an accelerated Wan takes our attention."""

import copy
import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.transformers import transformer_wan
from torch.nn.attention import SDPBackend, sdpa_kernel

import spotweld
from models import LAYERS, PassingMode, error, make_wan, make_wan_inputs, run_and_count
from spotweld._backends import keys
from spotweld._blocks.dit import attention as dit_attention
from spotweld._blocks.sdpa import replaces_sdpa

pytestmark = [pytest.mark.usefixtures("_no_grad", "_our_attention"), pytest.mark.models]


def wide_model(device, **options):
    model = make_wan(device, num_attention_heads=2, attention_head_dim=128, **options).bfloat16()
    return model, make_wan_inputs(True, device, torch.bfloat16)


def kernel_calls(model, inputs):
    output, calls = run_and_count(model, inputs)
    return output, [block["attention"] for block in calls]


@pytest.mark.parametrize("fused_projections", [False, True])
def test_an_image_to_video_model_takes_it_thrice(fused_projections, default_device):
    stock, inputs = wide_model(default_device, image_dim=20, added_kv_proj_dim=256)
    inputs["encoder_hidden_states"] = torch.randn(2, 512, 32, device=default_device).bfloat16()
    inputs["encoder_hidden_states_image"] = torch.randn(2, 9, 20, device=default_device).bfloat16()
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


def replaced_function(_):
    stock = F.scaled_dot_product_attention
    return mock.patch.object(F, "scaled_dot_product_attention", lambda **named: stock(**named))


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        pytest.param(nullcontext, 2, id="none"),
        pytest.param(
            lambda model: torch.autocast(model.device.type, torch.bfloat16), 2, id="autocast"
        ),
        pytest.param(backend_of_model, 0, id="the model's"),
        pytest.param(lambda _: diffusers.attention_backend("_native_math"), 0, id="diffusers'"),
        pytest.param(lambda _: sdpa_kernel(SDPBackend.MATH), 0, id="PyTorch's"),
        pytest.param(lambda _: sdpa_kernel(ALL_BUT_CUDNN), 0, id="all but one"),
        pytest.param(replaced_function, 0, id="a patch"),
        pytest.param(lambda _: PassingMode(), 0, id="a function mode"),
        pytest.param(lambda model: model.device, 2, id="a default device"),
    ],
)
def test_a_chosen_attention_is_kept(choice, count, default_device):
    model, inputs = wide_model(default_device)
    expected = model(**inputs).sample
    with choice(spotweld.accelerate(model)):
        actual, calls = kernel_calls(model, inputs)
    assert calls == [count] * LAYERS
    assert error(actual, expected) < 0.02


def test_autocast_to_another_dtype_is_left_to_pytorch(default_device):
    x = torch.zeros(1, 4, 2, 128, device=default_device)
    with torch.autocast(default_device.type, torch.float16):
        assert not replaces_sdpa(*[x.bfloat16()] * 3)
        assert replaces_sdpa(*[x.half()] * 3)


@pytest.mark.parametrize("backend", [None, "spotweld"])
def test_fp8_is_for_the_self_attention_and_survives_pickling(backend, monkeypatch, default_device):
    model, inputs = wide_model(default_device)
    expected, precisions = model(**inputs).sample, []

    def spy(*operands, precision, **options):
        precisions.append(precision)
        return spotweld.attention(*operands, precision=precision, **options)

    for module in (dit_attention, keys):
        monkeypatch.setattr(module, "attention", spy)
    spotweld.accelerate(model, attention="fp8")
    if backend is not None:
        model.set_attention_backend(backend)
    model = pickle.loads(pickle.dumps(model))
    assert error(model(**inputs).sample, expected) < 0.05
    assert precisions == ["fp8", None] * LAYERS
    report = spotweld.report(model)
    assert "FP8" in report["blocks.0.attn1"].reason
    assert report["blocks.0.attn2"].reason == "Spotweld's attention"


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

    monkeypatch.setattr(dit_attention, "attention", stand_in("ours"))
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


def test_a_mask_is_kept(default_device):
    model, _ = wide_model(default_device)
    attention, x = model.blocks[0].attn2, torch.randn(1, 9, 256, device=default_device).bfloat16()
    spotweld.accelerate(model)
    masked = attention(x, x, (torch.arange(9, device=default_device) < 2).view(1, 1, 1, 9))
    assert error(masked, attention(x, x[:, :2])) < 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles(backend):
    model, inputs = wide_model("cuda")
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
    assert names.count("spotweld::attention") == 2 * LAYERS  # A new trace would add more.
    assert error(actual, expected) < 0.01
