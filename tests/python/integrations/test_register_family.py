"""A user's own family is fused once its declaration has passed a trial."""

import copy
import pickle
import sys
import types
from dataclasses import replace

import arcee
import pytest
import torch
import transformers
from transformers.models.arcee import modeling_arcee
from transformers.models.llama import modeling_llama as llama

import spotweld
from models import DECODERS, LAYERS, LLMS, error, make_llm, make_tokens, run_and_count
from spotweld import _models
from spotweld._patching import known

pytestmark = [
    pytest.mark.models,
    pytest.mark.usefixtures("_no_grad", "_our_matmuls", "_our_attention"),
    pytest.mark.usefixtures("_registrations_end_with_the_test"),
]
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
FIRST_TRAINED_ON_16K = {"rope_parameters": None, "max_position_embeddings": 262144}


@pytest.fixture
def _nothing_is_shipped(monkeypatch):
    monkeypatch.setattr(_models, "SHIPPED", ())


def test_a_registered_family_is_fused_and_matches_stock():
    stock, tokens = make_llm("Arcee"), make_tokens()
    spotweld.register_family(arcee.SPEC, make_llm("Arcee", "meta", **SMALL))
    model = spotweld.accelerate(copy.deepcopy(stock))
    once = dict.fromkeys(["rmsnorm", "apply_rotary_pos_emb", "attention", "add_rmsnorm"], 1)
    for each in (model, pickle.loads(pickle.dumps(model))):
        actual, calls = run_and_count(each, tokens)
        assert calls == [once | {"linear": 4}] * LAYERS
        assert error(actual, stock(tokens).logits) < 1e-5
    assert torch.equal(*(m.generate(tokens, max_new_tokens=5) for m in (model, stock)))
    spotweld.accelerate(model, quant=spotweld.FP8_GROUP)
    assert [block["scaled_mm"] for block in run_and_count(model, tokens)[1]] == [4] * LAYERS


def test_the_example_and_the_random_numbers_are_left_as_they_were():
    example, tokens = make_llm("Arcee", **SMALL), make_tokens()
    expected, state = example(tokens).logits, torch.get_rng_state()
    spotweld.register_family(arcee.SPEC, example)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(example(tokens).logits, expected)
    assert example.config._attn_implementation == "sdpa"
    assert not spotweld.report(example).names("fused")


OWN_CODE = """
from transformers.models.llama.modeling_llama import *
from transformers.models.llama.modeling_llama import (
    ALL_ATTENTION_FUNCTIONS, LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm,
    eager_attention_forward,
)

class HalfStep(LlamaDecoderLayer):
    def forward(self, hidden_states, **options):
        h = hidden_states + 0.5 * self.self_attn(self.input_layernorm(hidden_states), **options)[0]
        return h + 0.5 * self.mlp(self.post_attention_layernorm(h))

class Model(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for index in range(config.num_hidden_layers):
            self.model.layers[index] = HalfStep(config, index)
"""


OWN_SPEC = replace(
    DECODERS["Llama"],
    name="Mine",
    modeling="notebook",
    block="HalfStep",
    rotary=None,
    residual_multiplier=lambda _: 0.5,
)


@pytest.fixture
def run_cell(monkeypatch):
    """Runs code in a notebook, and returns an instance of its model."""
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    notebook.__file__ = llama.__file__  # transformers reads this file to choose the attention.

    def run(code):
        exec(code, vars(notebook))
        return notebook.Model(make_llm("Llama", "meta", **SMALL).config).eval()

    return run


def test_a_notebooks_class_has_no_source_and_may_borrow_llamas(run_cell):
    stock, tokens = run_cell(OWN_CODE), make_tokens()
    spotweld.register_family(OWN_SPEC, stock)
    model = spotweld.accelerate(copy.deepcopy(stock))
    for each in (model, copy.deepcopy(model)):
        assert spotweld.report(each)["model.layers.0"].state == "fused"
        assert error(each(tokens).logits, stock(tokens).logits) < 1e-5


def test_a_class_that_is_defined_again_is_tested_again(run_cell):
    wrong = OWN_CODE.replace("0.5", "0.4")
    for _ in range(2):
        with pytest.raises(ValueError, match="changes the example's output"):
            spotweld.register_family(OWN_SPEC, run_cell(wrong))
        spotweld.register_family(OWN_SPEC, model := run_cell(OWN_CODE))
        assert spotweld.report(spotweld.accelerate(model))["model.layers.0"].state == "fused"


def test_a_parameter_that_fused_code_would_ignore_is_refused(run_cell):
    steered = OWN_CODE.replace("hidden_states, **options):", "hidden_states, steer=0, **options):")
    with pytest.raises(ValueError, match=r"spec\.block must take .* HalfStep, which takes steer"):
        spotweld.register_family(OWN_SPEC, run_cell(steered.replace("h + 0.5", "h + steer + 0.5")))


def test_an_attention_that_would_not_be_fused_or_get_the_cache_is_refused(run_cell):
    subclass = """
class Other(LlamaAttention):
    pass

class Model(Model):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].self_attn = Other(config, 1)
"""
    with pytest.raises(ValueError, match="the cache does not reach a fused attention"):
        spotweld.register_family(OWN_SPEC, run_cell(OWN_CODE + subclass))


def test_a_fused_model_outlives_its_registration():
    stock, tokens = make_llm("Arcee", **SMALL), make_tokens()
    spotweld.register_family(arcee.SPEC, stock)
    model = spotweld.accelerate(copy.deepcopy(stock))
    before = dict(spotweld.report(model))
    spotweld.register_family(spec := replace(arcee.SPEC), stock)
    assert dict(spotweld.report(model)) == before
    assert spotweld.accelerate(model).model.layers[0]._spec is spec
    assert error(model(tokens).logits, stock(tokens).logits) < 1e-5


@pytest.mark.parametrize(
    ("owner", "attribute", "path"),
    [(modeling_arcee.ArceeMLP, "forward", "mlp"), (modeling_arcee, "rotate_half", "self_attn")],
    ids=["method", "helper"],
)
def test_a_later_patch_runs(owner, attribute, path, monkeypatch):
    stock, tokens = make_llm("Arcee", **SMALL), make_tokens()
    spotweld.register_family(arcee.SPEC, stock)
    model, unpatched = spotweld.accelerate(copy.deepcopy(stock)), stock(tokens).logits
    model(tokens)
    monkeypatch.setattr(owner, attribute, lambda *arguments: arguments[-1])
    assert error(stock(tokens).logits, unpatched) > 1e-2
    assert error(model(tokens).logits, stock(tokens).logits) < 1e-5
    reason = spotweld.report(model)[f"model.layers.0.{path}"].reason
    assert reason.endswith(f"{attribute} has changed since register_family checked it")


@pytest.mark.parametrize("name", LLMS)
@pytest.mark.usefixtures("_nothing_is_shipped")
def test_every_shipped_declaration_passes_the_trial_and_so_suits_a_paged_cache(name):
    spotweld.register_family(DECODERS[name], make_llm(name, "meta"))
    assert _models.SPECS.count(DECODERS[name]) == 1


@pytest.mark.parametrize(
    ("name", "options", "field", "value"),
    [
        ("Mistral", {"sliding_window": 4096}, "window", None),
        ("Gemma2", {"attn_logit_softcapping": 50.0}, "softcap", None),
        ("Ministral3", FIRST_TRAINED_ON_16K, "query_scale", None),
        ("Qwen3", {}, "qk_norm", None),
        ("Qwen3", {}, "qk_norm", ("k_norm", "q_norm")),
        ("Glm", {}, "interleaved", False),
        ("SmolLM3", {}, "rope", True),
        ("Gemma3", {}, "weight_offset", 0.0),
        ("Glm4", {}, "post_norms", None),
        ("Granite", {}, "residual_multiplier", None),
    ],
    ids=str,
)
@pytest.mark.usefixtures("_nothing_is_shipped")
def test_a_declaration_that_leaves_something_out_is_refused(name, options, field, value):
    spec = DECODERS[name]
    is_attentions = hasattr(spec.attention, field)
    change = {field: value}
    change = {"attention": replace(spec.attention, **change)} if is_attentions else change
    with pytest.raises(ValueError, match=r"spec must describe \w+, got one that changes the"):
        spotweld.register_family(replace(spec, **change), make_llm(name, "meta", **options))
    assert spec in _models.SPECS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modeling": "arcee_nowhere"}, "spec.modeling must name a Python module, got 'arcee_no"),
        ({"modeling": "json"}, "spec.modeling must have ALL_ATTENTION_FUNCTIONS, got 'json'"),
        ({"norm": "ArceeNorm"}, "spec.norm must name a class of .* example uses, got 'ArceeNorm'"),
        ({"mlp_norm": "ln_2"}, r"spec must describe ArceeDecoderLayer, .* KeyError\('ln_2'\)"),
        ({"mlp": "ArceeMLP"}, "DecoderSpec: mlp must be an MLPSpec, got str"),
    ],
    ids=str,
)
def test_a_wrong_name_is_refused_and_nothing_is_registered(change, message):
    model = make_llm("Arcee", **SMALL)
    with pytest.raises(ValueError, match=message):
        spotweld.register_family(replace(arcee.SPEC, **change), model)
    assert known.unknown_code(modeling_arcee.ArceeMLP) is not None
    with pytest.raises(ValueError, match="must be or hold"):
        spotweld.accelerate(model)


def test_other_arguments_are_refused():
    model = make_llm("Llama", "meta")
    with pytest.raises(ValueError, match="spec must be a DecoderSpec, got str"):
        spotweld.register_family("Arcee", model)
    with pytest.raises(ValueError, match="example must be a transformers model, got ArceeConfig"):
        spotweld.register_family(arcee.SPEC, transformers.ArceeConfig())
    with pytest.raises(ValueError, match="must be new to Spotweld, got Llama's LlamaDecoderLayer"):
        spotweld.register_family(DECODERS["Llama"], model)
