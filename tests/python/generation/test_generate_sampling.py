"""Sampling and speculation draw from the model's exact distribution."""

import copy
import itertools

import pytest
import torch
from transformers import generation

import spotweld
from generation import CACHE, WITH_DETAILS, Recording, assert_same_cache, fast
from models import make_llm
from spotweld._generation import speculation

VOCABULARY, STEPS = 4, 4
TINY = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "pad_token_id": None}
TINY |= {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32}
PROMPT = [0, 1, 2, 0, 3, 1, 1, 3, 2, 2, 0]
OPTIONS = {"do_sample": True, "temperature": 1.5, "top_k": 3, "top_p": 0.9}
OPTIONS |= {"max_new_tokens": STEPS}


def exact_distribution(stock, prompt, penalty=1.0):
    """The probability of each continuation, in the order of its digits."""
    ends = torch.tensor(list(itertools.product(range(VOCABULARY), repeat=STEPS)))
    texts = torch.cat([torch.tensor(prompt).expand(len(ends), -1), ends], 1).to(stock.device)
    processors = generation.LogitsProcessorList()
    processors += [generation.RepetitionPenaltyLogitsProcessor(penalty)]
    processors += [generation.TemperatureLogitsWarper(1.5), generation.TopKLogitsWarper(3)]
    processors += [generation.TopPLogitsWarper(0.9)]
    with torch.no_grad():
        logits = stock(texts).logits
    steps = [
        processors(texts[:, :i], logits[:, i - 1]).softmax(-1).gather(1, texts[:, i, None])
        for i in range(len(prompt), texts.shape[1])
    ]
    return torch.cat(steps, 1).prod(1).double().cpu()


def assert_drawn_from(exact, texts):
    """A chi-squared test that a correct sampler fails once in 100,000 times."""
    places = VOCABULARY ** torch.arange(STEPS - 1, -1, -1)
    counts = (texts[:, -STEPS:].cpu() * places).sum(1).bincount(minlength=len(exact)).double()
    assert counts[exact == 0].sum() == 0
    expected = exact * len(texts)
    is_common = expected >= 5
    counts, expected = (
        torch.cat([x[is_common], x[~is_common].sum(0, True)]) for x in (counts, expected)
    )
    statistic = ((counts - expected) ** 2 / expected.clamp(min=1)).sum()
    assert len(counts) > 10
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 1e-5


@pytest.mark.parametrize("details", [{}, WITH_DETAILS], ids=["drawn in the step", "with scores"])
def test_sampling_follows_the_exact_distribution(loop, details, monkeypatch):
    monkeypatch.setattr("spotweld._generation.decoder._MIN_REPLAYS", 0)
    stock, ours = loop.pair(**TINY)
    options = OPTIONS | details | {"repetition_penalty": 1.5, "return_dict_in_generate": True}
    prompt = torch.tensor([[1]], device=loop.device)
    texts = [fast(ours, prompt, **options, num_return_sequences=1000).sequences for _ in range(5)]
    assert_drawn_from(exact_distribution(stock, [1], penalty=1.5), torch.cat(texts))


def test_pytorchs_seed_decides_the_text(loop):
    model, prompt = loop.pair()[1], loop.tokens()

    def sampled(seed):
        torch.manual_seed(seed)
        return [fast(model, prompt, do_sample=True).tolist() for _ in range(2)]

    first, second = sampled(1)
    assert first != second
    assert sampled(1) == [first, second] != sampled(2)


def drafts(source, stock, noise):
    """The options for a source of drafts. An assistant is a noisy copy of the model."""
    if source == "lookup":
        return {"prompt_lookup_num_tokens": 5}
    assistant = copy.deepcopy(stock)
    for parameter in assistant.parameters():
        parameter.data += noise * parameter.data.std() * torch.randn_like(parameter)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    return {"assistant_model": assistant if source == "stock" else spotweld.accelerate(assistant)}


@pytest.fixture
def verdicts(monkeypatch):
    """For each call of `verify_draft`, the numbers of tokens that were kept and drafted."""
    seen = []

    def verify_draft(logits, draft_ids, *arguments, **options):
        result = spotweld.verify_draft(logits, draft_ids, *arguments, **options)
        seen.append((int(result[1]), draft_ids.shape[1]))
        return result

    monkeypatch.setattr(speculation, "verify_draft", verify_draft)
    return seen


@pytest.mark.usefixtures("_our_attention")
@pytest.mark.parametrize("source", ["lookup", "accelerated"])
def test_speculation_follows_the_exact_distribution(source, verdicts, default_device, full):
    stock = make_llm("Llama", default_device, **TINY)
    options = OPTIONS | drafts(source, stock, noise=0.7)
    if source != "lookup":
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0.3
    ours, prompt = spotweld.accelerate(copy.deepcopy(stock)), torch.tensor([PROMPT])
    count = 5000 if full else 600
    texts = [ours.generate(prompt.to(default_device), **options) for _ in range(count)]
    assert_drawn_from(exact_distribution(stock, PROMPT), torch.cat(texts))
    kept, drafted = map(sum, zip(*verdicts, strict=True))
    assert 0.1 * drafted < kept < 0.9 * drafted


@pytest.mark.models
@pytest.mark.parametrize(
    ("source", "name"), [("lookup", "Llama"), ("accelerated", "Gemma3"), ("stock", "Gemma3")]
)
def test_greedy_speculation_gives_the_plain_result(loop, source, name, verdicts):
    stock, ours = loop.pair(name, vocab_size=12, num_hidden_layers=2)
    prompt, speculative = loop.tokens(1, 30) % 11 + 1, drafts(source, stock, noise=0.1)
    plain = stock.generate(prompt, max_new_tokens=24)[0].tolist()
    ends = {"eos_token_id": plain[45], "min_new_tokens": 12}
    for options in ({}, ends, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 5}):
        options = options | {"max_new_tokens": 24}
        expected, streamer = stock.generate(prompt, **options, **WITH_DETAILS), Recording()
        actual = ours.generate(prompt, **options, **speculative, **WITH_DETAILS, streamer=streamer)
        for field in ("sequences", "scores", "logits"):
            torch.testing.assert_close(actual[field], expected[field], atol=1e-4, rtol=1e-4)
        assert_same_cache(actual[CACHE], expected[CACHE])
        streamed = [token for (row,) in streamer.calls[:-1] for token in row]
        assert streamed == expected.sequences[0].tolist()
        assert torch.equal(ours.generate(prompt, **options, **speculative), expected.sequences)
    assert any(0 < kept < drafted for kept, drafted in verdicts)
    entry = spotweld.report(ours).generate
    assert "not accelerated" in entry.reason if source == "stock" else entry.state == "fused"


@pytest.mark.parametrize("source", ["accelerated", "stock"])
def test_a_perfect_assistant_is_always_kept_and_drafts_more(loop, source, verdicts):
    stock, ours = loop.pair()
    options = drafts(source, stock, noise=0)
    config = options["assistant_model"].generation_config
    config.num_assistant_tokens_schedule = "heuristic"
    ours.generate(loop.tokens(1), max_new_tokens=1 + 5 + 7 + 9, do_sample=True, **options)
    assert verdicts == [(4, 4), (6, 6), (8, 8)]
    assert config.num_assistant_tokens == 10


@pytest.mark.parametrize("source", ["lookup", "accelerated"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "remove_invalid_values": True}])
def test_a_constraint_never_sees_a_text_that_it_has_ruled_out(loop, source, options):
    (stock, ours), answer = loop.pair(), [6, 20, 21, 2]
    prompt = torch.tensor([[6, 20, 7, 20, 21, 2, 9, 5]], device=loop.device)
    allowed = {tuple(answer[:count]): [token] for count, token in enumerate(answer)}
    options = options | drafts(source, stock, noise=1) | {"eos_token_id": 2}
    options["prefix_allowed_tokens_fn"] = lambda _, ids: allowed[tuple(ids[8:].tolist())]
    assert fast(ours, prompt, **options)[0, 8:].tolist() == answer


@pytest.mark.parametrize("source", ["lookup", "accelerated"])
def test_speculation_continues_a_cache(loop, source):
    stock, ours = loop.pair()
    first = fast(ours, loop.tokens(1), return_dict_in_generate=True)
    prompt = torch.cat([first.sequences, first.sequences[:, -6:]], 1)
    actual = fast(ours, prompt, **drafts(source, stock, noise=0.1), **{CACHE: first[CACHE]})
    assert torch.equal(actual, stock.generate(prompt, max_new_tokens=10))


def test_a_temperature_beyond_float32_makes_every_token_as_likely(loop):
    _, ours = loop.pair()
    options = {"do_sample": True, "temperature": 1e39, "top_k": 2, "max_new_tokens": 1}
    drawn = fast(ours, loop.tokens(1).expand(400, -1), **options)[:, -1]
    counts = drawn.unique(return_counts=True)[1]
    assert len(counts) == 2
    assert counts.min() > 150
