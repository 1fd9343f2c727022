"""The loop on real weights, used as a program would use it."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer, pipeline

import spotweld
from generation import fast
from helpers import HAS_GPU
from models import require_pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(require_pretrained(NAME), padding_side="left")


def load(dtype):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(DEVICE)


def test_logits_along_a_forced_text_are_no_further_from_fp32_than_stock_bf16(tokenizer):
    texts = [text for _, text in sorted(topics.items()) if len(text) > 600][:16]
    ids = torch.tensor([tokenizer(text).input_ids[:48] for text in texts], device=DEVICE)

    def logits(run, model):
        options = {"prefix_allowed_tokens_fn": lambda row, seen: [int(ids[row, len(seen)])]}
        options |= {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 40}
        output = run(model, ids[:, :8], attention_mask=torch.ones_like(ids[:, :8]), **options)
        assert torch.equal(output.sequences, ids)
        return torch.stack(output.logits, 1)

    with torch.no_grad():
        exact = load(torch.float32)(ids).logits[:, 7:-1]
    model = load(torch.bfloat16)
    stock = logits(type(model).generate, model)
    ours = logits(fast, spotweld.accelerate(model))
    errors = [float((x - exact).square().mean().sqrt()) for x in (ours, stock)]
    print("RMS error of the logits: ours {:.4f}, stock {:.4f}".format(*errors))
    assert errors[0] <= errors[1]


@pytest.mark.models
@pytest.mark.usefixtures("_our_attention")
def test_a_pipeline_streams_and_stops_at_a_string(tokenizer, capsys):
    model = load(torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("Name three colours.", "Hi")]
    results = []
    for prepare in (lambda stock: stock, spotweld.accelerate):
        generate = pipeline("text-generation", prepare(model), tokenizer=tokenizer, device=DEVICE)
        options = {"max_new_tokens": 12, "do_sample": False, "stop_strings": [",", " help"]}
        options["tokenizer"] = tokenizer
        batch = generate(chats, batch_size=2, **options)
        generate(chats[1], streamer=TextStreamer(tokenizer, skip_prompt=True), **options)
        results.append((batch, capsys.readouterr().out))
    assert results[1] == results[0]
    assert results[1][1].strip().endswith("help")
    assert spotweld.report(model).generate.state == "fused"
