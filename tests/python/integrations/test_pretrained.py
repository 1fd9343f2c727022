"""`accelerate` on real weights: GPT-2, and SmolLM2, which is a Llama.

The text is the Python Language Reference, as the standard library ships it in `pydoc_data.topics`.
It differs a little between versions of Python, and so do the perplexities. `pytest -s` prints them.
"""

import math
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import spotweld
from helpers import HAS_GPU
from models import OurCalls, require_pretrained

DEVICE = "cuda" if HAS_GPU else "cpu"
WINDOW = 512
PERPLEXITY_BOUNDS = {
    "BF16": (None, 0.005),
    "FP8_GROUP": (spotweld.FP8_GROUP, 0.03),
    "FP8_ROW": (spotweld.FP8_ROW, 0.03),
}


@pytest.fixture(params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def name(request):
    return require_pretrained(request.param)


def load(name, dtype):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)


class WideMatmuls(TorchDispatchMode):
    """Runs PyTorch's own BF16 matmuls on the CPU through its FP32 ones.

    The arithmetic is the same: exact products, summed in FP32 and rounded once. A CPU that has no
    BF16 instructions takes a third of the time.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[0].is_cpu:
            return function(*(tensor.float() for tensor in args), **(kwargs or {})).type_as(args[0])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "prompt",
    [pytest.param("The capital of France is", marks=pytest.mark.models), "def fibonacci(n):"],
)
def test_greedy_text_in_fp32_is_the_stock_text(name, prompt, full):
    model, count = load(name, torch.float32), 32 if full or DEVICE == "cuda" else 12
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").to(DEVICE)
    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    expected = model.generate(**inputs, **options)
    spotweld.accelerate(model)
    with OurCalls() as calls:
        assert model.generate(**inputs, **options).tolist() == expected.tolist()
    layers = model.config.num_hidden_layers
    assert calls.of("norm") == count * (2 * layers + 1)
    assert calls.of("rotary") == (count * layers if "Smol" in name else 0)


@pytest.mark.models
@pytest.mark.usefixtures("_our_attention")
def test_a_left_padded_batch_gives_the_stock_text(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["Hello", "The three largest cities of France are", "def fibonacci(n):"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    options = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6}
    stock = load(name, torch.float32)
    expected = stock.generate(**inputs, **options).tolist()
    registered = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="spotweld"
    )
    for model in (registered.to(DEVICE), spotweld.accelerate(stock)):
        with OurCalls() as calls:
            assert model.generate(**inputs, **options).tolist() == expected
        assert calls.of("attention") == 6 * model.config.num_hidden_layers


def reference_text(name, batches, windows):
    """`[batches, windows, WINDOW]` ids, from the topics in the order of their names."""
    text = "\n".join(dict.fromkeys(topics[key] for key in sorted(topics)))
    count = batches * windows * WINDOW
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    return ids[0, :count].view(batches, windows, WINDOW).to(DEVICE)


@torch.no_grad()
def predictions(model, batch):
    """The logits of every token but the first of each window, as `[tokens, vocabulary]`."""
    with WideMatmuls():
        logits = model(batch, use_cache=False).logits
    return logits[:, :-1].flatten(0, 1).float()


def perplexity(model, batches, targets):
    pairs = zip(batches, targets, strict=True)
    losses = [cross_entropy(predictions(model, batch), target) for batch, target in pairs]
    return math.exp(torch.stack(losses).mean())


def test_perplexity_is_near_that_of_the_stock_model_in_bf16(name, full):
    """One test for all three, so that parallel workers do not each measure the stock model.

    The long form, for a GPU or `--full`, scores 20,440 tokens of the text. On a single window, luck
    in which tokens come next would be as large as the bounds. So the short form takes the FP32
    model's whole distribution as each target, which averages over every possible next token.
    """
    if full or HAS_GPU:
        batches = reference_text(name, batches=20, windows=2)
        targets = batches[..., 1:].flatten(1)
    else:
        batches = reference_text(name, batches=1, windows=1)
        targets = [predictions(load(name, torch.float32), batches[0]).softmax(-1)]
    stock = perplexity(load(name, torch.bfloat16), batches, targets)
    lines, missed = [f"{name} on {DEVICE}: stock BF16 {stock:.4f}"], []
    for label, (quant, bound) in PERPLEXITY_BOUNDS.items():
        model = spotweld.accelerate(load(name, torch.bfloat16), quant=quant)
        with OurCalls() as calls:
            ours = perplexity(model, batches, targets)
        blocks = len(batches) * model.config.num_hidden_layers
        assert calls.of("norm") == 2 * blocks + len(batches)
        assert calls.of("scaled_mm") >= (4 * blocks if quant else 0)
        lines.append(f"{label} {ours:.4f} ({ours / stock - 1:+.2%})")
        if not abs(ours / stock - 1) <= bound:
            missed.append(label)
    print(report := ", ".join(lines))
    assert not missed, report
