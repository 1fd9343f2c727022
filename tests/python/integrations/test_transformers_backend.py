"""`attn_implementation="spotweld"`, against each model's eager attention."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import spotweld
from helpers import compiled
from models import (
    PADDINGS,
    VOCABULARY,
    OurCalls,
    error,
    generated,
    make_llm,
    make_padded,
    make_tokens,
)

pytestmark = [
    pytest.mark.usefixtures("_no_grad"),
    pytest.mark.models,
    pytest.mark.filterwarnings("error:spotweld"),
]
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 4},
    "Gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 20},
    "GptOss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "GPT2": {"scale_attn_by_inverse_layer_idx": True},
}
WINDOWED = [name for name, options in FAMILIES.items() if "sliding_window" in options]
UNUSUAL_MASK = "a mask that is more than"


def with_ours(stock):
    """The model with eager attention, and a copy with ours."""
    stock.eval().set_attn_implementation("eager")
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("spotweld")
    return stock, ours


def decoders(name, device="cpu", **options):
    stock = make_llm(name, device, **SMALL | FAMILIES.get(name, {}) | options)
    if name == "GptOss":
        stock.set_experts_implementation("eager")
    return with_ours(stock)


def from_config(name, device, auto=transformers.AutoModel, **options):
    config = getattr(transformers, f"{name}Config")(**options)
    return with_ours(auto.from_config(config).to(device))


def runs_pytorch(cause):
    return pytest.warns(UserWarning, match=f"PyTorch's attention runs, as ours .* take {cause}")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("padding", PADDINGS)
def test_the_logits_of_real_tokens(name, padding, default_device):
    (stock, ours), inputs = decoders(name, default_device), make_padded(padding, default_device)
    real = inputs["attention_mask"].bool()
    if padding == "middle" and name in WINDOWED:
        with runs_pytorch(UNUSUAL_MASK):
            actual = ours(**inputs).logits
    else:
        with OurCalls() as calls:
            actual = ours(**inputs).logits
        assert calls.counts == {"attention": 2}
    assert actual.isfinite().all()
    assert error(actual[real], stock(**inputs).logits[real]) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(name, padding, cache, default_device):
    (stock, ours), inputs = decoders(name, default_device), make_padded(padding, default_device)
    with OurCalls() as calls:
        actual = generated(ours, inputs, cache_implementation=cache)
    assert calls.of("attention") == 2 * 4
    assert error(actual, generated(stock, inputs, cache_implementation=cache)) < 1e-5


@pytest.mark.parametrize("name", ["Llama", "GptOss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_second_turn_of_a_padded_batch(name, cache, default_device):
    first, second = (make_padded("left", default_device) for _ in range(2))
    both = {key: torch.cat([first[key], second[key].flip(0)], 1) for key in first}

    def logits(model):
        past = transformers.DynamicCache(config=model.config)
        if cache == "static":
            past = transformers.StaticCache(model.config, 24)
        model(**first, past_key_values=past)
        return generated(model, both, past_key_values=past)

    stock, ours = decoders(name, default_device)
    with runs_pytorch(UNUSUAL_MASK) if name in WINDOWED else nullcontext(), OurCalls() as calls:
        actual = logits(ours)
    assert calls.of("attention") == 2 * 5 - (name in WINDOWED)
    assert error(actual, logits(stock)) < 1e-5


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("padding", ["left", "middle"])
def test_bfloat16_is_as_accurate_as_eager(name, padding, default_device):
    stock, ours = decoders(name, default_device, sliding_window=32)
    batches = [make_padded(padding, default_device) for _ in range(16)]  # One is too noisy.
    inputs = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}

    def logits(model):
        prompt = {key: x[:, :-1] for key, x in inputs.items()}
        output = model(**prompt, use_cache=True)
        last = inputs | {"input_ids": inputs["input_ids"][:, -1:]}
        step = model(**last, past_key_values=output.past_key_values)
        return torch.cat([output.logits, step.logits], 1)[inputs["attention_mask"].bool()]

    exact = logits(copy.deepcopy(stock.bfloat16()).float())
    assert error(logits(ours.bfloat16()), exact) <= 1.1 * error(logits(stock), exact)


@pytest.mark.parametrize("name", ["Llama", "Mistral", "GptOss"])
@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens"])
def test_packed_sequences(name, given, default_device):
    (stock, ours), tokens = decoders(name, default_device), make_tokens(2, 9, default_device)
    lengths = [6, 1, 2, 4, 5]
    parts = tokens.flatten().split(lengths)
    expected = torch.cat([stock(part[None]).logits[0] for part in parts])
    positions = torch.cat([torch.arange(n) for n in lengths]).view(2, 9).to(default_device)
    options = {"position_ids": positions, "use_cache": False}
    if given == "cu_seq_lens":
        offsets = torch.tensor([0, *lengths], device=default_device).cumsum(0).int()
        options |= {"use_cache": True, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    elif name == "GptOss":  # Its model does not look for packing, under any attention.
        expected = stock(tokens, **options).logits.flatten(0, 1)
    assert error(ours(tokens, **options).logits.flatten(0, 1), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "padding"),
    [*(("Bert", p) for p in PADDINGS), *(("ModernBert", p) for p in ("none", "left", "right"))],
)
def test_an_encoder(name, padding, default_device):
    options = SMALL | {"intermediate_size": 64, "initializer_range": 0.2, "vocab_size": VOCABULARY}
    if name == "ModernBert":
        special = (f"{token}_token_id" for token in ("pad", "bos", "eos", "cls", "sep"))
        options |= {"local_attention": 4, **dict.fromkeys(special, 0)}
    stock, ours = from_config(name, default_device, **options)
    inputs = make_padded(padding, default_device)
    compared = inputs["attention_mask"].bool() | (name == "Bert")
    assert error(ours(**inputs)[0][compared], stock(**inputs)[0][compared]) < 1e-5


def test_a_vision_transformer(default_device):
    options = SMALL | {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
    stock, ours = from_config("ViT", default_device, **options, initializer_range=0.2)
    pixels = torch.randn(2, 3, 32, 32, device=default_device)
    with OurCalls() as calls:
        assert error(ours(pixels)[0], stock(pixels)[0]) < 1e-5
    assert calls.counts == {"attention": 2}


@pytest.mark.parametrize("padding", ["right", "middle"])
def test_cross_attention(padding, default_device):
    stock, ours = decoders("GPT2", default_device, add_cross_attention=True)
    inputs = {
        "input_ids": make_tokens(3, 5, default_device),
        "encoder_hidden_states": torch.randn(3, 9, 64, device=default_device),
        "encoder_attention_mask": make_padded(padding, default_device)["attention_mask"],
    }
    assert error(generated(ours, inputs), generated(stock, inputs)) < 1e-5


class Watch(TorchDispatchMode):
    """Records the largest tensor that is made, and counts the values that the host reads."""

    largest = reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.reads += function is torch.ops.aten._local_scalar_dense.default
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(("name", "padded"), [("Mistral", slice(9)), ("Llama", slice(9, 20))])
def test_no_mask_is_built_and_only_a_prompt_is_read(name, padded):
    (_, ours), tokens = decoders(name, intermediate_size=64), make_tokens(1, 400)
    mask = torch.ones(1, 401)
    mask[:, padded] = 0
    with Watch() as prompt:
        cache = ours(tokens, attention_mask=mask[:, :-1]).past_key_values
    with Watch() as step:
        ours(tokens[:, :1], attention_mask=mask, past_key_values=cache)
    assert prompt.largest < 400 * 400
    assert (prompt.reads, step.reads) == (1, 0)


@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GptOss"])
def test_a_custom_mask(name):
    (stock, ours), tokens = decoders(name), make_tokens()
    seen = (torch.rand(2, 1, 7, 7) < 0.5) | torch.eye(7, dtype=torch.bool)
    expected = stock(tokens, attention_mask=seen.float().log()).logits
    for mask in (seen, seen.float().log()):
        with runs_pytorch(UNUSUAL_MASK):
            assert error(ours(tokens, attention_mask=mask).logits, expected) < 1e-5


def test_chunked_attention():
    options = {"attention_chunk_size": 4, "intermediate_size_mlp": 64, "moe_layers": []}
    (stock, ours), inputs = decoders("Llama4Text", **options), make_padded("left")
    with runs_pytorch(UNUSUAL_MASK):
        assert error(generated(ours, inputs), generated(stock, inputs)) < 1e-5


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_overlay_of_image_tokens(is_packed):
    tokens, blocks = make_tokens(1, 7), torch.tensor([[-1, 0, 0, 0, -1, -1, -1]])
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1]]) if is_packed else None

    def logits(model):
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.empty(1, 7, 0), None, None, positions, block_sequence_ids=blocks
        )
        return model(tokens, attention_mask=mask).logits

    stock, ours = decoders("Llama")
    with runs_pytorch(UNUSUAL_MASK):
        assert error(logits(ours), logits(stock)) < 1e-5


def test_a_position_bias():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "vocab_size": VOCABULARY}
    stock, ours = from_config("T5", "cpu", **sizes)
    ours.decoder.set_attn_implementation("spotweld")
    stock.decoder.set_attn_implementation("eager")
    inputs = make_padded("right") | {"decoder_input_ids": make_tokens(3, 4)}
    with runs_pytorch("position_bias"):
        assert error(ours(**inputs)[0], stock(**inputs)[0]) < 1e-5


def test_a_model_that_computes_with_the_mask_gets_a_tensor():
    """Bloom does not use the attention interface."""
    stock = transformers.BloomModel(transformers.BloomConfig(vocab_size=VOCABULARY)).eval()
    inputs = make_padded("left")
    expected = stock(**inputs)[0]
    stock.config._attn_implementation = "spotweld"
    assert torch.equal(stock(**inputs)[0], expected)


def test_the_mask_acts_as_the_eager_one_and_survives_a_move():
    padding = make_padded("middle")["attention_mask"]
    eager, mask = (
        transformers.masking_utils.create_causal_mask(m.config, torch.empty(3, 9, 0), padding, None)
        for m in decoders("Llama")
    )
    uses = (lambda m: m[:, :, 1:], lambda m: m == 0, lambda m: m != 0, lambda m: m.clamp(min=-1))
    for use in (*uses, lambda m: m.to(torch.float64), lambda m: torch.cat([m, m])):
        assert torch.equal(use(mask), use(eager))
    moved = mask.to("meta", non_blocking=True)
    assert moved.keys.key_places.is_meta
    assert moved.dense().is_meta


@pytest.mark.parametrize("name", ["Gemma2", "GPT2"])
def test_output_attentions(name):
    (stock, ours), inputs = decoders(name), make_padded("left")
    with runs_pytorch("output_attentions"):
        actual = ours(**inputs, output_attentions=True).attentions
    torch.testing.assert_close(actual, stock(**inputs, output_attentions=True).attentions)


@pytest.mark.parametrize(("dropout", "cause"), [(0.0, "training"), (0.3, "dropout")])
@torch.enable_grad()
def test_training(dropout, cause):
    (stock, ours), tokens = decoders("Gemma2", attention_dropout=dropout), make_tokens()

    def gradient(model):
        torch.manual_seed(1)
        model.train()(tokens, labels=tokens).loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    with runs_pytorch(cause):
        assert error(gradient(ours), gradient(stock)) < 1e-5
    with pytest.raises(RuntimeError, match="inference only"):
        ours.eval()(tokens, labels=tokens).loss.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": torch.zeros(1)}, "indices must be None, as sparse attention"),
        ({"cu_seq_lens_q": torch.tensor([0, 27])}, "must come without attention_mask"),
    ],
)
def test_what_it_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        decoders("Llama")[1](**make_padded("left"), **options)


def test_autocast(default_device):
    (stock, ours), tokens = decoders("Llama", default_device), make_tokens(32, 7, default_device)
    exact = stock(tokens).logits
    with torch.autocast(default_device.type, torch.bfloat16):
        assert error(ours(tokens).logits, exact) <= 1.1 * error(stock(tokens).logits, exact)


def test_an_accelerated_model_compiles_whole(default_device):
    """The padding cannot be read while compiling, so the same graphs must serve any."""
    stock, ours = decoders("Llama", default_device, num_hidden_layers=1)
    ours.forward = compiled(spotweld.accelerate(ours).forward, backend="aot_eager")
    for padding in ("left", "middle"):
        inputs = make_padded(padding, default_device)
        assert error(generated(ours, inputs, 2), generated(stock, inputs, 2)) < 1e-5


@pytest.mark.cuda
def test_generate_compiles_it_with_inductor():
    (stock, ours), inputs = decoders("Llama", "cuda"), make_padded("middle", "cuda")
    options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 4}
    torch.compiler.reset()
    actual = ours.generate(**inputs, **options, cache_implementation="static").logits
    assert error(torch.stack(actual), generated(stock, inputs)) < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["registered", "accelerated"])
def test_a_padded_step_replays_in_a_cuda_graph(how):
    model, inputs = make_llm("Llama", "cuda", torch.bfloat16), make_padded("middle", "cuda")
    if how == "registered":
        model.set_attn_implementation("spotweld")
    else:
        spotweld.accelerate(model)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)
    token, graph = make_tokens(3, 1, "cuda"), torch.cuda.CUDAGraph()

    def step(cache):
        return model(token, attention_mask=mask, past_key_values=cache).logits

    eager, graphed = (transformers.StaticCache(model.config, 16) for _ in range(2))
    for cache in (eager, graphed):
        model(**inputs, past_key_values=cache)
        step(cache)
    with torch.cuda.graph(graph):
        logits = step(graphed)
    for _ in range(3):
        token.random_(1, VOCABULARY)
        graph.replay()
        assert torch.equal(logits, step(eager))


def test_the_name_is_not_saved(tmp_path):
    decoders("Llama")[1].save_pretrained(tmp_path)
    assert "spotweld" not in (tmp_path / "config.json").read_text()


def test_it_is_registered_whichever_is_imported_first():
    program = """
import sys
from transformers import masking_utils
assert "diffusers" not in sys.modules
import spotweld
assert "spotweld" in masking_utils.ALL_MASK_ATTENTION_FUNCTIONS and "diffusers" not in sys.modules
from diffusers.models import attention_dispatch
from transformers import modeling_utils
assert "spotweld" in modeling_utils.ALL_ATTENTION_FUNCTIONS
assert attention_dispatch.AttentionBackendName("spotweld").name == "SPOTWELD"
assert type(attention_dispatch.__loader__) is type(masking_utils.__loader__)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
