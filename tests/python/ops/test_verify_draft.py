"""Speculative sampling gives the target's distribution, whatever the draft."""

import math
from itertools import product

import pytest
import torch

import sampler_calls as calls
import spotweld
from arguments import take_rows
from draws import fits
from helpers import assert_same_bits, raises_fault, short_name
from spotweld import reference, verify_draft


@pytest.mark.parametrize("with_probs", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_every_token_is_the_one_that_its_key_gives(with_probs, dtype, device):
    sizes = [(100, 3, 5), (60, 257, 3), (20, 4099, 1), (10, 40, 0)]
    if device.type == "cuda":
        sizes += [(20, 50257, 2), (4, 151936, 3), (4, 400_001, 1)]
    for sequences, width, drafts in sizes:
        call = calls.verify_call(sequences, dtype, device, width, drafts)
        if not with_probs:
            del call["draft_probs"]
        certain = calls.check_verification(verify_draft(**call), **call)
        assert certain > 0.8 or width > 5000


VOCABULARY, COUNT = 5, 40_000
OPTIONS = [
    {},
    {"top_p": 0.8, "temperature": 1.5},
    {"top_k": 3, "min_p": 0.2},
    {"repetition_penalty": 2.0, "frequency_penalty": 0.4, "presence_penalty": -0.3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("draft", ["sampled", "sampled without probs", "fixed"])
@pytest.mark.one_cpu_backend
def test_three_tokens_have_the_joint_distribution_of_the_target(options, draft, device):
    """The models are Markov chains. One draft of each round shares its key with the verifier."""
    target, drafter = torch.randn(2, VOCABULARY, VOCABULARY).to(device)
    drafter = target + drafter
    rows = torch.arange(COUNT, device=device)
    text = torch.zeros(COUNT, 10, dtype=torch.int64, device=device)  # Token 0 is the prompt.
    length = torch.ones_like(rows)
    for step in range(3):
        tokens, probs = [text[rows, length - 1]], []
        for i in range(2):
            logits = drafter[tokens[-1]]
            probs.append(spotweld.sampling_distribution(logits))
            temperature = float(draft != "fixed")
            tokens.append(spotweld.sample(logits, temperature=temperature, seed=i, offset=step))
        tokens = torch.stack(tokens, 1)
        is_output = torch.arange(1, 10, device=device) < length[:, None]
        counts = torch.zeros(COUNT, VOCABULARY, dtype=torch.int32, device=device)
        counts.scatter_add_(1, text[:, 1:].clamp(min=0), is_output.int())
        probs = torch.stack(probs, 1) if draft == "sampled" else None
        ids, accepted = verify_draft(
            target[tokens],
            tokens[:, 1:],
            probs,
            token_counts=counts,
            seed=0,
            offset=step,
            **options,
        )
        assert accepted.unique().numel() > 1 or draft == "fixed"
        text.scatter_(1, length[:, None] + torch.arange(3, device=device), ids)
        length += accepted + 1

    every = torch.tensor([*product(range(VOCABULARY), repeat=3)], device=device)
    chance, previous = 1, torch.zeros_like(every[:, 0])
    for position, token in enumerate(every.T):
        counts = (every[:, :position, None] == torch.arange(VOCABULARY, device=device)).sum(1)
        step = reference.sampling_distribution(target[previous], token_counts=counts, **options)
        chance, previous = chance * step.gather(1, token[:, None])[:, 0], token
    assert fits((text[:, 1] * VOCABULARY + text[:, 2]) * VOCABULARY + text[:, 3], chance)


@pytest.mark.one_cpu_backend
def test_drafts_are_kept_as_often_as_is_possible(device):
    logits = torch.randn(2, 300, device=device)
    q = (logits[0] + torch.randn(300, device=device)).softmax(-1)
    drafts = spotweld.sample(q.log().expand(COUNT // 2, 1, -1), seed=1, offset=0)
    many = logits.expand(len(drafts), -1, -1), drafts, q.expand(len(drafts), 1, -1)
    ids, accepted = verify_draft(*many, top_p=0.9, seed=1, offset=0)
    p = reference.sampling_distribution(logits, top_p=0.9)
    overlap = torch.minimum(p[0], q).sum()
    assert fits(accepted, torch.stack([1 - overlap, overlap]))
    assert fits(ids[:, 0], p[0])
    assert fits(ids[accepted == 1, 1], p[1])


def certain_of(*tokens, device):
    return 9 * torch.nn.functional.one_hot(torch.tensor(tokens, device=device), 40).float()


@pytest.mark.parametrize("with_probs", [True, False])
def test_greedy_sequences_and_padding(with_probs, device):
    drafts = [[4, 5, 6], [4, 9, 6], [9, 5, 6], [4, -1, 6], [-1, -1, -1]]
    drafts = torch.tensor(drafts, dtype=torch.int32, device=device)
    logits = certain_of(4, 5, 6, 7, device=device).repeat(5, 1, 1)
    logits[3, 2:] = logits[1, 2:] = math.nan  # These are never reached.
    probs = torch.full((5, 3, 40), 1e-9, device=device) if with_probs else None
    ids, accepted = verify_draft(logits, drafts, probs, temperature=0)
    assert accepted.tolist() == [3, 1, 0, 1, 0]
    assert ids.tolist() == [[4, 5, 6, 7], *[[4, 5, -1, -1], [4, -1, -1, -1]] * 2]


def test_penalties_count_the_earlier_drafts(device):
    logits = torch.tensor([3.5, 1, 0], device=device).expand(1, 5, 3)
    counts = torch.tensor([1, 0, 0], dtype=torch.int32, device=device)
    drafts = torch.zeros(1, 4, dtype=torch.int64, device=device)
    ids, _ = verify_draft(logits, drafts, temperature=0, token_counts=counts, frequency_penalty=1)
    assert ids.tolist() == [[0, 0, 1, -1, -1]]


def test_a_mask_and_a_bias_for_each_position(device):
    wanted = certain_of([1, 2, 3], [4, 5, 6], device=device)
    logits, drafts = torch.randn(2, 3, 40, device=device), wanted.argmax(-1)
    for options in (
        {"token_mask": spotweld.pack_token_mask(wanted > 0)},
        {"logit_bias": 9 * wanted},
    ):
        assert torch.equal(verify_draft(logits, drafts[:, :2], **options)[0], drafts)


@pytest.mark.parametrize("value", [0, -1, 1, math.inf])
def test_wrong_draft_probs_never_give_a_banned_token(value, device):
    logits = torch.tensor([0, -math.inf, 0], device=device).expand(200, 2, 3)
    drafts = torch.ones(200, 1, dtype=torch.int64, device=device)
    ids, _ = verify_draft(logits, drafts, torch.full((200, 1, 3), value, device=device).float())
    assert ids.unique(dim=0).tolist() == [[0, -1], [2, -1]]


def test_a_sequence_does_not_depend_on_its_batch(device):
    call = calls.verify_call(20, torch.bfloat16, device, 9000)
    whole = verify_draft(**call)
    for rows in (slice(0, 1), slice(7, 12)):
        assert_same_bits(verify_draft(**take_rows(call, rows)), [part[rows] for part in whole])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("draft_ids", 40, "draft_ids must be at least -1 and below 40, got 40"),
        ("draft_ids", -2, "draft_ids must be at least -1 and below 40, got -2"),
        ("logits", math.nan, "logits must be free of NaN, got one in row 1"),
        ("draft_probs", math.nan, "draft_probs must be free of NaN, got one in row 1"),
    ],
)
def test_a_bad_value_in_a_tensor(name, value, message, device):
    probs = certain_of([1, 2, 3], [4, 5, 6], device=device) / 9
    call = {
        "logits": probs.log(),
        "draft_ids": probs.argmax(-1)[:, :2],
        "draft_probs": probs[:, :2],
    }
    call[name][1, 1] = value
    with raises_fault(f"^verify_draft: {message}"):
        verify_draft(**call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"logits": torch.zeros(2, 40)},
            r"logits shape must be \[batch, drafts \+ 1, vocabulary\]",
        ),
        ({"logits": torch.zeros(2, 0, 40)}, "logits rows for each sequence must be from 1 to 1025"),
        ({"draft_ids": torch.zeros(2, 3).long()}, r"draft_ids shape must be \[2, 2\]"),
        ({"draft_ids": torch.zeros(2, 2)}, "draft_ids dtype must be int32 or int64"),
        ({"draft_probs": torch.zeros(2, 3, 40)}, r"draft_probs shape must be \[2, 2, 40\]"),
        ({"top_p": torch.ones(2, 3)}, r"top_p shape must be \[2\]"),
        ({"token_counts": torch.zeros(2, 3, 40).int()}, r"token_counts shape must be \[2, 40\]"),
    ],
)
def test_bad_arguments(change, message):
    call = {"logits": torch.zeros(2, 3, 40), "draft_ids": torch.zeros(2, 2).long()}
    with pytest.raises(ValueError, match=f"^verify_draft: {message}"):
        verify_draft(**call | change)
