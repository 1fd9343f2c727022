"""Every family decodes on our loop as it does on transformers'."""

import copy

import pytest
import torch
from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

import spotweld
from generation import CACHE, WITH_DETAILS, assert_same, assert_same_cache, assert_same_result, fast
from models import (
    IMAGE_TOKEN,
    LAYERS,
    LLMS,
    PADDINGS,
    QUANTS,
    VLMS,
    error,
    make_image_prompt,
    make_llm,
    make_padded,
    make_vlm,
)
from spotweld._blocks.decoder.mlp import DecoderMLP
from spotweld._generation import cache

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", LLMS)
def test_a_family_gives_the_stock_tokens_logits_and_cache(graph_loop, name):
    stock, ours = graph_loop.pair(name)
    inputs = make_padded("left", graph_loop.device)
    expected, actual = assert_same(stock, ours, **inputs, **WITH_DETAILS)
    assert_same_cache(actual[CACHE], expected[CACHE], inputs["attention_mask"])
    assert torch.equal(fast(ours, **inputs), expected.sequences)
    assert len(graph_loop.recorders) == 2


def test_the_last_block_finishes_only_the_last_token_of_a_prompt(loop, monkeypatch):
    shapes, project_up = [], DecoderMLP.project_up
    monkeypatch.setattr(
        DecoderMLP, "project_up", lambda mlp, x: shapes.append(x.shape[:2]) or project_up(mlp, x)
    )
    assert_same(*loop.pair(), loop.tokens(2, 7), max_new_tokens=1, **WITH_DETAILS)
    assert shapes == [(2, 7)] * (LAYERS - 1) + [(2, 1)]


@pytest.mark.parametrize("name", ["Llama", "Gemma3", "GPT2"])
def test_the_last_block_may_keep_its_stock_code(loop, name):
    stock, ours = loop.pair(name)
    blocks = [m.h if name == "GPT2" else m.layers for m in (stock.base_model, ours.base_model)]
    blocks[1][-1].__class__ = type(blocks[0][-1])
    assert_same(stock, ours, **make_padded("left", loop.device), **WITH_DETAILS)


@pytest.mark.parametrize("name", VLMS)
def test_a_prompt_may_have_images(graph_loop, name):
    stock, ours = graph_loop.pair(name, make_vlm)
    for _ in range(2):
        assert_same(stock, ours, **make_image_prompt(name, graph_loop.device), **WITH_DETAILS)
    assert_same(stock, ours, graph_loop.tokens(), max_new_tokens=2, **WITH_DETAILS)
    assert len(graph_loop.recorders) == 1


@pytest.mark.parametrize("name", VLMS)
def test_a_prompt_without_images_is_plain_text(loop, name, monkeypatch):
    (stock, ours), prompt = loop.pair(name, make_vlm), loop.tokens(1)
    expected = stock.generate(prompt, max_new_tokens=10)
    monkeypatch.setattr(cache.PagedCache, "load", None)  # The prompt goes straight to the pages.
    assert torch.equal(fast(ours, prompt), expected)
    assert torch.equal(fast(ours, prompt, assistant_model=copy.deepcopy(ours)), expected)


def test_a_model_of_another_family_may_hold_the_decoder(graph_loop):
    def make_llava(name, device):
        tower = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
        tower |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
        text = make_llm(name, "meta", vocab_size=IMAGE_TOKEN + 1).config
        config = LlavaConfig(
            vision_config=CLIPVisionConfig(**tower), text_config=text, image_token_index=IMAGE_TOKEN
        )
        return LlavaForConditionalGeneration(config).to(device).eval()

    (stock, ours), prompt = graph_loop.pair("Llama", make_llava), graph_loop.tokens()
    assert_same(stock, ours, prompt, **WITH_DETAILS)
    prompt[:, 1:5], pixels = IMAGE_TOKEN, torch.randn(2, 3, 4, 4, device=graph_loop.device)
    assert_same(stock, ours, prompt, pixel_values=pixels, **WITH_DETAILS)


@pytest.mark.parametrize("padding", PADDINGS)
def test_padding_may_be_anywhere(loop, padding):
    stock, ours = loop.pair()
    inputs = make_padded(padding, loop.device)
    expected, actual = assert_same(stock, ours, **inputs, **WITH_DETAILS)
    assert_same_cache(actual[CACHE], expected[CACHE], inputs["attention_mask"])


@pytest.mark.parametrize(("first", "count"), [(7, 9), (17, 9)], ids=["short", "long"])
def test_longrope_decodes_on_either_side_of_its_change(graph_loop, first, count):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 24, "long_factor": [3.0] * 24}
    sizes = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    stock, ours = graph_loop.pair("Phi3", rope_parameters=rope, **sizes)
    assert_same(stock, ours, graph_loop.tokens(2, first), max_new_tokens=count, **WITH_DETAILS)


def test_phi3_may_replace_the_cache_of_a_prompt_beyond_its_first_context(loop):
    stock, ours = loop.pair("Phi3", original_max_position_embeddings=8)
    inputs = make_padded("middle", loop.device)  # So the prompt runs on transformers' cache.
    expected, actual = assert_same(stock, ours, **inputs, **WITH_DETAILS)
    assert_same_cache(actual[CACHE], expected[CACHE], inputs["attention_mask"])


def test_phi3_may_drop_the_cache_of_an_earlier_turn(loop):
    (stock, ours), tokens = loop.pair("Phi3", original_max_position_embeddings=8), loop.tokens(2, 9)

    def next_turn(model):
        cache = model.generate(tokens[:, :5], max_new_tokens=1, **WITH_DETAILS)[CACHE]
        return model.generate(tokens, max_new_tokens=4, **{CACHE: cache}, **WITH_DETAILS)

    assert_same_result(next_turn(ours), next_turn(stock))
    assert "may drop the cache" in spotweld.report(ours).generate.reason


@pytest.mark.parametrize("quant", QUANTS)
def test_bfloat16_and_fp8_give_the_logits_of_one_forward_pass(graph_loop, quant):
    model = make_llm("Qwen3", graph_loop.device, torch.bfloat16)
    exact = copy.deepcopy(model).float()
    spotweld.accelerate(model, quant=QUANTS[quant])
    prompt = graph_loop.tokens(3, 40)
    output = fast(model, prompt, **WITH_DETAILS)
    assert torch.equal(fast(model, prompt), output.sequences)
    with torch.no_grad():
        expected, in_one_pass = (m(output.sequences).logits[:, 39:-1] for m in (exact, model))
    assert error(torch.stack(output.logits, 1), expected) < 1.2 * error(in_one_pass, expected)
