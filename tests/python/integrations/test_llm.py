"""What `accelerate` makes of transformers' models, at small sizes with random weights."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import transformers
from transformers.models.gpt2 import modeling_gpt2

import spotweld
from models import (
    LAYERS,
    LLAMAS,
    LLMS,
    QUANTS,
    as_fp8_checkpoint,
    error,
    fake_quantized,
    fp8_layers,
    launches,
    make_llm,
    make_tokens,
    make_wan,
    make_wan_inputs,
    row_operators,
    run_and_count,
    with_softcap,
)
from spotweld.integrations import Sampler

pytestmark = pytest.mark.usefixtures("_no_grad", "_our_matmuls", "_our_attention")
FP8 = pytest.mark.parametrize("quant", [QUANTS["group"], QUANTS["row"]], ids=["group", "row"])
LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 9,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 24, "long_factor": [4] * 24},
}


@pytest.mark.models
@pytest.mark.parametrize("name", LLMS)
@pytest.mark.parametrize("attention", ["default", "eager"])
def test_fp32_matches_stock(name, attention, default_device):
    model = make_llm(name, default_device)
    if attention == "eager":
        model.set_attn_implementation(attention)
    stock = with_softcap(copy.deepcopy(model))
    assert spotweld.accelerate(model) is model
    for length in (1, 7, 40):
        tokens = make_tokens(2, length, default_device)
        actual, calls = run_and_count(model, tokens)
        assert row_operators(calls) == row_operators(launches(name))
        assert error(actual, stock(tokens).logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((n, torch.bfloat16) for n in LLMS), ("Qwen3", torch.float16), ("GPT2", torch.float16)],
    ids=str,
)
def test_half_runs_every_fusion_and_is_as_accurate_as_stock(name, dtype, device):
    stock, tokens = make_llm(name, device, dtype), make_tokens(device=device)
    actual, calls = run_and_count(spotweld.accelerate(copy.deepcopy(stock)), tokens)
    exact = copy.deepcopy(with_softcap(stock)).float()(tokens).logits
    assert calls == launches(name)
    assert actual.dtype == dtype
    assert error(actual, exact) <= 1.1 * error(stock(tokens).logits, exact)


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}),
        ("Llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("Llama", {"hidden_act": "gelu"}),
        ("Llama", {"hidden_act": "relu"}),
        ("Llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 22}),
        ("Mistral", {"sliding_window": 3}),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("GPT2", {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}),
        ("GPT2", {"activation_function": "silu"}),
        ("Phi3", {"hidden_act": "relu", "sliding_window": 3}),
        ("Phi3", LONGROPE),
        ("Gemma2", {"attn_logit_softcapping": None}),
        ("Gemma3", {"use_bidirectional_attention": True}),
        ("Granite", {"residual_multiplier": 1.0}),
        ("Olmo2", {"num_key_value_heads": 1}),
        ("SmolLM3", {"use_sliding_window": True, "sliding_window": 3}),
    ],
    ids=str,
)
def test_a_config_is_followed(name, options):
    model, tokens = make_llm(name, **options), make_tokens()
    expected = model(tokens).logits, model.generate(tokens, max_new_tokens=5)
    spotweld.accelerate(model)
    assert error(model(tokens).logits, expected[0]) < 1e-5
    assert torch.equal(model.generate(tokens, max_new_tokens=5), expected[1])


@pytest.mark.models
@pytest.mark.parametrize(("quant", "bound"), [(None, 1e-5), (spotweld.FP8_GROUP, 0.15)])
def test_gpt2_attends_to_an_encoder(quant, bound):
    model = make_llm("GPT2", add_cross_attention=True)
    inputs = {"input_ids": make_tokens(), "encoder_hidden_states": torch.randn(2, 5, 256)}
    expected = model(**inputs).logits
    assert error(spotweld.accelerate(model, quant=quant)(**inputs).logits, expected) < bound


@pytest.mark.models
def test_gpt2_keeps_its_upcast_attention(monkeypatch):
    model, tokens = make_llm("GPT2", reorder_and_upcast_attn=True), make_tokens()
    model.set_attn_implementation("eager")
    expected = model(tokens).logits
    monkeypatch.setattr(modeling_gpt2, "eager_attention_forward", None)
    assert error(spotweld.accelerate(model)(tokens).logits, expected) < 1e-5


@pytest.mark.models
def test_gpt2_decodes_with_an_encoders_cache():
    model, tokens = make_llm("GPT2", add_cross_attention=True), make_tokens()
    options = {"encoder_hidden_states": torch.randn(2, 5, 256), "max_new_tokens": 4}
    expected = model.generate(tokens, **options)
    assert torch.equal(spotweld.accelerate(model).generate(tokens, **options), expected)


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "options"),
    [("Llama", {"attention_dropout": 0.1}), ("GPT2", {}), ("Phi3", {"resid_pdrop": 0.1})],
)
def test_training_mode_drops_what_stock_drops(name, options):
    stock, tokens = make_llm(name, **options), make_tokens()
    without = stock(tokens).logits
    outputs = []
    for model in (stock, spotweld.accelerate(copy.deepcopy(stock))):
        torch.manual_seed(1)
        outputs.append(model.train()(tokens).logits)
    assert error(outputs[0], without) > 0.01
    assert error(outputs[1], outputs[0]) < 1e-5


@pytest.mark.parametrize("name", LLMS)
@FP8
def test_fp8_is_the_stock_model_on_rounded_operands(name, quant):
    """One layer of one token, as a code that flips by a rounding is amplified by what follows."""
    stock, tokens = make_llm(name, num_hidden_layers=1), make_tokens(1, 1)
    actual = spotweld.accelerate(copy.deepcopy(stock), quant=quant)(tokens).logits
    assert error(actual, fake_quantized(stock, quant)(tokens).logits) < 1e-4


@pytest.mark.models
@pytest.mark.parametrize(("name", "length"), [*((n, 7) for n in LLMS), ("Qwen2", 40), ("GPT2", 40)])
@FP8
def test_fp8_is_fed_by_the_norms_and_activations(name, quant, length, default_device):
    stock = make_llm(name, default_device, torch.bfloat16)
    tokens = make_tokens(2, length, default_device)
    actual, calls = run_and_count(spotweld.accelerate(copy.deepcopy(stock), quant=quant), tokens)
    exact = copy.deepcopy(with_softcap(stock)).float()(tokens).logits
    assert calls == launches(name, fp8=True)
    assert actual.dtype == torch.bfloat16
    assert error(actual, exact) <= 1.2 * error(fake_quantized(stock, quant)(tokens).logits, exact)


@FP8
def test_fp8_takes_sizes_that_are_not_whole_blocks(quant, default_device):
    sizes = {"hidden_size": 200, "head_dim": 50, "intermediate_size": 330}
    stock, tokens = make_llm("Qwen2", default_device, **sizes), make_tokens(device=default_device)
    exact = stock(tokens).logits
    actual = spotweld.accelerate(copy.deepcopy(stock), quant=quant)(tokens).logits
    assert error(actual, exact) <= 1.2 * error(fake_quantized(stock, quant)(tokens).logits, exact)


@FP8
def test_fp8_frees_the_plain_weights_and_leaves_the_rest(quant):
    model = make_llm("Qwen3", dtype=torch.bfloat16)
    sizes = {name: p.nbytes for name, p in model.named_parameters()}
    spotweld.accelerate(model, quant=quant, skip=["down_proj", "layers.0", "layers.*.self_attn.o*"])
    layers = fp8_layers(model)
    parts = [*(f"self_attn.{x}_proj" for x in "qkv"), "mlp.gate_proj", "mlp.up_proj"]
    assert list(layers) == [f"model.layers.{i}.{part}" for i in (1, 2) for part in parts]
    for name, layer in layers.items():
        held = sum(p.untyped_storage().nbytes() for p in layer.state_dict().values())
        assert held <= 0.52 * sizes[f"{name}.weight"]
    others = [p for name, p in model.named_parameters() if name.rpartition(".")[0] not in layers]
    assert {p.dtype for p in others} == {torch.bfloat16}
    assert model(make_tokens()).logits.isfinite().all()


@pytest.mark.models
@pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)
@pytest.mark.parametrize(
    "form", [((128, 128), "float"), ((128, 128), "ue8m0"), (None, "float")], ids=str
)
def test_an_fp8_checkpoint_is_adopted_as_it_is(quant, form):
    stock, tokens = make_llm("Qwen3", dtype=torch.bfloat16), make_tokens()
    model = as_fp8_checkpoint(stock, *form)
    before = copy.deepcopy(model.state_dict())
    actual, calls = run_and_count(spotweld.accelerate(model, quant=quant), tokens)
    after = model.state_dict()
    assert list(after) == list(before)
    for name, tensor in before.items():
        assert torch.equal(
            after[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)
        )
    assert all(block["scaled_mm"] == (4 if form[0] else 7) for block in calls)
    assert actual.dtype == torch.bfloat16
    assert error(actual, stock(tokens).logits) < 0.12


@pytest.mark.cuda
def test_an_fp8_checkpoint_loads_runs_and_saves(tmp_path):
    stock, tokens = make_llm("Qwen3", dtype=torch.bfloat16), make_tokens()
    saved = as_fp8_checkpoint(stock)
    saved.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    saved.save_pretrained(tmp_path)
    for _ in range(2):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
        actual, calls = run_and_count(spotweld.accelerate(model), tokens.cuda())
        assert calls == launches("Qwen3", fp8=True)
        assert error(actual, stock(tokens).logits) < 0.12
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
@pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])
def test_parameters_may_start_at_any_byte(name, quant):
    model, tokens = make_llm(name), make_tokens()
    expected = spotweld.accelerate(copy.deepcopy(model), quant=quant)(tokens).logits
    for parameter in model.parameters():
        memory = bytearray(3) + parameter.detach().numpy().tobytes()
        parameter.data = torch.frombuffer(memory, dtype=torch.float32, offset=3).view_as(parameter)
    assert torch.equal(spotweld.accelerate(model, quant=quant)(tokens).logits, expected)


def test_it_says_what_it_replaced_and_twice_is_harmless(caplog):
    model, tokens = make_llm("Qwen3"), make_tokens()
    with caplog.at_level(logging.INFO, "spotweld"):
        spotweld.accelerate(model, quant=spotweld.FP8_GROUP, skip="layers.0")
        expected = model(tokens).logits
        spotweld.accelerate(model)
    assert [record.message for record in caplog.records if record.levelno == logging.INFO] == [
        "accelerate: fused Qwen3 blocks: 3; linears replaced: 8; norms replaced: 13; "
        "linears quantized to FP8_BLOCK: 14; left alone: model.embed_tokens",
        "accelerate: fused Qwen3 blocks: 3; left alone: model.embed_tokens",
    ]
    assert torch.equal(model(tokens).logits, expected)


def test_it_speaks_on_stderr_where_logging_is_not_set_up(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("spotweld"), "propagate", False)
    spotweld.accelerate(make_llm("GPT2"))
    assert capsys.readouterr().err.startswith("spotweld.accelerate: fused GPT-2 blocks: 3")


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_a_second_call_can_quantize(name):
    model, tokens = make_llm(name), make_tokens()
    once = spotweld.accelerate(copy.deepcopy(model), quant=spotweld.FP8_GROUP)
    spotweld.accelerate(spotweld.accelerate(model), quant=spotweld.FP8_GROUP)
    actual, calls = run_and_count(model, tokens)
    assert calls == launches(name, fp8=True)
    assert torch.equal(actual, once(tokens).logits)


def test_a_second_call_cannot_change_the_scheme():
    model = spotweld.accelerate(make_llm("Llama"), quant=spotweld.FP8_GROUP, skip="layers.0")
    before = spotweld.report(model)
    message = r"layers\.1\.self_attn\.q_proj must be plain .* FP8_ROW, got a layer in FP8_BLOCK"
    with pytest.raises(ValueError, match=message):
        spotweld.accelerate(model, quant=spotweld.FP8_ROW)
    assert spotweld.report(model) == before
    spotweld.accelerate(model, quant=spotweld.FP8_ROW, skip="layers.[12]")
    assert len(fp8_layers(model)) == 7 * LAYERS


def test_a_second_call_may_repeat_the_first():
    for model in (make_llm("Llama"), as_fp8_checkpoint(make_llm("Llama"))):
        first = spotweld.report(spotweld.accelerate(model, quant=spotweld.FP8_ROW))
        assert spotweld.report(spotweld.accelerate(model, quant=spotweld.FP8_ROW)) == first


@pytest.mark.models
@pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
def test_fp8_stays_fused_after_hidden_states_were_recorded(name):
    model, tokens = spotweld.accelerate(make_llm(name), quant=spotweld.FP8_GROUP), make_tokens()
    model(tokens, output_hidden_states=True)
    assert run_and_count(model, tokens)[1] == launches(name, fp8=True)


@pytest.mark.parametrize("name", ["Qwen3", "GPT2", "Wan"])
@pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])
def test_del_frees_every_module_at_once(name, quant):
    model = make_wan() if name == "Wan" else make_llm(name)
    gc.disable()
    try:
        spotweld.accelerate(model, quant=quant)
        model(**make_wan_inputs()) if name == "Wan" else model(make_tokens())
        references = [*map(weakref.ref, model.modules()), *map(weakref.ref, model.parameters())]
        del model
        assert [type(alive) for r in references if (alive := r()) is not None] == []
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Gemma", {}, "must be or hold transformers' Llama, .* got GemmaForCausalLM"),
        ("Llama", {"quant": spotweld.MXFP8}, "must be None, FP8_GROUP or FP8_ROW, got MXFP8"),
        ("Llama", {"quant": "fp8"}, "must be None, FP8_GROUP or FP8_ROW, got 'fp8'"),
        ("Llama", {"quant": spotweld.FP8_ROW, "skip": ["down"]}, "skip must name .* got 'down'"),
        ("Llama", {"attention": "int8"}, "attention must be None or 'fp8', got 'int8'"),
        ("Llama", {"skip": [3]}, "skip must hold names, got int"),
    ],
)
def test_a_refused_model_is_untouched(name, options, message):
    model = make_llm(name)
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        spotweld.accelerate(model, **options)
    assert [type(module) for module in model.modules()] == kinds


@pytest.mark.parametrize("name", LLAMAS)
def test_a_model_with_no_head_and_a_lone_block(name):
    model, tokens = make_llm(name).model, make_tokens()
    expected = model(tokens).last_hidden_state
    spotweld.accelerate(model.layers[1])
    actual, calls = run_and_count(model, tokens)
    assert calls == [{}, launches(name)[1], {}]
    assert error(actual, expected) < 1e-5
    assert run_and_count(spotweld.accelerate(model), tokens)[1] == launches(name)


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_draws_with_the_sampler(do_sample, default_device):
    model = spotweld.accelerate(make_llm("Llama", default_device))
    tokens = make_tokens(device=default_device)
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01}

    def seeded():
        return torch.Generator(default_device).manual_seed(5)

    output = model.generate(
        tokens,
        max_new_tokens=6,
        do_sample=do_sample,
        logits_processor=[Sampler(**options, generator=seeded())],
        return_dict_in_generate=True,
        output_logits=True,
    )
    generator = seeded()
    draws = [spotweld.sample(row, **options, generator=generator) for row in output.logits]
    assert torch.equal(output.sequences[:, 7:], torch.stack(draws, 1))
    assert not torch.equal(output.sequences, model.generate(tokens, max_new_tokens=6))
