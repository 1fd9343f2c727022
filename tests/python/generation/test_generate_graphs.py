"""A graph is captured only when it pays, is never stale, and is freed with its model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch

import spotweld
from generation import WITH_DETAILS, Recording, assert_same, fast
from models import LAYERS, make_llm
from spotweld._generation import cache, workspace

pytestmark = pytest.mark.models


def test_a_graph_is_captured_once_for_each_kind_of_step(graph_loop):
    (stock, ours), graphs = graph_loop.pair(), graph_loop.recorders
    assert_same(stock, ours, graph_loop.tokens(), max_new_tokens=4)
    assert not graphs
    for batch, length in ((2, 7), (2, 30), (3, 7), (2, 1)):
        assert_same(stock, ours, graph_loop.tokens(batch, length))
    assert len(graphs) == 2
    for temperature in (0.5, 1e-7):
        sampled = fast(ours, tokens := graph_loop.tokens(), do_sample=True, temperature=temperature)
    assert torch.equal(sampled, fast(ours, tokens))
    assert len(graphs) == 3


@pytest.mark.parametrize("graph_loop", ["cpu graphs"], indirect=True)
@pytest.mark.usefixtures("_our_matmuls")
@pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])
def test_a_step_has_few_launches_besides_its_layers(graph_loop, quant):
    model = spotweld.accelerate(make_llm("Qwen3", dtype=torch.bfloat16), quant=quant)
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
    fast(model, graph_loop.tokens(), **options, min_new_tokens=5, eos_token_id=2)
    matmul = "linear" if quant is None else "scaled_mm"
    attention = ["rmsnorm", matmul, "qk_norm_rope_and_cache", "paged_attention", matmul]
    layer = [*attention, "add_rmsnorm", matmul, "swiglu", matmul]
    ending = ["rmsnorm", "linear", "sample", "scatter_", "index_copy_", "add_"]
    operators = graph_loop.recorders[0].operators
    assert operators == ["embedding", "mul", "cos", "sin", *layer * LAYERS, *ending]


def _replace_weights(model):
    model.load_state_dict(make_llm("Llama", model.device).state_dict(), assign=True)


def _replace_data(model):
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = torch.randn_like(weight)


CHANGES = {
    "in place": lambda model: model.model.norm.weight.data.uniform_(),
    "data": _replace_data,
    "assigned": _replace_weights,
    "moved": lambda model: model.to(torch.float16).float(),
    "setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "module": lambda model: setattr(model.model.layers[2].mlp, "act_fn", torch.nn.Tanh()),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", torch.rand(32)),
    "vocabulary": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "hook": lambda model: model.model.layers[0].register_forward_hook(lambda m, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_never_meets_a_stale_graph(loop, change):
    (stock, ours), prompt = loop.pair(), loop.tokens()
    before = fast(ours, prompt, **WITH_DETAILS).logits[-1]
    after = []
    for model in (stock, ours):
        torch.manual_seed(1)
        CHANGES[change](model)
        output = model.to(loop.device).generate(prompt, max_new_tokens=10, **WITH_DETAILS)
        after.append(output.logits[-1])
    torch.testing.assert_close(*after, atol=1e-4, rtol=1e-4)
    assert not torch.equal(before, after[1])


@pytest.mark.parametrize("number", [np.float64, torch.tensor])
def test_a_sweep_of_an_adapters_scale_never_meets_a_stale_graph(loop, number):
    """Each scale is a new object, often at the address of the one before."""
    models, prompt, scalings = loop.pair(), loop.tokens(), []
    for model in models:
        torch.manual_seed(1)
        model.add_adapter(peft.LoraConfig(r=4, layers_to_transform=0, init_lora_weights=False))
        scalings.append(model.eval().model.layers[0].self_attn.v_proj.scaling)
    for scale in (0.5, 1.0, 2.0, 3.0):
        for scaling in scalings:
            scaling.clear()
            scaling["default"] = number(scale)
        assert_same(*models, prompt, **WITH_DETAILS)


def test_a_change_of_the_matmul_precision_captures_again(graph_loop):
    model, prompt = graph_loop.pair()[1], graph_loop.tokens()
    fast(model, prompt)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        fast(model, prompt)
    finally:
        matmul.fp32_precision = before
    assert len(graph_loop.recorders) == 2


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_adapters_come_and_go(loop):
    def config():
        return peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)

    def scale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("second", 3.0)

    models, prompt = loop.pair(), loop.tokens()
    results = [assert_same(*models, prompt, **WITH_DETAILS)[1].logits[-1]]
    for change in (
        lambda model: model.add_adapter(config()),
        lambda model: model.add_adapter(config(), "second"),
        scale,
        lambda model: model.set_adapter("default"),
        lambda model: model.disable_adapters(),
    ):
        for model in models:
            torch.manual_seed(len(results))
            change(model)
            model.eval()
        results.append(assert_same(*models, prompt, **WITH_DETAILS)[1].logits[-1])
        assert not torch.allclose(results[-1], results[-2], atol=1e-2)


def test_a_graph_does_not_stop_an_fp8_model_from_loading_another_scheme(graph_loop):
    plain, prompt = make_llm("Llama", graph_loop.device, torch.bfloat16), graph_loop.tokens()
    model = spotweld.accelerate(copy.deepcopy(plain), quant=spotweld.FP8_GROUP)
    fast(model, prompt)
    fast(model, prompt)
    assert len(graph_loop.recorders) == 1
    for layer in model.modules():
        if isinstance(layer, spotweld.nn.QuantizedLinear):
            layer.input_scheme = spotweld.FP8_ROW
            assert not layer._is_captured
    assert torch.equal(fast(model, prompt), fast(copy.deepcopy(model), prompt))
    assert len(graph_loop.recorders) == 3


def test_threads_share_a_model(loop):
    stock, ours = loop.pair()
    prompts = [loop.tokens(1 + index % 2) for index in range(8)]
    expected = [stock.generate(prompt, max_new_tokens=12) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        options = {"max_new_tokens": 12, "do_sample": True, "top_k": 1}
        actual = list(pool.map(lambda prompt: ours.generate(prompt, **options), prompts))
    torch.testing.assert_close(actual, expected)
    assert spotweld.report(ours).generate.state == "fused"


def test_a_streamer_may_generate_too(loop):
    (stock, ours), prompt, streamer = loop.pair(), loop.tokens(), Recording()
    streamer.put = lambda _: fast(ours, loop.tokens(), max_new_tokens=3)
    expected = stock.generate(prompt, max_new_tokens=10)
    assert torch.equal(fast(ours, prompt, streamer=streamer), expected)


def test_inference_mode_comes_and_goes(loop):
    models, prompt = loop.pair(), loop.tokens()
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            assert_same(*models, prompt, repetition_penalty=1.2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("passes", [0, 1, 2], ids=["prefill", "first step", "capture"])
def test_an_error_leaves_the_model_usable(graph_loop, error, passes, monkeypatch):
    (stock, ours), prompt = graph_loop.pair(), graph_loop.tokens()
    calls, pages = [], cache.PagedCache.pages

    def failing(*arguments):
        calls.append(None)
        if len(calls) > passes * LAYERS + 1:
            raise error
        return pages(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cache.PagedCache, "pages", failing)
        with pytest.raises(error):
            ours.generate(prompt, max_new_tokens=10)
    assert_same(stock, ours, prompt, do_sample=True, top_k=1)
    assert graph_loop.recorders


def test_a_failed_capture_costs_only_that_call_its_graph(graph_loop, monkeypatch, caplog):
    (stock, ours), prompt = graph_loop.pair(), graph_loop.tokens()
    calls, pages = [], cache.PagedCache.pages

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 2 * LAYERS + 2:
            if prompt.is_cuda:
                prompt.sum().item()
            raise RuntimeError("operation not permitted when stream is capturing")
        return pages(*arguments)

    monkeypatch.setattr(cache.PagedCache, "pages", failing)
    expected = stock.generate(prompt, max_new_tokens=10)
    assert torch.equal(ours.generate(prompt, max_new_tokens=10), expected)
    assert "capture failed" in spotweld.report(ours).generate.reason
    assert "without a CUDA graph" in caplog.text
    assert_same(stock, ours, prompt, do_sample=True, top_k=1)
    assert len(graph_loop.recorders) == 1


def test_a_fault_in_a_step_reaches_the_user(loop):
    (stock, ours), prompt, streamer = loop.pair(), loop.tokens(1), Recording()
    options = {"max_new_tokens": 10, "repetition_penalty": 100.0}
    expected = stock.generate(prompt, **options)[0, 7:].tolist()
    embedding = ours.get_input_embeddings().weight.data[expected[5]]
    before = embedding.clone()
    embedding.fill_(torch.nan)
    with pytest.raises(ValueError, match="sample"):
        ours.generate(prompt, **options, streamer=streamer)
    streamed = [tokens[0] for tokens in streamer.calls[1:]]
    assert streamed == expected[: len(streamed)]
    assert len(streamed) >= 4
    embedding.copy_(before)
    assert_same(stock, ours, prompt)


def _pages_of(model):
    (idle,) = workspace._idle[model].values()
    return weakref.ref(idle.layers[0][0])


def test_the_pages_are_freed_with_the_model_or_its_weights(loop):
    model = loop.pair()[1]
    gc.disable()
    try:
        fast(model, loop.tokens(), max_new_tokens=3)
        pages = _pages_of(model)
        model.half()
        assert pages() is None
        fast(model, loop.tokens())
        pages = _pages_of(model)
        del model
        assert pages() is None
    finally:
        gc.enable()


def test_a_large_cache_is_not_kept(loop, monkeypatch):
    monkeypatch.setattr(workspace, "_max_bytes", lambda _: 1000)
    fast(model := loop.pair()[1], loop.tokens())
    assert model not in workspace._idle


def test_a_model_that_has_generated_can_be_copied_and_restored(loop):
    (stock, ours), prompt = loop.pair(), loop.tokens()
    expected = fast(ours, prompt)
    assert vars(ours).keys() == vars(stock).keys()
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(fast(other, prompt), expected)
    for module, original in zip(ours.modules(), stock.modules(), strict=True):
        module.__class__ = type(original)
    assert torch.equal(ours.generate(prompt, max_new_tokens=10), expected)
    assert spotweld.report(ours).generate is None
