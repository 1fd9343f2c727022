"""spotweld.compat.flashinfer.sampling. Its paths and signatures are tested with the others."""

import math

import pytest
import torch

import spotweld
from draws import fits
from helpers import (
    DTYPES,
    FP32_ROUNDOFF,
    assert_rounded_once,
    assert_same_bits,
    raises_fault,
    short_name,
)
from spotweld import reference
from spotweld.compat import flashinfer

CASES = [
    ("sampling_from_logits", {}),
    ("top_k_top_p_sampling_from_logits", {"top_k": 40, "top_p": 0.8}),
    ("sampling_from_probs", {}),
    ("top_k_sampling_from_probs", {"top_k": 20}),
    ("top_k_sampling_from_probs", {"top_k": 300}),
    ("top_p_sampling_from_probs", {"top_p": 0.6}),
    ("min_p_sampling_from_probs", {"min_p": 0.05}),
    ("top_k_top_p_sampling_from_probs", {"top_k": 40, "top_p": 0.8}),
]
every_sampler = pytest.mark.parametrize(("name", "filters"), CASES, ids=str)


def input_for(name, logits):
    return logits.softmax(-1) if name.endswith("probs") else logits


@every_sampler
def test_distribution(name, filters, device):
    row = (2 * torch.randn(700)).to(device)
    ids = getattr(flashinfer, name)(input_for(name, row).expand(30_000, -1), *filters.values())
    assert ids.dtype == torch.int32
    assert fits(ids, reference.sampling_distribution(row, **filters))


@every_sampler
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_the_row_and_its_filters(name, filters, dtype, device):
    sampler, x = getattr(flashinfer, name), input_for(name, torch.randn(3, 500, device=device))
    rows = [
        torch.tensor([value, 1, value * 2 if value > 1 else value / 2], device=device)
        for value in filters.values()
    ]
    indices = torch.randint(3, (200,), dtype=dtype, device=device)
    ids = sampler(x, *rows, indices, seed=3, offset=4)
    assert ids.dtype == dtype
    expected = sampler(x[indices], *(values[indices] for values in rows), seed=3, offset=4)
    assert ids.tolist() == expected.tolist()


def test_an_index_out_of_range(device):
    probs = torch.tensor([[0, 1.0]], device=device)
    for index, return_valid in [(1, False), (-1, True), (2**40, True)]:
        indices = torch.tensor([0, index], device=device)
        with raises_fault(f"indices must be at least 0 and below 1, got {index}"):
            flashinfer.sampling_from_probs(probs, indices, return_valid=return_valid)


@pytest.mark.parametrize("name", [name for name, filters in CASES if len(filters) == 2])
@pytest.mark.parametrize(("order", "kept"), [("top_k_first", [3]), ("joint", [2, 3])])
def test_the_two_orders(name, order, kept, device):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4], device=device).log().expand(500, -1)
    ids = getattr(flashinfer, name)(input_for(name, logits), 2, 0.5, filter_apply_order=order)
    assert ids.unique().tolist() == kept


@pytest.mark.parametrize("scale", [1.0, 2.0**-130, 2.0**40])
def test_probabilities_are_exact_at_an_edge(scale, device):
    probs = scale * torch.tensor([0.125, 0.5, 0.25, 0.125, 0, -1], device=device).expand(999, -1)
    for sampler, value, kept in [
        (flashinfer.top_p_sampling_from_probs, 0.5, [1]),
        (flashinfer.top_p_sampling_from_probs, 0.75, [1, 2]),
        (flashinfer.top_p_sampling_from_probs, 0.7501, [0, 1, 2, 3]),
        (flashinfer.min_p_sampling_from_probs, 0.5, [1, 2]),
        (flashinfer.top_k_sampling_from_probs, 5, [0, 1, 2, 3]),
    ]:
        assert sampler(probs, value).unique().tolist() == kept


def test_rows_with_nothing_to_draw(device):
    probs = torch.tensor([[0, 1, 0], [0, 0, 0], [0, 1, math.nan], [1, 1, math.inf]], device=device)
    ids, valid = flashinfer.top_p_sampling_from_probs(probs, 0.9, return_valid=True)
    assert (ids.tolist(), valid.tolist()) == ([1, 0, 0, 2], [True, False, False, True])
    with pytest.raises(ValueError, match=r"^top_p_sampling_from_probs: probs must be free of NaN"):
        flashinfer.top_p_sampling_from_probs(probs, 0.9, check_nan=True)


def test_one_seed_gives_each_row_a_draw_of_its_own(default_device):
    logits = torch.zeros(50, 1000, device=default_device)
    expected = spotweld.sample(logits, seed=5, offset=5).int()
    five = torch.tensor([5], device=default_device)
    for key in (5, five, five.view(torch.uint64)):
        assert torch.equal(flashinfer.sampling_from_logits(logits, seed=key, offset=key), expected)


def test_rows_with_equal_seeds_draw_alike(default_device):
    logits = torch.zeros(1, 999, device=default_device)
    seeds, indices = torch.tensor([[3, 4, 3], [0, 0, 0]], device=default_device)
    ids = flashinfer.sampling_from_logits(logits, indices, seed=seeds, offset=0)
    assert torch.equal(ids, spotweld.sample(logits.expand(3, -1), seed=seeds, offset=0))
    assert ids[0] == ids[2]


def test_a_row_s_own_seed_goes_with_it(device):
    logits = 0.1 * torch.randn(4, 32000, device=device)
    seeds, order = torch.tensor([[1, 2, 3, 4], [2, 0, 3, 1]], device=device)
    ids = flashinfer.sampling_from_logits(logits, seed=seeds, offset=7)
    assert torch.equal(ids, spotweld.sample(logits, seed=seeds, offset=7).int())
    moved = flashinfer.sampling_from_logits(logits[order], seed=seeds[order], offset=7)
    assert torch.equal(moved, ids[order])


def test_it_compiles(default_device):
    torch.compiler.reset()
    function = flashinfer.top_k_top_p_sampling_from_probs
    probs, keywords = torch.rand(9, 99, device=default_device), {"seed": 1, "offset": 2}
    ids = torch.compile(function, fullgraph=True)(probs, 9, 0.5, **keywords)
    assert torch.equal(ids, function(probs, 9, 0.5, **keywords))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4), 1, 0.5), "probs rank must be 2"),
        ((torch.ones(2, 4), 1, 1.5), "top_p must be from 0 to 1"),
        ((torch.ones(2, 4), 1, 0.5, torch.zeros(3)), "indices dtype"),
        ((torch.ones(2, 4), 1, 0.5, None, "top_p_first"), "filter_apply_order must be"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=f"^top_k_top_p_sampling_from_probs: {message}"):
        flashinfer.top_k_top_p_sampling_from_probs(*arguments)


@pytest.mark.parametrize(("given", "missing"), [("seed", "offset"), ("offset", "seed")])
def test_half_a_key_is_refused(given, missing):
    with pytest.raises(ValueError, match=f"^sampling_from_logits: {missing} must be given with"):
        flashinfer.sampling_from_logits(torch.zeros(2, 9), **{given: 42})


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int16, torch.bool], ids=str)
@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_a_filter_s_tensor_may_have_any_real_dtype(name, dtype, default_device):
    sampler = getattr(flashinfer, f"{name}_sampling_from_probs")
    probs, key = torch.rand(9, 99, device=default_device), {"seed": 1, "offset": 2}
    values = torch.arange(9, dtype=torch.int32, device=default_device) % 2
    expected = sampler(probs, values if name == "top_k" else values.float(), **key)
    assert torch.equal(sampler(probs, values.to(dtype), **key), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_the_filters_and_softmax(dtype, device):
    logits = (3 * torch.randn(4, 3001)).to(device, dtype)
    k = torch.tensor([1, 20, 700, 5000], device=device)
    p = torch.tensor([0.1, 0.5, 0.9, 1], dtype=torch.float64, device=device)
    masked = reference.process_logits(logits, top_k=k).to(dtype)
    assert_same_bits(flashinfer.top_k_mask_logits(logits, k), masked)
    assert_same_bits(flashinfer.softmax(logits), spotweld.sampling_distribution(logits))
    expected = spotweld.sampling_distribution(logits, temperature=p.float())
    assert_same_bits(flashinfer.softmax(logits, p), expected)

    probs = logits.softmax(-1)
    for result, result_dtype, filters in [
        (flashinfer.top_k_renorm_probs(probs, k), dtype, {"top_k": k}),
        (flashinfer.top_p_renorm_probs(probs, p), torch.float32, {"top_p": p}),
    ]:
        exact = reference.sampling_distribution(probs.double().log(), **filters)
        assert result.dtype == result_dtype
        assert_rounded_once(result, exact, 4 * FP32_ROUNDOFF * exact)


@pytest.mark.parametrize("scale", [1.0, 2.0**-130, 2.0**40])
def test_renormalizing_is_exact_at_an_edge(scale, device):
    probs = scale * torch.tensor([[0.125, 0.5, 0.25, 0.125, 0, -1]], device=device)
    for top_p, kept in [(0.5, [1]), (0.75, [1, 2]), (0.7501, [0, 1, 2, 3])]:
        assert flashinfer.top_p_renorm_probs(probs, top_p).nonzero()[:, 1].tolist() == kept


def test_chain_speculative_sampling_has_the_distribution_of_the_target(device):
    target, draft = torch.randn(2, 2, 50).softmax(-1).to(device)
    drafts = flashinfer.sampling_from_probs(draft[0].expand(20_000, -1))[:, None]
    ids, passed, kept = flashinfer.chain_speculative_sampling(
        draft[:1].expand(20_000, 1, -1), drafts, target.expand(20_000, 2, -1)
    )
    assert ids.dtype == passed.dtype == kept.dtype == torch.int32
    assert fits(ids[:, 0], target[0])
    assert fits(ids[kept == 1, 1], target[1])
    overlap = torch.minimum(target[0], draft[0]).sum()
    assert fits(kept, torch.stack([1 - overlap, overlap]))


@pytest.mark.parametrize("name", ["accepted_token_num", "emitted_draft_token_num"])
@pytest.mark.parametrize(
    ("count", "message"),
    [(3, "must be a tensor, got int"), (torch.zeros(2, 1), r"shape must be \[2\], got \[2, 1\]")],
)
def test_chain_speculative_sampling_checks_its_two_counts(name, count, message):
    probs, drafts = torch.ones(2, 2, 9), torch.zeros(2, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match=f"maybe_output_{name} {message}"):
        flashinfer.chain_speculative_sampling(
            probs[:, :1], drafts, probs, **{f"maybe_output_{name}": count}
        )


def test_chain_speculative_sampling_adds_to_its_two_counts(device):
    one_hot = torch.eye(9, device=device)
    drafts = torch.tensor([[1, 2, 3], [1, 8, 3]], dtype=torch.int32, device=device)
    passed, kept = torch.full((2, 2), 10, dtype=torch.int32, device=device)
    result = flashinfer.chain_speculative_sampling(
        one_hot[drafts], drafts, one_hot[1:5].expand(2, -1, -1), passed, kept
    )
    assert result[0].tolist() == [[1, 2, 3, 4], [1, 2, -1, -1]]
    assert (result[1] is passed, result[2] is kept) == (True, True)
    assert (passed.tolist(), kept.tolist()) == ([13, 12], [13, 11])
