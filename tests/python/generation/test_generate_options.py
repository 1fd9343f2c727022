"""The options of `generate` mean on our loop what they mean on transformers'."""

import copy

import pytest
import torch
from transformers import (
    DynamicCache,
    LogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteria,
)

from generation import CACHE, WITH_DETAILS, Recording, assert_same, assert_same_cache, fast
from models import VOCABULARY, make_padded
from spotweld._generation import cache

pytestmark = pytest.mark.models

OPTIONS = {
    "one token": lambda _: {"max_new_tokens": 1},
    "max_length": lambda _: {"max_new_tokens": None, "max_length": 15},
    "eos list": lambda new: {"eos_token_id": [new[0][2], new[1][6]]},
    "eos at once": lambda new: {"eos_token_id": [new[0][0], new[1][0]]},
    "one row ends": lambda new: {"eos_token_id": new[0][3], "pad_token_id": 5},
    "min_new_tokens": lambda new: {"eos_token_id": new[0][:8], "min_new_tokens": 5},
    "min_length": lambda new: {"eos_token_id": list(range(2, VOCABULARY)), "min_length": 12},
    "suppress_tokens": lambda new: {"suppress_tokens": [*new[0], 10 * VOCABULARY]},
    "penalty": lambda _: {"repetition_penalty": 1.8},
    "reward": lambda _: {"repetition_penalty": 0.4},
    "penalty and ban": lambda new: {"repetition_penalty": 0.4, "suppress_tokens": new[1][:3]},
    "no_repeat_ngram": lambda _: {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
    "bad_words_ids": lambda new: {"bad_words_ids": [new[0][2:4]]},
    "forced_eos": lambda _: {"forced_eos_token_id": 9},
    "prefix": lambda _: {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, len(ids)]},
    "guidance": lambda _: {"guidance_scale": 1.5},
    "renormalize": lambda _: {"renormalize_logits": True},
    "chunks": lambda _: {"prefill_chunk_size": 3},
    "top_k of 1": lambda _: {"do_sample": True, "top_k": 1, "num_return_sequences": 3},
}
"""Each makes its options from the tokens that plain greedy decoding gives."""


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_gives_the_stock_result(loop, name):
    (stock, ours), prompt = loop.pair(), loop.tokens()
    options = OPTIONS[name](stock.generate(prompt, max_new_tokens=10)[:, 7:].tolist())
    expected, actual = assert_same(stock, ours, prompt, **options, **WITH_DETAILS)
    assert_same_cache(actual[CACHE], expected[CACHE])
    # Without scores, the step draws its own token.
    actual = fast(ours, prompt, **options, return_dict_in_generate=True)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same_cache(actual[CACHE], expected[CACHE])


@pytest.mark.parametrize("padding", ["left", "middle"])
@pytest.mark.parametrize("ignored", [None, 4, 9, 11])
def test_a_step_penalizes_the_tokens_that_transformers_does(loop, padding, ignored, monkeypatch):
    """The reward is so large that it shows whether the padding or an ignored token has it."""
    (stock, ours), inputs = loop.pair(pad_token_id=None), make_padded(padding, loop.device)
    if ignored is None:
        inputs["repetition_penalty"] = 0.01
    else:
        inputs["logits_processor"] = [RepetitionPenaltyLogitsProcessor(0.01, ignored)]
    for model in (stock, ours):  # The padding's token gets a positive logit.
        model.lm_head.bias = torch.nn.Parameter(2 * torch.eye(VOCABULARY, device=loop.device)[0])
    expected = stock.generate(**inputs, max_new_tokens=10)
    if ignored != 11:  # That is more than the prompt.
        monkeypatch.delattr(RepetitionPenaltyLogitsProcessor, "__call__")
    assert torch.equal(fast(ours, **inputs), expected)


def test_a_penalty_skips_a_token_that_the_head_cannot_give(loop):
    (_, ours), prompt = loop.pair(), loop.tokens(1)
    ours.lm_head.weight = torch.nn.Parameter(ours.lm_head.weight[:100].clone())
    prompt = prompt % 100 + 100
    first = fast(ours, prompt, max_new_tokens=1, repetition_penalty=0.01)
    assert torch.equal(first, fast(ours, prompt, max_new_tokens=1))


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")
def test_the_prompt_may_be_embeddings_or_have_its_own_positions(loop):
    (stock, ours), prompt = loop.pair(), loop.tokens()
    embeddings = stock.get_input_embeddings()(prompt).detach()
    assert_same(stock, ours, inputs_embeds=embeddings, repetition_penalty=1.5)
    assert_same(stock, ours, prompt, inputs_embeds=embeddings.flip(1), **WITH_DETAILS)
    positions = 3 * torch.arange(7, device=loop.device).unsqueeze(0)
    assert_same(stock, ours, prompt, position_ids=positions, **WITH_DETAILS)
    assert_same(stock, ours, **WITH_DETAILS)


@pytest.mark.parametrize("extra", [{}, {"prompt_lookup_num_tokens": 3}], ids=["plain", "drafts"])
def test_the_default_device_may_be_another(loop, extra):
    (stock, ours), prompt = loop.pair(), loop.tokens(1 if extra else 2)
    eos = stock.generate(prompt, max_new_tokens=10)[0, -4].item()
    options = {"eos_token_id": eos, "min_new_tokens": 2, "return_dict_in_generate": True}
    expected = stock.generate(prompt, max_new_tokens=10, **options)
    with torch.device("cuda" if prompt.is_cuda else "meta"):
        actual = fast(ours, prompt, **options, **extra)
    assert torch.equal(actual.sequences, expected.sequences)


class Watcher:
    def __init__(self):
        self.seen = []


class WatchingProcessor(Watcher, LogitsProcessor):
    def __call__(self, input_ids, scores):
        self.seen.append(input_ids)
        return scores.roll(len(self.seen), -1)


class WatchingCriterion(Watcher, StoppingCriteria):
    """Ends the first row after three tokens, and the second after six."""

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids, scores or ()))
        return torch.tensor([3, 6], device=input_ids.device) == len(self.seen)


@pytest.mark.parametrize("eos", [None, VOCABULARY - 1])
@pytest.mark.parametrize("extra", ["nothing", "processor", "scores"])
def test_callbacks_see_the_stock_calls_and_nothing_after_the_stop(loop, eos, extra):
    prompt, seen = loop.tokens(), []
    for model in loop.pair():
        processor, criterion, streamer = WatchingProcessor(), WatchingCriterion(), Recording()
        options = {"processor": {"logits_processor": [processor]}, "scores": WITH_DETAILS}
        options = options.get(extra, {}) | {"stopping_criteria": [criterion], "eos_token_id": eos}
        model.generate(prompt, max_new_tokens=20, streamer=streamer, **options)
        # On a GPU, transformers' own loop may call the first two once more.
        count = 6 if not seen else None
        seen.append((processor.seen[:count], criterion.seen[:count], streamer.calls))
    (*expected, expected_stream), (*actual, stream) = seen
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert stream == expected_stream
    assert len(stream) == 1 + 6 + 1


@pytest.mark.parametrize("name", ["Llama", "Gemma3", "GPT2"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_cache_carries_into_the_next_turn(loop, name, padding):
    stock, ours = loop.pair(name)
    inputs = make_padded(padding, loop.device)
    caches = [DynamicCache(config=stock.config) for _ in range(2)]
    for _ in range(3):
        options = inputs | {"max_new_tokens": 7}
        expected = stock.generate(**options, **{CACHE: caches[0]})
        assert torch.equal(fast(ours, **options, **{CACHE: caches[1]}), expected)
        assert_same_cache(caches[1], caches[0], inputs["attention_mask"])
        fast(ours, loop.tokens(3))  # It uses the same pages.
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 7 + 4), value=1)
        if padding == "left" and name != "Gemma3":
            mask[0, -4:-2] = 0
        inputs = {"input_ids": torch.cat([expected, loop.tokens(3, 4)], 1), "attention_mask": mask}


def test_a_returned_cache_is_an_ordinary_one(loop):
    stock, ours = loop.pair()
    expected, actual = assert_same(stock, ours, loop.tokens(), return_dict_in_generate=True)
    fast(ours, loop.tokens())
    copied, last = copy.deepcopy(actual[CACHE]), actual.sequences[:, -1:]
    with torch.no_grad():
        logits = [stock(last, **{CACHE: c}).logits for c in (copied, expected[CACHE])]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    # A turn may also pass only the tokens that the cache lacks.
    mask = torch.ones_like(actual.sequences)
    turn = fast(ours, last, attention_mask=mask, **{CACHE: actual[CACHE]})
    assert torch.equal(turn[:, 1:], stock.generate(actual.sequences, max_new_tokens=10)[:, -10:])


@pytest.mark.parametrize("options", [{}, WITH_DETAILS], ids=["drawn in the step", "with scores"])
def test_the_cache_grows_with_the_text(loop, options, monkeypatch):
    for name, value in (("PAGE_SIZE", 4), ("_SPARE_TOKENS", 1), ("_PAGE_MULTIPLE", 1)):
        monkeypatch.setattr(cache, name, value)
    rooms, grow = [], cache.PagedCache.grow
    monkeypatch.setattr(cache.PagedCache, "grow", lambda c, n: rooms.append(c.room) or grow(c, n))
    inputs = make_padded("left", loop.device) | options | {"return_dict_in_generate": True}
    expected, actual = assert_same(*loop.pair(), **inputs, max_new_tokens=40)
    assert_same_cache(actual[CACHE], expected[CACHE], inputs["attention_mask"])
    assert len(rooms) >= 2
    assert rooms[0] < 10


def test_a_huge_limit_reserves_nothing(loop):
    (stock, ours), prompt = loop.pair(), loop.tokens(1)
    eos = stock.generate(prompt, max_new_tokens=5)[0, -1].item()
    expected = stock.generate(prompt, max_new_tokens=5, eos_token_id=eos)
    assert torch.equal(fast(ours, prompt, max_new_tokens=10**12, eos_token_id=eos), expected)
