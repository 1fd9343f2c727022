"""What our loop cannot do runs on transformers', and `report` says why."""

import copy

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, GenerationMixin, LlamaForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import create_causal_mask

import spotweld
from generation import CACHE, assert_same_result, fast
from models import make_llm, make_padded, make_tokens

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("_our_attention")]


def check(stock, state, reason, inputs, change=lambda model: None):
    ours = spotweld.accelerate(copy.deepcopy(stock))
    results = []
    for model in (ours, stock):
        change(model)
        torch.manual_seed(0)
        results.append(model.generate(**inputs, max_new_tokens=6, disable_compile=True))
    assert_same_result(*results)
    report = spotweld.report(ours)
    assert report.generate.state == state
    assert reason in report.generate.reason
    assert "generate()" in str(report)
    return ours


CALLS = {
    "beam search": {"num_beams": 2},
    "use_cache=False": {"use_cache": False},
    "a StaticCache": {"cache_implementation": "static"},
    "output_hidden_states": {"output_hidden_states": True, "return_dict_in_generate": True},
    "assistant_early_exit": {"assistant_early_exit": 1},
}


@pytest.mark.parametrize("reason", CALLS)
def test_an_unusual_call(reason):
    prompt = make_tokens(1)
    ours = check(make_llm("Llama"), "partly fused", reason, {"inputs": prompt} | CALLS[reason])
    fast(ours, prompt)


def test_an_input_that_each_step_needs():
    inputs = {"inputs": make_tokens(), "token_type_ids": make_tokens()}
    check(make_llm("GPT2"), "partly fused", "token_type_ids", inputs)


@pytest.mark.parametrize(
    ("cached", "reason", "options"),
    [
        (7, "whole prompt", {}),
        (9, "whole prompt", {}),
        (4, "in chunks", {"prefill_chunk_size": 2}),
    ],
)
def test_a_cache_that_the_prompt_does_not_simply_continue(cached, reason, options):
    stock, tokens, results = make_llm("Llama"), make_tokens(1, 9), []
    ours = spotweld.accelerate(copy.deepcopy(stock))
    for model in (ours, stock):
        cache = {CACHE: DynamicCache()}
        with torch.no_grad():
            model(tokens[:, :cached], **cache)
        results.append(model.generate(tokens[:, :7], **options, **cache, max_new_tokens=6))
    assert_same_result(*results)
    assert reason in spotweld.report(ours).generate.reason


def test_a_window_over_padding_between_tokens():
    check(make_llm("Mistral", sliding_window=4), "partly fused", "window", make_padded("middle"))


def test_rotary_frequencies_that_change():
    rope = {"rope_type": "dynamic", "factor": 2.0}
    model = make_llm("Llama", rope_parameters=rope, max_position_embeddings=8)
    check(model, "left alone", "dynamic", {"inputs": make_tokens()})
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 24, "long_factor": [3.0] * 24}
    model = make_llm("Phi3", rope_parameters=rope, original_max_position_embeddings=10)
    check(model, "partly fused", "LongRoPE", {"inputs": make_tokens()})


class Fading(torch.nn.Module):
    """A graph would replay one value of its Python state."""

    factor = 1.0

    def forward(self, x):
        self.factor *= 0.7
        return x * self.factor


class Shifting(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **keywords):
        return super().prepare_inputs_for_generation(input_ids // 2, **keywords)


MODELS = {
    "lm_head has a hook": lambda m: m.lm_head.register_forward_hook(lambda m, x, y: -y),
    "training mode": lambda m: m.train(),
    "the eager attention": lambda m: m.set_attn_implementation("eager"),
    "Fading has code": lambda m: setattr(m.model.layers[0].mlp, "act_fn", Fading()),
    "own prepare_inputs_for_generation": lambda m: setattr(m, "__class__", Shifting),
    "some layers": lambda m: m.model.layers.pop(-1),
}


@pytest.mark.parametrize("reason", MODELS)
def test_an_unusual_model(reason):
    check(make_llm("Llama"), "left alone", reason, {"inputs": make_tokens()}, MODELS[reason])


def test_a_patched_mask_or_attention_function_still_runs(monkeypatch):
    def narrow_mask(**keywords):
        return create_causal_mask(**keywords, and_mask_function=lambda b, h, q, k: k > q - 3)

    def negated(*arguments, **keywords):
        return -sdpa_attention_forward(*arguments, **keywords)[0], None

    with monkeypatch.context() as patch:
        patch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", narrow_mask)
        check(make_llm("Llama"), "left alone", "masks", {"inputs": make_tokens()})
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", negated)
    check(make_llm("Llama"), "left alone", "attention function", {"inputs": make_tokens()})


def test_a_patched_loop_still_runs(monkeypatch):
    model = spotweld.accelerate(make_llm("Llama"))
    monkeypatch.setattr(GenerationMixin, "_sample", lambda *_, **__: "patched")
    for _ in range(2):
        assert model.generate(make_tokens(), max_new_tokens=2) == "patched"
        assert "replaced transformers' _sample" in spotweld.report(model).generate.reason
        spotweld.accelerate(model)


def test_transformers_own_errors_remain():
    model = spotweld.accelerate(make_llm("Llama"))
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(make_tokens(), max_new_tokens=2, temprature=0.5)
    with pytest.raises(ValueError, match="batch_size = 1"):
        model.generate(make_tokens(), max_new_tokens=2, prompt_lookup_num_tokens=2)
