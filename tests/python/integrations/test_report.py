"""`report` tells a model's present state, and `accelerate` logs what costs speed."""

import logging
import re

import diffusers
import peft
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from transformers.models.llama import modeling_llama as llama

import spotweld
from helpers import HAS_WGMMA
from models import LAYERS, LLMS, as_fp8_checkpoint, blocks_of, make_llm, make_tokens, make_wan
from spotweld._blocks import speed
from spotweld.integrations import Entry

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("_no_grad")]
FIRST = "model.layers.0"


@pytest.fixture(autouse=True)
def _avx2(monkeypatch):
    """The choice of matmul is then the same on every machine."""
    monkeypatch.setattr(speed, "_cpu_kernels", lambda: "avx2")


def changes(model, change):
    """The entries that differ after the change."""
    before = spotweld.report(model)
    change()
    return {name: e for name, e in spotweld.report(model).items() if e != before.get(name)}


def states(entries):
    return {name: entry.state for name, entry in entries.items()}


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("name", [*LLMS, "Wan"])
def test_every_block_is_left_alone_and_then_fused(name, caplog):
    model = make_wan() if name == "Wan" else make_llm(name)
    blocks = [path for path, module in model.named_modules() if module in blocks_of(model)]
    before = spotweld.report(model)
    assert before.names("left alone") == list(before)
    assert {before[path].reason for path in blocks} == {"accelerate has not replaced it"}
    after = spotweld.report(spotweld.accelerate(model))
    inside = [path for path in after if path.startswith(tuple(blocks))]
    assert len(inside) > 8 * LAYERS
    assert {after[path].state for path in inside} == {"fused"}
    assert warnings_in(caplog) == []


def test_the_table_groups_equal_blocks():
    model = make_llm("Llama", num_hidden_layers=4)
    report = spotweld.report(spotweld.accelerate(model, quant=spotweld.FP8_ROW, skip="layers.2"))
    rows = [re.split(r"  +", line) for line in str(report).splitlines()]
    assert rows[:3] == [
        ["Modules", "State", "Why, or how"],
        ["model.embed_tokens", "left alone", "Spotweld has no fused form of it"],
        ["model.layers.{0-3}", "fused"],
    ]
    starts = [row[:2] for row in rows]
    assert ["model.layers.{0-1,3}.mlp.{gate_proj,up_proj,down_proj}", "quantized"] in starts
    assert ["model.layers.2.self_attn.{q_proj,k_proj,v_proj,o_proj}", "fused"] in starts
    assert len(rows) < 20
    assert repr(report) == str(report)
    assert len(report.names("quantized")) == 21
    assert report["model.layers.2.mlp.up_proj"].reason == (
        "Not quantized, as skip has 'layers.2'. "
        "Spotweld's matmul for 2 to 4 rows, or else PyTorch's"
    )


def test_a_hook_shows_until_it_is_removed():
    model = spotweld.accelerate(make_llm("Llama"))
    clean, layer, hooks = spotweld.report(model), model.model.layers[0].mlp.up_proj, []
    changed = changes(model, lambda: hooks.append(layer.register_forward_hook(lambda *_: None)))
    assert changed[f"{FIRST}.mlp"] == Entry("partly fused", "Its fusions leave out up_proj")
    assert "a hook" in changed[f"{FIRST}.mlp.up_proj"].reason
    assert len(changed) == 2
    hooks[0].remove()
    assert spotweld.report(model) == clean


def test_a_hook_on_a_module_that_a_fusion_absorbs_shows():
    model = spotweld.accelerate(make_wan())
    changed = changes(model, lambda: model.blocks[1].norm3.register_forward_hook(lambda *_: None))
    assert states(changed) == {"blocks.1": "partly fused", "blocks.1.norm3": "left alone"}


def test_recording_hidden_states_changes_nothing():
    model = spotweld.accelerate(make_llm("Llama"))
    assert changes(model, lambda: model(make_tokens(), output_hidden_states=True)) == {}


def test_a_wrapper_shows_and_is_logged(caplog):
    model = make_llm("Llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x, inner=mlp.forward: inner(x)
    report = spotweld.report(spotweld.accelerate(model))
    assert report[f"{FIRST}.mlp"] == Entry(
        "left alone", "Its forward was wrapped or replaced", True
    )
    assert warnings_in(caplog) == [
        "accelerate: Its forward was wrapped or replaced (modules left alone: 1)"
    ]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_is_named(when, monkeypatch):
    model = make_llm("Llama")
    if when == "after":
        spotweld.accelerate(model)
    monkeypatch.setattr(llama, "rotate_half", lambda x: x)
    report = spotweld.report(spotweld.accelerate(model))
    reason = f"rotate_half was patched by {__name__}"
    assert report[f"{FIRST}.self_attn"] == Entry("left alone", reason, warns=True)
    assert report[f"{FIRST}.mlp"].state == "fused"


def test_another_class_is_named():
    model = make_llm("Llama", hidden_act="relu")
    model.model.layers[0].input_layernorm = torch.nn.RMSNorm(256)
    report = spotweld.report(spotweld.accelerate(model))
    assert report[f"{FIRST}.input_layernorm"].reason.endswith("normalization.RMSNorm")
    assert report[FIRST] == Entry("partly fused", "Its fusions leave out input_layernorm")
    assert report[f"{FIRST}.mlp"] == Entry("partly fused", "Its fusions leave out act_fn")


def test_another_processor_or_back_end_is_named():
    class Mine(WanAttnProcessor):
        pass

    model = spotweld.accelerate(make_wan())
    changed = changes(model, lambda: model.blocks[0].attn1.set_processor(Mine()))
    assert changed == {"blocks.0.attn1": Entry("left alone", "Its processor is Mine", warns=True)}
    assert spotweld.report(model)["blocks.0.attn2"].reason.startswith(("Spotweld's", "PyTorch's"))
    with diffusers.attention_backend("_native_math"):
        assert spotweld.report(model)["blocks.0.attn2"].reason.startswith("diffusers' attention")


def test_an_adapter_shows():
    model = spotweld.accelerate(make_llm("Llama", num_hidden_layers=1))
    config = peft.LoraConfig(target_modules=["q_proj"])
    assert states(changes(model, lambda: peft.inject_adapter_in_model(config, model))) == {
        f"{FIRST}.self_attn": "partly fused",
        f"{FIRST}.self_attn.q_proj": "left alone",
        f"{FIRST}.self_attn.q_proj.base_layer": "fused",
    }


def test_projections_that_are_no_longer_merged_show():
    model, other = (make_llm("Llama", num_hidden_layers=1) for _ in range(2))
    spotweld.accelerate(model)
    changed = changes(model, lambda: model.load_state_dict(other.state_dict(), assign=True))
    assert states(changed) == {f"{FIRST}.self_attn": "partly fused", f"{FIRST}.mlp": "partly fused"}


def test_a_checkpoints_static_scale_shows():
    model = as_fp8_checkpoint(make_llm("Llama", num_hidden_layers=1))
    model.model.layers[0].mlp.up_proj.activation_scale = torch.nn.Parameter(torch.tensor(0.1))
    assert spotweld.report(model)[f"{FIRST}.mlp.up_proj"].state == "left alone"
    report = spotweld.report(spotweld.accelerate(model))
    assert "static activation_scale" in report[f"{FIRST}.mlp.up_proj"].reason
    assert "static" not in report[f"{FIRST}.mlp.gate_proj"].reason
    assert report[f"{FIRST}.mlp"].state == "partly fused"


@pytest.mark.parametrize("kernels", ["wgmma", "portable", "avx512"])
def test_fp8_is_said_to_save_memory_only_where_it_is_slower(kernels, caplog, monkeypatch):
    monkeypatch.setattr(speed, "kernels_of", lambda _: kernels)
    model = spotweld.accelerate(make_llm("Llama"), quant=spotweld.FP8_GROUP)
    reason = spotweld.report(model)[f"{FIRST}.mlp.up_proj"].reason
    if kernels == "wgmma":
        assert (reason, warnings_in(caplog)) == ("FP8_BLOCK", [])
    else:
        assert "only saves memory" in reason
        assert warnings_in(caplog) == [f"accelerate: {reason} (modules quantized: 21)"]


@pytest.mark.parametrize(("kernels", "state"), [("wgmma", "fused"), ("portable", "left alone")])
def test_it_says_whose_matmul_runs(kernels, state, monkeypatch):
    monkeypatch.setattr(speed, "kernels_of", lambda _: kernels)
    entry = spotweld.report(spotweld.accelerate(make_llm("GPT2", dtype=torch.bfloat16)))["lm_head"]
    assert entry.state == state
    assert entry.reason.startswith("Spotweld's matmul" if state == "fused" else "PyTorch's matmul")


@pytest.mark.cuda
def test_it_describes_a_model_on_the_gpu():
    model = make_wan("cuda", num_attention_heads=2, attention_head_dim=128).bfloat16()
    report = spotweld.report(spotweld.accelerate(model, quant=spotweld.FP8_GROUP))
    assert (report["blocks.0.attn1"].reason == "Spotweld's attention") == HAS_WGMMA
    assert (report.warnings() == []) == HAS_WGMMA


def test_a_pipelines_other_components_are_named(caplog):
    scheduler, encoder = diffusers.UniPCMultistepScheduler(), make_llm("Gemma")
    pipe = diffusers.WanPipeline(None, encoder, None, scheduler, make_wan())
    with caplog.at_level(logging.INFO, "spotweld"):
        report = spotweld.report(spotweld.accelerate(pipe))
    assert report["text_encoder"] == Entry("left alone", "Spotweld has no fused form of it")
    assert report["transformer.blocks.0"] == Entry("fused")
    assert "left alone: text_encoder" in caplog.messages[0]


def test_a_model_of_ones_own_and_something_that_is_no_model():
    assert str(spotweld.report(torch.nn.GRU(2, 2))).splitlines()[1].startswith("(the model)  left")
    own = torch.nn.Sequential(spotweld.nn.RMSNorm(8), torch.nn.GRU(8, 8))
    assert states(spotweld.report(own)) == {"0": "fused", "1": "left alone"}
    with pytest.raises(ValueError, match="report: model must be a module or a pipeline, got str"):
        spotweld.report("gpt2")
