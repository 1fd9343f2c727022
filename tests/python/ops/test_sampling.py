"""The sampler's distribution: its rules, and every route that a row can take through a kernel."""

import math
from functools import partial

import pytest
import torch
import transformers

import spotweld
from draws import assert_exact_draws, fits, philox
from helpers import DTYPES, assert_same_bits, offset, short_name, spread
from sampler_calls import check_info, mixed_options
from spotweld import reference
from spotweld._core import native

INF, NAN = math.inf, math.nan
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.8},
    {"top_p": 0.15, "temperature": 3.0},
    {"min_p": 0.1},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 300, "top_p": 0.7, "temperature": 2.0},
    {"top_k": 30, "top_p": 0.95, "min_p": 0.2, "temperature": 1.5},
    {"top_p": 0.9, "min_p": 0.02},
]


def draw_many(row, count, **filters):
    return spotweld.sample(row.expand(count, -1), seed=1, offset=0, **filters)


def support(row, count=2000, **filters):
    return draw_many(row, count, **filters).unique().tolist()


def test_philox_gives_the_published_vectors():
    for arguments, words in [
        ((0, 0, 0, 0), 0xE169C58D_6627E8D5),
        ((-1, -1, 0xFFFFFFFF, 0xFFFFFFFF), 0x41C83B0E_408F276D),
    ]:
        assert philox(*torch.tensor(arguments)).item() == pytest.approx(words / 2**64, rel=1e-15)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.one_cpu_backend
def test_draws_fit_the_distribution(filters, dtype, device):
    row = (2 * torch.randn(600)).to(device, dtype)
    assert fits(draw_many(row, 40_000, **filters), reference.sampling_distribution(row, **filters))


@pytest.mark.parametrize("filters", [{"top_p": 0.9}, {"top_k": 100, "top_p": 0.9}], ids=str)
@pytest.mark.one_cpu_backend
def test_the_fit_would_notice_a_nucleus_that_is_off_by_one(filters, device):
    row = (2 * torch.randn(600)).to(device)
    ids = draw_many(row, 100_000, **filters)
    size = int(reference.sampling_distribution(row, **filters).count_nonzero())
    verdicts = [
        fits(ids, reference.sampling_distribution(row, top_k=size + change))
        for change in (-1, 0, 1)
    ]
    assert verdicts == [False, True, False]


@pytest.mark.parametrize("filters", [{"top_p": 0.9}, {"top_k": 50}, {"top_k": 5000}], ids=str)
def test_draws_from_a_real_vocabulary_fit(filters, default_device):
    row = (3 * torch.randn(151936)).to(default_device, torch.bfloat16)
    count = 4000 if default_device.type == "cpu" else 100_000
    assert fits(draw_many(row, count, **filters), reference.sampling_distribution(row, **filters))


SHAPES = {
    "peaked": lambda x: 4 * x,
    "flat": lambda x: 0.01 * x + 20,
    "negative": lambda x: x - 300,
    "few levels": lambda x: x.round() * x.sign(),  # With zeros of both signs.
    "descending": lambda x: x.sort(descending=True).values,
    "ascending": lambda x: x.sort().values,
    "mostly masked": lambda x: x.masked_fill(
        (torch.rand_like(x) > 0.002) & (x < x.amax(-1, keepdim=True)), -INF
    ),
    "half masked": lambda x: x.masked_fill(torch.rand_like(x) > 0.5, -60000),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_every_draw_is_the_one_that_its_key_gives(shape, dtype, device):
    sizes = [(300, 5), (300, 257), (100, 4099), (12, 32000)]
    if device.type == "cuda":
        sizes += [(100, 50257), (100, 151936), (40, 262208), (40, 2**20)]
    for rows, width in sizes:
        logits = SHAPES[shape](torch.randn(rows, width, device=device)).to(dtype)
        options = mixed_options(rows, width, device)
        certain = assert_exact_draws(spotweld.sample(logits, **options), logits, **options)
        assert certain > 0.5


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_one_small_k_for_all_rows_draws_as_a_k_for_each_does(shape, dtype, gpu):
    """With a number for k, rows are only streamed, and one with too many ties is read again."""
    for rows, width in [(1, 151936), (16, 50257), (64, 32000), (300, 4099)]:
        logits = SHAPES[shape](torch.randn(rows, width, device=gpu)).to(dtype)
        for k in (1, 50, 128):
            draw = partial(spotweld.sample, logits, top_p=0.9, seed=k, offset=0)
            assert torch.equal(draw(top_k=k), draw(top_k=torch.full((rows,), k, device=gpu)))


@pytest.mark.parametrize("width", [151936, 2**20])
def test_the_widest_rows(width, default_device):
    logits = 3 * torch.randn(4, width, device=default_device)
    filters = {"top_k": torch.tensor([0, 0, 40, 100_000], device=default_device)}
    filters["top_p"] = torch.tensor([1, 0.9, 0.9, 0.9], device=default_device)
    assert (
        assert_exact_draws(
            spotweld.sample(logits, seed=5, offset=0, **filters), logits, 5, **filters
        )
        > 0
    )


def test_the_largest_vocabulary(default_device):
    logits = torch.zeros(2**24, dtype=torch.bfloat16, device=default_device)
    logits[[3, 2**23, 2**24 - 1]] = 1
    logits = logits.expand(24, -1)
    assert spotweld.sample(logits, top_k=2, seed=0, offset=0).unique().tolist() == [
        3,
        2**23,
        2**24 - 1,
    ]
    assert 0.3 < spotweld.sample(logits, seed=0, offset=0).double().mean() / 2**24 < 0.7


@pytest.mark.parametrize("width", [32000, 50257, 151936, 400_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.cuda
def test_the_split_over_blocks_changes_no_token(width, dtype):
    logits = torch.randn(300, width, device="cuda").to(dtype)
    options = mixed_options(300, width, "cuda")
    whole = spotweld.sample_with_info(logits, **options)
    for rows in [slice(i, i + count) for i, count in enumerate([1] * 20 + [5, 16, 30, 64])]:
        part = spotweld.sample_with_info(logits[rows], **{k: v[rows] for k, v in options.items()})
        assert_same_bits(part, [tensor[rows] for tensor in whole])
    for layout in (offset, spread):
        assert_same_bits(spotweld.sample_with_info(layout(logits), **options), whole)
    before = native.export("cuda_backend")(0)
    native.export("limit_backend")("portable")
    try:
        assert_same_bits(spotweld.sample_with_info(logits, **options), whole)
    finally:
        native.export("limit_backend")(before)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_support_is_that_of_transformers(filters, device):
    row = torch.randn(400).to(device)
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = row[None].double()
    for name, warper in warpers.items():
        scores = warper(filters[name])(None, scores) if name in filters else scores
    chance = scores[0].softmax(-1)
    assert torch.allclose(reference.sampling_distribution(row, **filters), chance)
    drawn = set(support(row, 30_000, **filters))
    assert set((chance > 5e-4).nonzero()[:, 0].tolist()) <= drawn
    assert drawn <= set(chance.nonzero()[:, 0].tolist())


@pytest.mark.parametrize("filters", [{"top_k": 5}, {"top_k": 1000}, {"top_p": 0.3}], ids=str)
@pytest.mark.one_cpu_backend
def test_thousands_of_ties_are_all_kept(filters, device):
    row = torch.randn(20_000).clamp(max=2).bfloat16() - 8
    ties = torch.randperm(20_000)[:3003]
    row[ties] = 1.0
    row[ties[:3]] = 2.0
    chance = reference.sampling_distribution(row, **filters)
    assert chance.count_nonzero() == 3003
    assert fits(draw_many(row.to(device), 6000, **filters), chance)


def test_the_edges_of_the_filters(device):
    def of(*values):
        return torch.tensor(values, device=device)

    assert support(of(0.1, 0.2, 0.3, 0.4).log(), top_k=2, top_p=0.5) == [3]
    assert support(of(0.1, 0.2, 0.3, 0.4).log(), top_p=0.75, min_p=0.6) == [2, 3]
    assert support(of(0.1, 0.2, 0.3, 0.4).log(), top_p=0.5, min_p=0.6) == [2, 3]
    assert support(of(1.0, 2, 2, 3, 0), top_k=2) == [1, 2, 3]
    assert support(of(1.0, 2, 2, 3, 0), top_k=3) == [1, 2, 3]
    assert support(of(1.0, 2, 2, 3, 0), top_p=0.6) == [1, 2, 3]
    assert support(of(0.0, -0.0, -1e-40, 1), top_k=2) == [0, 1, 3]
    for only_largest in ({"top_p": 0.0}, {"top_p": 1e-30}, {"top_k": 1}, {"min_p": 1.0}):
        assert support(of(1.0, 3, 2.999, 3), **only_largest) == [1, 3]
    for off in (0, -1, 3, 4, 2**40):
        assert support(of(1.0, 2, 3), top_k=off) == [0, 1, 2]
    assert support(of(-900.0, 900, -INF), temperature=INF) == [0, 1]


@pytest.mark.parametrize("width", [9, 50257])
@pytest.mark.parametrize("temperature", [0, 9e-6])
def test_greedy_takes_the_first_of_the_largest(width, temperature, device):
    logits = torch.randn(20, width, device=device).bfloat16()
    logits[10:] = logits[10:].clamp(max=1)
    ids = spotweld.sample(logits, temperature=temperature, top_k=40, top_p=0.5, min_p=0.1)
    assert torch.equal(ids, (logits == logits.amax(-1, keepdim=True)).byte().argmax(-1))


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_one_token_among_minus_infinity(dtype, device):
    row = torch.full((128256,), -INF, dtype=dtype, device=device)
    row[-1] = -5
    for filters in ({"top_k": 50}, {"top_k": 5000}, {"top_p": 0.9}, {}):
        assert support(row, 20, **filters) == [128255]


@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_k": 500, "top_p": 0.9}], ids=str)
def test_rows_that_cannot_be_drawn_from(filters, device):
    clean = torch.randn(7, 32000, device=device)
    logits = clean.clone()
    logits[1], logits[2], logits[3, 777], logits[5, 31999] = NAN, -INF, INF, -NAN
    ids, logprob, valid = spotweld.sample_with_info(logits, seed=3, offset=0, **filters)
    assert valid.tolist() == [True, False, False, True, True, False, True]
    assert ids[[1, 2, 3, 5]].tolist() == [0, 0, 777, 0]
    assert torch.equal(logprob.isnan(), ~valid)
    assert logprob[3] == 0
    assert torch.equal(
        ids[[0, 4, 6]], spotweld.sample(clean, seed=3, offset=0, **filters)[[0, 4, 6]]
    )


def test_infinite_logits_share_all_the_mass(device):
    row = torch.tensor([3e38, INF, 0, INF, -INF], device=device)
    for filters in FILTERS:
        assert fits(draw_many(row, 1000, **filters), torch.tensor([0, 0.5, 0, 0.5, 0]))


@pytest.mark.parametrize("width", [111, 32000, 32001])
def test_equal_huge_negative_logits_are_uniform(width, default_device):
    row = torch.full((width,), -1e30, device=default_device)
    assert fits(draw_many(row, 100_000, top_p=0.9), torch.full((width,), 1 / width))


def test_logprob_is_of_the_raw_logits(device):
    logits = 5 * torch.randn(64, 9000, device=device)
    logits[0, 0] = 60
    options = mixed_options(64, 9000, device)
    info = spotweld.sample_with_info(logits, **options)
    check_info(info, logits, **options)
    assert torch.equal(info.ids, spotweld.sample(logits, **options))


def test_subnormals_flushed_to_zero():
    row = torch.tensor([0.0, 0.0, -1.0, -0.0])
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot")
    try:
        assert support(row, top_p=0.5) == support(row, top_k=2) == [0, 1, 3]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.cuda
def test_many_calls_back_to_back_and_on_two_streams():
    logits = torch.randn(256, 151936, dtype=torch.bfloat16, device="cuda")
    options = mixed_options(256, 151936, "cuda")
    expected = spotweld.sample(logits, **options)
    assert (
        torch.stack([spotweld.sample(logits, **options) for _ in range(10_000)]) == expected
    ).all()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for call in range(2000):
        with torch.cuda.stream(streams[call % 2]):
            results.append(spotweld.sample(logits, **options))
    torch.cuda.synchronize()
    assert (torch.stack(results) == expected).all()
