"""Adding a model family takes one short declaration and one command."""

import copy
import inspect
import json
import pickle
import runpy
import sys
from pathlib import Path

import arcee
import pytest
import torch

import spotweld
from models import LAYERS, error, fake_quantized, make_llm, make_tokens, run_and_count
from spotweld import _models
from spotweld._patching import fingerprints, known

pytestmark = [
    pytest.mark.models,
    pytest.mark.usefixtures("_no_grad", "_our_matmuls", "_our_attention"),
]
SCRIPT = Path(__file__).parents[3] / "scripts/add_fingerprints.py"


@pytest.fixture
def add_fingerprints(tmp_path, monkeypatch):
    """Registers Arcee, and gives a function that runs the command on a copy of the fingerprints."""
    table = copy.deepcopy(fingerprints.FINGERPRINTS)
    monkeypatch.setattr(_models, "SPECS", [*_models.SPECS, arcee.SPEC])
    monkeypatch.setattr(fingerprints, "FILE", tmp_path / "fingerprints.json")
    monkeypatch.setattr(fingerprints, "FINGERPRINTS", table)
    monkeypatch.setattr(known, "FINGERPRINTS", table)
    monkeypatch.setattr(known, "_checks", {})

    def run(family):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), family])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return fingerprints.FILE.read_text()

    return run


def test_a_short_declaration_is_fused_and_matches_stock(add_fingerprints):
    assert len(inspect.getsource(arcee).splitlines()) < 40
    add_fingerprints("Arcee")
    stock, tokens = make_llm("Arcee"), make_tokens()
    model = spotweld.accelerate(copy.deepcopy(stock))
    launches = {
        "attention": 1,
        "rmsnorm": 1,
        "apply_rotary_pos_emb": 1,
        "add_rmsnorm": 1,
        "linear": 4,
    }
    for each in (model, pickle.loads(pickle.dumps(model))):
        actual, calls = run_and_count(each, tokens)
        assert calls == [launches] * LAYERS
        assert error(actual, stock(tokens).logits) < 1e-5
    assert torch.equal(*(m.generate(tokens, max_new_tokens=5) for m in (model, stock)))


def test_a_declared_family_is_quantized(add_fingerprints):
    add_fingerprints("Arcee")
    stock, tokens = make_llm("Arcee", num_hidden_layers=1), make_tokens(1, 1)
    model = spotweld.accelerate(copy.deepcopy(stock), quant=spotweld.FP8_GROUP)
    actual, (calls,) = run_and_count(model, tokens)
    assert calls["scaled_mm"] == 4
    assert error(actual, fake_quantized(stock, spotweld.FP8_GROUP)(tokens).logits) < 1e-4


@pytest.mark.usefixtures("add_fingerprints")
def test_a_family_without_fingerprints_keeps_its_code():
    report = spotweld.report(spotweld.accelerate(make_llm("Arcee")))
    for path in ("model.layers.0", "model.layers.0.self_attn", "model.layers.0.mlp", "model.norm"):
        assert report[path].reason.endswith(".forward is not code that Spotweld knows")


def test_the_command_adds_helpers_and_shows_the_code_that_is_new(add_fingerprints, capsys):
    added = json.loads(add_fingerprints("Arcee"))[arcee.SPEC.modeling]
    classes = ("ArceeAttention", "ArceeDecoderLayer", "ArceeMLP", "ArceeRMSNorm")
    classes += ("ArceeRotaryEmbedding",)
    assert list(added) == [
        *(f"{c}.forward" for c in classes),
        "apply_rotary_pos_emb",
        "rotate_half",
    ]
    printed = capsys.readouterr().out
    assert "ArceeAttention.forward has the code of transformers.models." in printed
    assert printed.count("is new") == 1
    assert "self.down_proj(self.act_fn(self.up_proj(x)))" in printed


@pytest.mark.parametrize("family", [spec.name for spec in _models.SPECS])
def test_the_command_finds_nothing_to_add_to_a_shipped_family(family, add_fingerprints, capsys):
    shipped = Path(fingerprints.__file__).with_suffix(".json").read_text()
    assert add_fingerprints(family) == shipped
    assert capsys.readouterr().out == ""


def test_errors_list_the_registered_families(monkeypatch):
    def supported():
        with pytest.raises(ValueError, match="must be or hold") as raised:
            spotweld.accelerate(torch.nn.Identity())
        return str(raised.value)

    assert supported().endswith("SmolLM3, or diffusers' WanTransformer3DModel, got Identity")
    monkeypatch.setattr(_models, "SPECS", [arcee.SPEC])
    assert supported().endswith("must be or hold transformers' Arcee, got Identity")
