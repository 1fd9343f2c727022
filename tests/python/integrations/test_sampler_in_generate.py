"""`integrations.Sampler` beside the options of `generate`, which keep their meaning or raise."""

import pytest
import torch
import transformers

import spotweld
from models import make_llm, make_tokens
from spotweld.integrations import Sampler

pytestmark = pytest.mark.models
STEPS = 6


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return make_llm("Llama")


def generate(model, processors, **options):
    prompt = torch.tensor([[1, 2, 3, 1, 2]])
    return model.generate(prompt, max_new_tokens=STEPS, logits_processor=processors, **options)


def test_a_seed_repeats_the_text_and_draws_afresh_at_each_step(model):
    def flat(input_ids, scores):
        return torch.zeros_like(scores)

    sampler = Sampler(seed=1)
    first, again, other = (generate(model, [flat, s]) for s in (sampler, sampler, Sampler(seed=2)))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first[0, -STEPS:].unique()) > STEPS // 2


def test_a_seed_for_each_row_goes_with_it(model):
    tokens, seeds = make_tokens(), torch.tensor([5, 6])
    both, second = (
        model.generate(tokens[rows], max_new_tokens=3, logits_processor=[Sampler(seed=seeds[rows])])
        for rows in (slice(2), slice(1, 2))
    )
    assert torch.equal(both[1:], second)


def test_none_turns_an_option_off(model):
    config = transformers.GenerationConfig()
    options = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    assert set(options.values()) == {None}
    expected = generate(model, [Sampler(seed=1)])
    assert torch.equal(generate(model, [Sampler(**options, seed=1)]), expected)


def test_earlier_processors_and_the_returned_logits_keep_their_meaning(model):
    options = {"repetition_penalty": 5.0, "suppress_tokens": [4], "no_repeat_ngram_size": 2}
    expected = generate(model, None, **options)
    assert torch.equal(generate(model, [Sampler(top_k=1)], **options), expected)
    returns = {"return_dict_in_generate": True, "output_logits": True, "renormalize_logits": True}
    output = generate(model, [Sampler(seed=1)], **returns)
    draws = [spotweld.sample(row, seed=1, offset=5 + i) for i, row in enumerate(output.logits)]
    assert torch.equal(output.sequences[:, 5:], torch.stack(draws, 1))


@pytest.mark.parametrize(("ours", "theirs"), [(20, 50), (0, 0)])
def test_returned_sequences_differ(ours, theirs, model):
    options = {"do_sample": True, "top_k": theirs, "num_return_sequences": 3}
    assert len(generate(model, [Sampler(top_k=ours, seed=1)], **options).unique(dim=0)) == 3


SAMPLING = {"do_sample": True, "top_k": 0}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 3}, "beam_search"),
        ({"num_beams": 3, "do_sample": True}, "beam_sample"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"output_scores": True, "return_dict_in_generate": True}, "output_logits"),
        ({"do_sample": True}, "TopK"),
        (SAMPLING | {"temperature": 0.5}, "Temperature"),
        (SAMPLING | {"top_p": 0.5}, "TopP"),
        (SAMPLING | {"typical_p": 0.5}, "Typical"),
        ({"watermarking_config": transformers.WatermarkingConfig()}, "Watermark"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("wrapped", [False, True], ids=["itself", "wrapped"])
def test_an_option_that_the_draw_would_defeat_is_refused(options, cause, wrapped, model):
    sampler = Sampler()
    with pytest.raises(ValueError, match=f"^Sampler: .*{cause}"):
        generate(model, [sampler.__call__ if wrapped else sampler], **options)


def test_an_assistant_is_refused(model):
    with pytest.raises(ValueError, match=r"^Sampler: .*assisted_generation"):
        generate(model, [Sampler()], assistant_model=make_llm("Llama"))


def test_the_sampler_must_be_the_last_processor(model):
    with pytest.raises(ValueError, match=r"^Sampler: the draw must come last, got MinP"):
        generate(model, [Sampler(), transformers.MinPLogitsWarper(0.5)])
