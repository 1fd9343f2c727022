"""What is particular to some families: images, soft caps, RoPE's tables and a step's launches."""

import copy
import inspect
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import spotweld
from models import (
    LAYERS,
    LLMS,
    QUANTS,
    VLMS,
    blocks_of,
    error,
    fp8_layers,
    launches,
    make_image_prompt,
    make_llm,
    make_tokens,
    make_vlm,
    row_operators,
    run_and_count,
    with_softcap,
)
from spotweld._blocks import linears, speed
from spotweld._blocks.decoder.paged import PagedLayers

pytestmark = [
    pytest.mark.models,
    pytest.mark.usefixtures("_no_grad", "_our_matmuls", "_our_attention"),
]
GENERATE = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize("name", VLMS)
def test_a_prompt_with_images_generates_the_stock_logits(name, default_device):
    model, inputs = make_vlm(name, default_device), make_image_prompt(name, default_device)
    expected = model.generate(**inputs, **GENERATE)
    actual = spotweld.accelerate(model).generate(**inputs, **GENERATE)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5
    assert row_operators(run_and_count(model, inputs)[1]) == row_operators(launches(name))


@pytest.mark.parametrize("name", VLMS)
def test_a_vision_tower_is_left_alone(name):
    model = spotweld.accelerate(make_vlm(name), quant=spotweld.FP8_GROUP)
    assert all("language_model.layers" in path for path in fp8_layers(model))
    tower = model.model.vision_tower if name == "Gemma3" else model.model.visual
    assert not any(type(part).__module__.startswith("spotweld") for part in tower.modules())


@pytest.mark.parametrize("call", ["plain", "padded on the right", "training"])
def test_gemma2_keeps_its_soft_cap_whichever_attention_runs(call):
    stock, tokens = make_llm("Gemma2").train(call == "training"), make_tokens()
    model, real = spotweld.accelerate(copy.deepcopy(stock)), torch.ones_like(tokens)
    if call == "padded on the right":
        real[0, -2:] = 0
    expected = with_softcap(stock)(tokens, attention_mask=real).logits
    assert error(model(tokens, attention_mask=real).logits, expected) < 1e-5
    for block in blocks_of(stock):
        block.self_attn.attn_logit_softcapping = None
    assert error(stock(tokens, attention_mask=real).logits, expected) > 1e-2


def test_gemma2s_eager_attention_still_takes_a_bias_and_gives_its_weights():
    stock, tokens = with_softcap(make_llm("Gemma2")), make_tokens()
    model = spotweld.accelerate(copy.deepcopy(stock))
    bias = {"attention_mask": torch.randn(2, 1, 7, 7).tril()}
    assert error(model(tokens, **bias).logits, stock(tokens, **bias).logits) < 1e-5
    expected = stock(tokens, output_attentions=True).attentions
    torch.testing.assert_close(model(tokens, output_attentions=True).attentions, expected)
    model.config.output_attentions = True
    torch.testing.assert_close(model(tokens).attentions, expected)


ROPES = {
    "default": {},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "dynamic": {"factor": 2.0},
    "longrope": {
        "short_factor": [1.5] * 32,
        "long_factor": [4.0] * 32,
        "original_max_position_embeddings": 16,
    },
}


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tables_are_stocks_on_both_sides_of_the_original_context(kind, dtype, default_device):
    rope = {"rope_parameters": {"rope_type": kind, **ROPES[kind]}, "max_position_embeddings": 64}
    stock = make_llm("Llama", default_device, dtype, num_hidden_layers=1, **rope)
    model = spotweld.accelerate(copy.deepcopy(stock))
    x = torch.empty(0, dtype=dtype, device=default_device)
    for last in (15, 16, 100, 3):
        positions = torch.tensor([[0, 1, 2], [2, last, 1]], device=default_device)
        actual, expected = (m.model.rotary_emb(x, positions) for m in (model, stock))
        torch.testing.assert_close(actual, expected)
    state = spotweld.report(model)["model.rotary_emb"].state
    assert state == ("partly fused" if kind == "dynamic" else "fused")


class Launches(TorchDispatchMode):
    """Counts every operator that would be a kernel, a copy or a wait on a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return function(*args, **(kwargs or {}))


def logits_and_gated_calls(model, tokens):
    with Launches() as mode:
        return model(tokens).logits, mode.counts["gated_linear"] + mode.counts["gated_scaled_mm"]


@pytest.mark.parametrize("name", ["Llama", "Gemma3", "Phi3"])
@pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP, spotweld.FP8_ROW])
def test_a_long_prompt_takes_the_gate_in_the_matmul(name, quant, default_device, monkeypatch):
    model = make_llm(name, default_device, torch.bfloat16, intermediate_size=1024)
    tokens = make_tokens(4, 50, default_device)
    if speed.kernels_of(tokens) != "wgmma":
        monkeypatch.setattr(linears, "suits_gated_kernel", lambda x: True)
        tokens = tokens[:, :4]
    logits, calls = logits_and_gated_calls(spotweld.accelerate(model, quant=quant), tokens)
    assert calls == LAYERS
    monkeypatch.setattr(linears, "suits_gated_kernel", lambda x: False)
    assert torch.equal(logits, model(tokens).logits)


def test_the_gate_in_the_matmul_bypasses_no_bias_and_no_hook(monkeypatch):
    monkeypatch.setattr(linears, "suits_gated_kernel", lambda x: True)
    biased = spotweld.accelerate(make_llm("Llama", mlp_bias=True))
    assert logits_and_gated_calls(biased, make_tokens())[1] == 0
    hooked = spotweld.accelerate(make_llm("Llama"))
    blocks_of(hooked)[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert logits_and_gated_calls(hooked, make_tokens())[1] == LAYERS - 1


class IdleCache(transformers.DynamicCache, PagedLayers):
    def attend(self, layer, q, k, v, rotation, **scores):
        return self.attended


def launches_of_a_step(model):
    """Those inside the blocks but outside the cache, and those before and after the blocks."""
    cache, tokens, mode = IdleCache(), make_tokens(2, 1), Launches()
    cache.attended = torch.zeros(2, 1, 4, 64, dtype=model.dtype)
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    step = {keyword: cache, "position_ids": tokens, "attention_mask": torch.ones(1, 1, 1, 1)}
    model(tokens, **step)
    first, *_, last = blocks_of(model)
    marks = []
    first.register_forward_pre_hook(lambda *_: marks.append(mode.counts.copy()))
    last.register_forward_hook(lambda *_: marks.append(mode.counts.copy()))
    with mode:
        model(tokens, **step)
    return marks[1] - marks[0], mode.counts - (marks[1] - marks[0])


PYTORCHS = {"Gemma2": 1, "Gemma3": 1, "Glm4": 1, "Granite": 2, "Olmo2": 2, "Olmo3": 2}
"""The residual adds in a block that can join neither a norm nor a matmul."""


@pytest.mark.parametrize(
    ("name", "quant"),
    [*((name, "plain") for name in LLMS), ("Llama", "row"), ("Qwen3", "group"), ("Phi3", "group")],
)
def test_a_paged_step_has_no_launch_to_spare(name, quant):
    model = spotweld.accelerate(make_llm(name, dtype=torch.bfloat16), quant=QUANTS[quant])
    inside, outside = launches_of_a_step(model)
    expected = sum(map(Counter, launches(name, fp8=quant != "plain")), Counter())
    for in_the_cache in ("attention", "qk_norm_rope", "apply_rotary_pos_emb"):
        del expected[in_the_cache]
    expected["add"] = PYTORCHS.get(name, 0) * LAYERS
    if name == "Ministral3":  # Each block scales its queries, and the first finds the factor.
        expected.update(mul=LAYERS + 1, floor_divide=1, log1p=1, add=1, _to_copy=1)
    assert inside == expected
    assert not outside.keys() & {"_local_scalar_dense", "_to_copy", "cat", "arange"}
    if name in ("Llama", "Qwen3"):
        assert outside == dict.fromkeys(["embedding", "mul", "cos", "sin", "rmsnorm", "linear"], 1)


def test_longrope_does_not_wait_for_the_gpu():
    rope = {"rope_parameters": {"rope_type": "longrope", **ROPES["longrope"]}}
    model = spotweld.accelerate(make_llm("Llama", max_position_embeddings=64, **rope))
    assert not launches_of_a_step(model)[1].keys() & {"_local_scalar_dense", "_to_copy"}
