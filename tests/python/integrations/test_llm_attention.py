"""When an accelerated language model takes our attention, and that it then equals the stock one."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import spotweld
from helpers import HAS_WGMMA, compiled
from models import (
    LAYERS,
    PADDINGS,
    OurCalls,
    PassingMode,
    error,
    generated,
    make_llm,
    make_padded,
    make_tokens,
)
from spotweld._backends import keys
from spotweld._blocks.decoder import masks
from spotweld._blocks.speed import has_amx, is_attention_faster

pytestmark = [pytest.mark.usefixtures("_no_grad"), pytest.mark.models]
on_any_device = pytest.mark.usefixtures("_our_attention")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FIRST = "model.layers.0.self_attn"
FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 4},
    "Qwen3": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "GPT2": {},
}


def models(name="Llama", device="cpu", dtype=FP32, **options):
    stock = make_llm(name, device, dtype, **FAMILIES[name] | options)
    return stock, spotweld.accelerate(copy.deepcopy(stock))


@on_any_device
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_stock_logits(name, padding, cache, default_device):
    (stock, ours), inputs = models(name, default_device), make_padded(padding, default_device)
    with OurCalls() as calls:
        actual = generated(ours, inputs, cache_implementation=cache)
    assert calls.of("attention") == LAYERS * (4 if padding in ("none", "left") else 3)
    assert error(actual, generated(stock, inputs, cache_implementation=cache)) < 1e-5


@on_any_device
@pytest.mark.parametrize("name", ["Llama", "Mistral"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_may_come_in_chunks(name, is_static, default_device):
    inputs, logits = make_padded("left", default_device), []
    tokens, mask = inputs.values()
    for model in models(name, default_device):
        cache = transformers.StaticCache(model.config, 12) if is_static else None
        cache = model(tokens[:, :5], mask[:, :5], past_key_values=cache).past_key_values
        with OurCalls() as calls:
            logits.append(model(tokens[:, 5:], mask, past_key_values=cache).logits)
    assert calls.of("attention") == LAYERS
    real = mask[:, 5:].bool()
    assert error(logits[1][real], logits[0][real]) < 1e-5


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_gpu_takes_it_by_default(dtype):
    (stock, ours), inputs = models("Llama", "cuda", dtype), make_padded("left", "cuda")
    real = inputs["attention_mask"].bool()
    exact = copy.deepcopy(stock).float()(**inputs).logits[real]
    with OurCalls() as calls:
        actual = ours(**inputs).logits[real]
        generated(ours, inputs, steps=2)
    assert calls.counts["attention"] == 2 * LAYERS * HAS_WGMMA
    assert calls.counts["paged_attention"] == LAYERS
    assert error(actual, exact) <= 1.1 * error(stock(**inputs).logits[real], exact)


@pytest.mark.parametrize(
    ("kernels", "dtype", "head_dim", "for_prompts", "for_decoding"),
    [
        ("wgmma", BF16, 72, True, True),
        ("wgmma", FP16, 256, True, True),
        ("wgmma", FP32, 128, False, False),
        ("wgmma", BF16, 100, False, False),
        ("wgmma", BF16, 512, False, False),
        ("portable", BF16, 128, False, True),
        ("avx2", BF16, 22, True, True),
        ("avx2", torch.float64, 64, False, False),
        ("avx512", FP32, 64, True, True),
        ("avx512", BF16, 64, has_amx(), True),
        ("baseline", FP32, 64, False, False),
        ("none", BF16, 64, False, False),
    ],
    ids=str,
)
def test_the_rule(kernels, dtype, head_dim, for_prompts, for_decoding):
    assert is_attention_faster(kernels, dtype, head_dim, is_decoding=False) == for_prompts
    assert is_attention_faster(kernels, dtype, head_dim, is_decoding=True) == for_decoding


@on_any_device
@pytest.mark.parametrize(
    ("options", "count"),
    [
        pytest.param({"attention_mask": torch.ones(1, 1, 7, 7).tril().bool()}, 1, id="causal"),
        pytest.param({"attention_mask": torch.ones(1, 1, 7, 7).triu().bool()}, 0, id="custom"),
        pytest.param({"attention_mask": torch.eye(7).expand(2, 1, 7, 7)}, 0, id="additive"),
        pytest.param({"position_ids": torch.arange(7)[None] % 4}, 0, id="packed"),
        pytest.param({"position_bias": torch.eye(7).expand(2, 4, 7, 7)}, 0, id="bias"),
        pytest.param({"output_attentions": True}, 0, id="output_attentions"),
        pytest.param({"is_causal": False}, 1, id="bidirectional"),
    ],
)
def test_an_unusual_call(options, count):
    (stock, ours), tokens = models(), make_tokens()
    with OurCalls() as calls:
        actual = ours(tokens, use_cache=False, **options).logits
    assert calls.of("attention") == count * LAYERS
    assert error(actual, stock(tokens, use_cache=False, **options).logits) < 1e-5


@on_any_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_read_once_in_each_pass(mode, monkeypatch):
    (stock, ours), tokens, reads = models(), make_tokens(), []
    read = masks._read
    monkeypatch.setattr(masks, "_read", lambda *given: (reads.append(1), read(*given))[1])
    with mode():
        mask = torch.ones(2, 1, 7, 7, dtype=torch.bool).tril()
        ours(tokens, attention_mask=mask)
        mask[0, 0, 6, 2] = False
        actual = ours(tokens, attention_mask=mask).logits
        assert error(actual, stock(tokens, attention_mask=mask).logits) < 1e-5
    assert len(reads) == 2


@on_any_device
def test_layers_may_share_a_mask_over_batches_of_other_sizes():
    """Calibration runs one layer over all its batches, and then the next layer."""
    (stock, ours), mask = models(), torch.ones(1, 1, 7, 7, dtype=torch.bool).tril()
    for layer, batch in ((0, 2), (1, 3)):
        x = torch.randn(batch, 7, 256)
        angles = stock.model.rotary_emb(x, torch.arange(7)[None])
        options = {"attention_mask": mask, "position_embeddings": angles}
        actual, expected = (model.model.layers[layer](x, **options) for model in (ours, stock))
        assert error(actual, expected) < 1e-5


@on_any_device
@pytest.mark.parametrize(
    ("choose", "count", "reason"),
    [
        (lambda model: None, LAYERS, "Spotweld's attention"),
        (lambda model: model.set_attn_implementation("spotweld"), LAYERS, "Spotweld's attention"),
        (lambda model: model.set_attn_implementation("eager"), 0, "The model's eager attention"),
        (lambda model: model.train() and None, 0, "PyTorch's attention, as the model is in train"),
        (lambda model: sdpa_kernel(SDPBackend.MATH), 0, "PyTorch's attention, as sdpa_kernel"),
        (lambda model: PassingMode(), 0, "PyTorch's attention, as sdpa_kernel"),
    ],
    ids=["none", "spotweld", "eager", "training", "sdpa_kernel", "function mode"],
)
def test_a_choice_is_kept_and_reported(choose, count, reason, default_device):
    _, model = models(device=default_device)
    with choose(model) or torch.no_grad():
        with OurCalls() as calls:
            model(make_tokens(device=default_device))
        assert spotweld.report(model)[FIRST].reason.startswith(reason)
    assert calls.of("attention") == count


@on_any_device
@pytest.mark.parametrize("implementation", ["sdpa", "spotweld"])
def test_fp8_is_asked_for_and_stays_with_the_model(implementation, monkeypatch, default_device):
    (stock, model), precisions = models("Llama", default_device, BF16), []
    tokens = make_tokens(2, 40, default_device)

    def spy(*operands, precision, **options):
        precisions.append(precision)
        return spotweld.attention(*operands, precision=precision, **options)

    monkeypatch.setattr(keys, "attention", spy)
    model.set_attn_implementation(implementation)
    model(tokens)
    spotweld.accelerate(spotweld.accelerate(model, attention="fp8"))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(twin(tokens).logits, stock(tokens).logits) < 0.1
    assert precisions == [None] * LAYERS + ["fp8"] * 2 * LAYERS
    assert "FP8" in spotweld.report(model)[FIRST].reason
    assert "spotweld" not in model.config.to_json_string(use_diff=False)


@on_any_device
def test_a_padded_step_compiles_whole(default_device):
    stock, ours = models("Llama", default_device, num_hidden_layers=1)
    inputs, graphs = make_padded("middle", default_device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours.forward = compiled(ours.forward, backend=backend)
    actual = generated(ours, inputs, 2, cache_implementation="static")
    assert error(actual, generated(stock, inputs, 2)) < 1e-5
    assert "spotweld.paged_attention" in graphs[-1].code
