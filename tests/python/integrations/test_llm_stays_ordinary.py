"""An accelerated LLM does all that the stock one does, with our kernels still running."""

import copy
import gc
import io
import weakref

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers

import spotweld
from models import (
    LAYERS,
    LLAMAS,
    LLMS,
    QUANTS,
    error,
    fake_quantized,
    make_llm,
    make_tokens,
    run_and_count,
    with_softcap,
)
from spotweld._blocks.merged import _BUFFERS

pytestmark = pytest.mark.usefixtures("_no_grad", "_our_matmuls")
LINEARS = ("_proj", "c_attn", "c_fc")
# The families share their code. Qwen2 has biases, Qwen3 has QK norms, and GPT-2 has the rest.
NAMES = pytest.mark.parametrize("name", ["Qwen2", "Qwen3", "GPT2"])
GATED_AND_PLAIN = pytest.mark.parametrize("name", ["Qwen3", "GPT2"])
ANY_QUANT = pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)
EITHER_QUANT = pytest.mark.parametrize("quant", [None, spotweld.FP8_GROUP], ids=["plain", "fp8"])


def bound(quant):
    """Of the error against the stock float32 model."""
    return 1e-5 if quant is None else 0.15


def matmuls(calls):
    return [block["linear"] + block["scaled_mm"] for block in calls]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("Qwen2", "plain"), ("Qwen2", "row"), ("Qwen3", "group"), ("GPT2", "plain"), ("GPT2", "row")],
)
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "load", "cast", "move"])
def test_a_copy_keeps_its_bits_and_its_merged_matmuls(name, mode, how, default_device):
    quant, dtype, tokens = QUANTS[mode], torch.bfloat16, make_tokens(device=default_device)
    model = spotweld.accelerate(make_llm(name, default_device, dtype), quant=quant)
    model.to(dtype)  # It rounds the rotary frequencies.
    expected = model(tokens).logits
    if how == "deepcopy":
        other = copy.deepcopy(model)
    elif how == "pickle":
        torch.save(model, file := io.BytesIO())
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif how == "load":
        other = spotweld.accelerate(make_llm(name, default_device, dtype), quant=quant).to(dtype)
        other.load_state_dict(model.state_dict())
    else:
        other = model.float().bfloat16() if how == "cast" else model.cpu().to(default_device)
    if other is not model:
        for parameter in model.parameters():
            parameter.zero_()
    actual, calls = run_and_count(other, tokens)
    assert matmuls(calls) == [4] * LAYERS
    assert torch.equal(actual, expected)


@NAMES
def test_assigned_parameters_are_used_and_the_old_ones_freed(name):
    model, other, tokens = spotweld.accelerate(make_llm(name)), make_llm(name), make_tokens()
    storages = [p.untyped_storage() for p in model.parameters()]
    old = [
        *map(weakref.ref, storages),
        *(weakref.ref(_BUFFERS[s]) for s in storages if s in _BUFFERS),
    ]
    del storages
    model.load_state_dict(other.state_dict(), assign=True)
    gc.collect()
    assert not any(storage() is not None for storage in old)
    assert error(model(tokens).logits, other(tokens).logits) < 1e-5
    assert matmuls(run_and_count(spotweld.accelerate(model), tokens)[1]) == [4] * LAYERS


def test_assigned_parameters_follow_their_source():
    """Merging them again would copy some, and leave those behind when the source is updated."""
    model, source = spotweld.accelerate(make_llm("Llama")), make_llm("Llama")
    model.load_state_dict(source.state_dict(), assign=True)
    for parameter in source.parameters():
        parameter.data.mul_(1.5)
    tokens = make_tokens()
    assert error(model(tokens).logits, source(tokens).logits) < 1e-5


@EITHER_QUANT
def test_shared_memory_stays_shared(quant):
    model, tokens = spotweld.accelerate(make_llm("Qwen2"), quant=quant), make_tokens()
    expected = model(tokens).logits
    assert all(parameter.is_shared() for parameter in model.share_memory().parameters())
    assert error(model(tokens).logits, expected) < 1e-5


@pytest.mark.parametrize("part", ["self_attn.k_proj.bias", "mlp.up_proj.weight"])
def test_one_replaced_parameter_is_noticed(part):
    stock, tokens = make_llm("Qwen2"), make_tokens()
    model = spotweld.accelerate(copy.deepcopy(stock))
    for m in (stock, model):
        parameter = m.get_parameter(f"model.layers.1.{part}")
        parameter.data = 3 * parameter.data
    assert error(model(tokens).logits, stock(tokens).logits) < 1e-5


@EITHER_QUANT
def test_a_parametrized_bias_is_used(quant):
    stock, tokens = make_llm("Qwen2"), make_tokens()
    model = spotweld.accelerate(copy.deepcopy(stock), quant=quant)
    for m in (stock, model):
        layer = m.get_submodule("model.layers.1.self_attn.v_proj")
        torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Sigmoid())
    assert error(model(tokens).logits, stock(tokens).logits) < bound(quant)


def test_a_functional_call_pairs_each_weight_with_its_own_scales():
    model, other = (spotweld.accelerate(make_llm("Qwen2"), quant=spotweld.FP8_GROUP) for _ in "ab")
    tokens = make_tokens()
    given = torch.func.functional_call(model, dict(other.named_parameters()), tokens)
    assert error(given.logits, other(tokens).logits) < 1e-5


def test_a_parametrized_norm_weight_is_used():
    stock, tokens = make_llm("Llama"), make_tokens()
    model = spotweld.accelerate(copy.deepcopy(stock))
    for m in (stock, model):
        norm = m.model.layers[1].input_layernorm
        torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Sigmoid())
    actual, calls = run_and_count(model, tokens)
    assert calls[1]["rmsnorm"] == 1
    assert error(actual, stock(tokens).logits) < 1e-5


@pytest.mark.models
@pytest.mark.parametrize("name", [*LLAMAS, "GPT2", "Gemma3", "Phi3"])
def test_a_checkpoint_is_a_stock_one(name, tmp_path):
    model, tokens = make_llm(name), make_tokens()
    expected, parameters = model(tokens).logits, dict(model.named_parameters())
    model.save_pretrained(tmp_path / "stock")
    spotweld.accelerate(model).save_pretrained(tmp_path / "ours")
    assert all(p is parameters[key] for key, p in model.named_parameters())
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()
    safetensors.torch.save_model(model, tmp_path / "plain.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert torch.equal(loaded(tokens).logits, expected)


@pytest.mark.models
@NAMES
@EITHER_QUANT
def test_hidden_states_and_attentions(name, quant):
    model, tokens = make_llm(name), make_tokens()
    model.set_attn_implementation("eager")
    options = {"output_hidden_states": True, "output_attentions": True}
    expected = copy.deepcopy(model)(tokens, **options)
    actual = spotweld.accelerate(model, quant=quant)(tokens, **options)
    for key in ("hidden_states", "attentions"):
        for ours, theirs in zip(actual[key], expected[key], strict=True):
            assert error(ours, theirs) < bound(quant)


@pytest.mark.models
@pytest.mark.parametrize("name", LLMS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_padded_batch_generates_the_stock_logits(name, cache, default_device):
    model, tokens = make_llm(name, default_device), make_tokens(3, 7, default_device)
    tokens[0, :3] = tokens[2, :1] = 0
    options = {"attention_mask": tokens != 0, "max_new_tokens": 5, "cache_implementation": cache}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    expected = with_softcap(copy.deepcopy(model)).generate(tokens, **options)
    actual = spotweld.accelerate(model).generate(tokens, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5


@pytest.mark.cuda
@NAMES
@ANY_QUANT
def test_a_decode_step_replays_in_a_cuda_graph(name, quant):
    model = spotweld.accelerate(make_llm(name, "cuda", torch.bfloat16), quant=quant)
    tokens = make_tokens(2, 12, "cuda")
    eager, graphed = (transformers.StaticCache(model.config, 32) for _ in range(2))
    for cache in (eager, graphed):
        model(tokens[:, :7], past_key_values=cache)
        model(tokens[:, 7:8], past_key_values=cache)
    token, graph = tokens[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=graphed).logits
    for step in range(8, 12):
        token.copy_(tokens[:, step : step + 1])
        graph.replay()
        assert torch.equal(logits, model(token, past_key_values=eager).logits)


@pytest.mark.parametrize(
    ("name", "mode", "dynamic"),
    [
        ("Qwen3", "group", True),
        ("Mistral", "plain", None),
        ("Gemma2", "plain", None),
        ("Ministral3", "plain", None),
        ("GPT2", "plain", None),
        ("GPT2", "group", None),
    ],
)
def test_it_compiles_whole_for_any_length(name, mode, dynamic, default_device):
    """With `dynamic=True` every size and float is a symbol, which is slower to trace."""
    quant, stock = QUANTS[mode], make_llm(name, default_device, num_hidden_layers=1)
    model = spotweld.accelerate(copy.deepcopy(stock), quant=quant)
    stock, graphs = with_softcap(stock), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    for length in (5, 7):
        tokens = make_tokens(2, length, default_device)
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            assert error(compiled(tokens).logits, stock(tokens).logits) < bound(quant)
    assert "spotweld.add_" in graphs[-1].code


@pytest.mark.cuda
@EITHER_QUANT
def test_generate_compiles_it_with_inductor(quant):
    model = make_llm("Qwen3", "cuda", torch.bfloat16, num_hidden_layers=1)
    spotweld.accelerate(model, quant=quant)
    tokens = make_tokens(device="cuda")
    options = {"cache_implementation": "static", "max_new_tokens": 5}
    torch.compiler.reset()
    actual = model.generate(tokens, **options, return_dict_in_generate=True, output_logits=True)
    expected = model(actual.sequences[:, :-1]).logits[:, 6:]
    assert error(torch.stack(actual.logits, 1), expected) < (0.02 if quant is None else 0.1)


@NAMES
def test_autocast_and_grad_mode(name, default_device):
    model, tokens = make_llm(name, default_device), make_tokens(device=default_device)
    exact = model(tokens).logits
    with torch.autocast(default_device.type, torch.bfloat16):
        stock = model(tokens).logits
        ours = spotweld.accelerate(model)(tokens).logits
    assert ours.dtype == stock.dtype
    assert error(ours, exact) <= 1.1 * error(stock, exact)
    with torch.enable_grad():
        logits = model(tokens).logits
        with pytest.raises(RuntimeError, match="inference only"):
            logits.sum().backward()
    assert error(logits, exact) < 1e-5


@EITHER_QUANT
def test_inference_mode(quant):
    model, tokens = make_llm("Qwen2"), make_tokens()
    expected = model(tokens).logits
    with torch.inference_mode():
        spotweld.accelerate(model, quant=quant)
        assert error(model(tokens).logits, expected) < bound(quant)
    assert error(model(tokens).logits, expected) < bound(quant)


def first_tensor(value):
    return value if isinstance(value, torch.Tensor) else value[0]


def observe(module, how, seen):
    """Records what goes in and comes out, and changes the output, which a bypass would lose."""

    def after(arguments, keywords, output):
        seen.extend(
            [arguments[0] if arguments else keywords["hidden_states"], first_tensor(output)]
        )
        return 1.5 * output if isinstance(output, torch.Tensor) else (1.5 * output[0], *output[1:])

    if how == "hook":
        module.register_forward_hook(lambda _, *rest: after(*rest), with_kwargs=True)
    else:
        inner = module.forward
        module.forward = lambda *args, **kwargs: after(args, kwargs, inner(*args, **kwargs))


@GATED_AND_PLAIN
@pytest.mark.parametrize("how", ["hook", "wrapper"])
@pytest.mark.parametrize("when", ["before", "after"])
@EITHER_QUANT
def test_each_module_can_be_observed(name, how, when, quant):
    original, tokens = make_llm(name, num_hidden_layers=1), make_tokens()
    paths = [path for path, _ in original.named_modules() if ".0" in path]
    assert len(paths) > 10
    for path in paths:
        stock, model = copy.deepcopy(original), copy.deepcopy(original)
        expected, seen = [], []
        observe(stock.get_submodule(path), how, expected)
        if when == "after":
            spotweld.accelerate(model, quant=quant)
        observe(model.get_submodule(path), how, seen)
        if quant and (how, when) == ("wrapper", "before") and path.endswith(LINEARS):
            with pytest.raises(ValueError, match=f"{path} must have its class's forward"):
                spotweld.accelerate(model, quant=quant)
            spotweld.accelerate(model, quant=quant, skip=path)
        elif when == "before":
            spotweld.accelerate(model, quant=quant)
        actual, calls = run_and_count(model, tokens)
        assert error(actual, stock(tokens).logits) < bound(quant), path
        assert matmuls(calls)[0] >= 3, path
        for ours, theirs in zip(seen, expected, strict=True):
            assert type(ours) is torch.Tensor, path
            assert error(ours, theirs) < bound(quant), path


@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (2, 1, 256)], ids=str)
def test_a_hook_may_give_all_tokens_one_attention_output(shape):
    stock, tokens, mean = make_llm("Qwen3"), make_tokens(), torch.randn(shape)
    stock.model.layers[-1].self_attn.register_forward_hook(lambda *_: (mean, None))
    model = spotweld.accelerate(copy.deepcopy(stock))
    assert error(model(tokens).logits, stock(tokens).logits) < bound(None)


def add_lora(model, name):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=16,
        target_modules=["c_attn", "c_fc"] if name == "GPT2" else ["q_proj", "up_proj", "down_proj"],
        init_lora_weights=False,
        fan_in_fan_out=name == "GPT2",
    )
    return peft.get_peft_model(model, config).eval()


@pytest.mark.models
@GATED_AND_PLAIN
@EITHER_QUANT
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(name, quant, when):
    model, tokens = make_llm(name), make_tokens()
    without = model(tokens).logits
    expected = add_lora(copy.deepcopy(model), name)(tokens).logits
    assert error(without, expected) > 3 * bound(spotweld.FP8_GROUP)
    limit = 1e-5
    if quant is not None:  # The adapter amplifies FP8's error, as it does in this emulation.
        emulated = add_lora(fake_quantized(copy.deepcopy(model), quant), name)
        limit = 1.2 * error(emulated(tokens).logits, expected)
    if when == "before":
        model = spotweld.accelerate(add_lora(model, name), quant=quant)
    else:
        model = add_lora(spotweld.accelerate(model, quant=quant), name)
    actual, calls = run_and_count(model, tokens)
    assert min(matmuls(calls)) >= 4
    assert error(actual, expected) < limit
    with model.disable_adapter():
        assert error(model(tokens).logits, without) < bound(quant)
    # Merging rounds the weights again, and the adapter then sees quantized inputs too.
    assert error(model.merge_and_unload()(tokens).logits, expected) < (
        1e-5 if quant is None else 1.5 * limit
    )


@GATED_AND_PLAIN
@EITHER_QUANT
@pytest.mark.parametrize("when", ["before", "after"])
def test_cpu_offload(name, quant, when, default_device):
    model, tokens = make_llm(name, dtype=torch.bfloat16), make_tokens()
    expected = model(tokens).logits
    if when == "after":
        spotweld.accelerate(model, quant=quant)
    accelerate.cpu_offload(model, default_device)
    if when == "before":
        if quant is not None:
            with pytest.raises(ValueError, match="before enabling offloading"):
                spotweld.accelerate(model, quant=quant)
        spotweld.accelerate(model)
    actual, calls = run_and_count(model, tokens)
    assert all(block["rmsnorm"] + block["layernorm"] >= 2 for block in calls)
    assert error(actual, expected) < (0.03 if quant is None else 0.15)
