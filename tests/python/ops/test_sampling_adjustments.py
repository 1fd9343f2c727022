"""The sampler's masks, bias and penalties, its top log-probabilities, and its distribution."""

import math

import pytest
import torch
import transformers

import sampler_calls as calls
import spotweld
from arguments import take_rows
from draws import fits
from helpers import DTYPES, assert_same_bits, raises_fault, short_name
from spotweld import pack_token_mask, reference

INF, NAN = math.inf, math.nan
SHAPES = {
    "peaked": lambda x: x,
    "flat": lambda x: 0.003 * x + 20,
    "few levels": lambda x: (x / 3).round() * x.sign(),  # With zeros of both signs.
    "descending": lambda x: x.sort(descending=True).values,
}


def sizes_on(device):
    """Rows and widths. On a GPU they reach every cluster size, and both kinds of slice."""
    sizes = [(30, 1), (60, 5), (60, 257), (30, 4099), (6, 32000)]
    if device.type == "cuda":
        sizes += [(70, 32000), (30, 50257), (1, 151936), (16, 151936), (5, 262208), (5, 400_001)]
    return sizes


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_an_adjusted_draw_is_the_plain_draw_from_the_adjusted_logits(dtype, device):
    for rows, width in sizes_on(device):
        call = calls.draw_call(rows, dtype, device, width)
        plain = {name: call.pop(name) for name in (*calls.FILTERS, "seed", "offset")}
        adjusted = reference.adjust_logits(**call)
        assert_same_bits(spotweld.process_logits(**call), adjusted)
        assert_same_bits(spotweld.sample(**call, **plain), spotweld.sample(adjusted, **plain))


@pytest.mark.parametrize(
    "names",
    [
        "logit_bias",
        "token_mask",
        "prompt_mask repetition_penalty",
        "token_counts repetition_penalty",
        "token_counts presence_penalty",
        "token_counts frequency_penalty",
    ],
)
def test_each_adjustment_alone_and_shared_by_all_rows(names, device):
    logits = torch.randn(2, 3, 333, device=device)
    every = calls.adjustments(1, 333, torch.float16, device)
    options = {name: every[name][0] for name in names.split()}
    expected = reference.adjust_logits(logits, **options)
    assert not torch.equal(expected, logits)
    assert_same_bits(spotweld.process_logits(logits, **options), expected)
    key = {"seed": 1, "offset": 2}
    assert_same_bits(spotweld.sample(logits, **options, **key), spotweld.sample(expected, **key))


def test_values_worked_out_by_hand(device):
    def of(*values):
        return torch.tensor(values, device=device)

    processed = spotweld.process_logits(
        of(4.0, -4, 4, -4, 4, 4, NAN, 4),
        logit_bias=of(0.0, 0, 0, 0, -6, 0, INF, -INF),
        token_mask=of(0b10111111).int(),
        token_counts=of(0, 0, 1, 3, 1, -2, 0, 0).int(),
        prompt_mask=of(0b00000111).int(),
        repetition_penalty=2,
        presence_penalty=0.25,
        frequency_penalty=1,
        temperature=0.5,
    )
    assert processed.tolist() == [4, -16, 1.5, -22.5, -10.5, 8, -INF, -INF]


def test_the_layout_of_a_mask():
    flags = torch.zeros(2, 70, dtype=torch.bool)
    flags[0, [0, 31, 33]] = flags[1] = True
    assert pack_token_mask(flags).tolist() == [[1 - 2**31, 2, 0], [-1, -1, 63]]
    with pytest.raises(ValueError, match=r"^pack_token_mask: flags dtype must be bool"):
        pack_token_mask(flags.int())


def test_the_scores_are_those_of_transformers(device):
    logits, history = 3 * torch.randn(4, 500), torch.randint(500, (4, 200))
    expected = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(50),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.02),
        ]
    )(history, logits)
    counts = torch.nn.functional.one_hot(history, 500).sum(1, dtype=torch.int32).to(device)
    options = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.02}
    scores = spotweld.process_logits(
        logits.to(device), token_counts=counts, repetition_penalty=1.3, **options
    )
    assert_same_bits(scores, expected)


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"top_k": 40, "min_p": 0.05}], ids=str)
@pytest.mark.one_cpu_backend
def test_adjusted_draws_fit_the_distribution(filters, device):
    row = 2 * torch.randn(600, device=device)
    options = {k: v[0] for k, v in calls.adjustments(1, 600, torch.float32, device).items()}
    ids = spotweld.sample(row.expand(30_000, -1), seed=1, offset=0, **options, **filters)
    assert fits(ids, reference.sampling_distribution(row, **options, **filters))
    assert not fits(ids, reference.sampling_distribution(row, **filters))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_name)
def test_the_distribution_and_the_top_tokens(shape, dtype, device):
    for rows, width in sizes_on(device):
        call = calls.draw_call(rows, dtype, device, width, top_logprobs=64 if width < 300 else 20)
        call["logits"] = SHAPES[shape](call["logits"])
        if shape != "peaked":
            del call["logit_bias"]  # It would break the ties.
        info = spotweld.sample_with_info(**call)
        calls.check_info(info, **call)
        del call["top_logprobs"]
        assert_same_bits(spotweld.sample_with_info(**call), info[:3])
        call = calls.without_key(call)
        probs = spotweld.sampling_distribution(**call)
        calls.check_distribution(probs, **call)
        assert (probs.gather(-1, info.ids[:, None]) > 0).all()


def test_top_logprobs_change_nothing_else(device):
    logits, options = torch.randn(40, 5000, device=device), calls.mixed_options(40, 5000, device)
    ids, logprob, valid = spotweld.sample_with_info(logits, **options)
    info = spotweld.sample_with_info(logits, top_logprobs=1, **options)
    assert_same_bits(info[:4], (ids, logprob, valid, logits.argmax(-1, keepdim=True)))


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.5}, {"top_k": 2, "min_p": 0.1}], ids=str)
def test_extreme_values(filters, device):
    rows = [[3e38, INF, 0, INF], [-INF, -3e38, -INF, -3e38], [-3e38, 3e38, 0, 3e38]]
    logits = torch.tensor(rows, device=device)
    assert spotweld.sampling_distribution(logits, **filters).tolist() == [[0, 0.5, 0, 0.5]] * 3
    info = spotweld.sample_with_info(logits, top_logprobs=3, **filters)
    assert info.top_ids.tolist() == [[1, 3, 0], [1, 3, -1], [1, 3, 2]]
    hot = spotweld.sampling_distribution(logits[2] / 1e30, temperature=INF, top_p=0.6)
    assert hot.tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
def test_a_16_bit_output_is_rounded_once(dtype, device):
    call = calls.distribution_call(5, dtype, device, 1001)
    for function in (spotweld.sampling_distribution, spotweld.process_logits):
        out = torch.empty_like(call["logits"])
        assert_same_bits(function(**call, out=out), function(**call).to(dtype))


@pytest.mark.parametrize("width", [9000, 151936])
def test_a_row_does_not_depend_on_its_batch(width, default_device):
    count = 70 if default_device.type == "cuda" else 4
    call = calls.draw_call(count, torch.bfloat16, default_device, width)

    def run(call):
        info = spotweld.sample_with_info(**call, top_logprobs=5)
        return (*info, spotweld.sampling_distribution(**calls.without_key(call)))

    whole = run(call)
    for rows in (slice(0, 1), slice(1, 4), slice(2, 18)):
        assert_same_bits(run(take_rows(call, rows)), [part[rows] for part in whole])


def test_a_graph_reads_every_tensor_at_replay(gpu):
    call, later = (calls.draw_call(4, torch.bfloat16, gpu, 151936) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        info = spotweld.sample_with_info(**call, top_logprobs=3)
        probs = spotweld.sampling_distribution(**calls.without_key(call))
    for name, tensor in later.items():
        call[name].copy_(tensor)
    graph.replay()
    assert_same_bits(info, spotweld.sample_with_info(**later, top_logprobs=3))
    assert_same_bits(probs, spotweld.sampling_distribution(**calls.without_key(later)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("token_mask", 0, "logits must be above -inf for some token that token_mask and"),
        ("logit_bias", -INF, "logits must be above -inf for some token that token_mask and"),
        ("logit_bias", NAN, r"logits \+ logit_bias must be free of NaN"),
        ("repetition_penalty", 0, "repetition_penalty must be finite and above 0"),
        ("repetition_penalty", INF, "repetition_penalty must be finite and above 0"),
        ("presence_penalty", NAN, "presence_penalty must be finite"),
        ("frequency_penalty", -INF, "frequency_penalty must be finite"),
        ("top_p", 2, "top_p must be from 0 to 1"),
    ],
)
def test_a_bad_value_in_a_tensor(name, value, message, device):
    call = calls.draw_call(3, torch.float32, device, 9000)
    good = spotweld.sample_with_info(**call, top_logprobs=2)
    call[name][1] = value
    with raises_fault(f"^sample: {message}.* in row 1"):
        spotweld.sample(**call)
    out = torch.ones_like(call["logits"])
    with raises_fault(f"^sampling_distribution: {message}.* in row 1"):
        spotweld.sampling_distribution(**calls.without_key(call), out=out)
    assert not out[1].any()
    info = spotweld.sample_with_info(**call, top_logprobs=2)
    assert (info.ids[1], info.logprob[1].isnan(), info.valid[1]) == (0, True, False)
    assert_same_bits([part[::2] for part in info], [part[::2] for part in good])


def test_a_row_with_nan_has_no_top_tokens(device):
    info = spotweld.sample_with_info(torch.tensor([1, NAN, 2], device=device), top_logprobs=2)
    assert info.top_ids.tolist() == [-1, -1]
    assert info.top_logprobs.isnan().all()


COUNTS = torch.zeros(2, 40, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 1.1}, "repetition_penalty must be 1 without token_counts or"),
        ({"presence_penalty": torch.ones(2)}, "presence_penalty must be 0 without token_counts"),
        ({"frequency_penalty": 1, "prompt_mask": COUNTS[:, :2]}, "frequency_penalty must be 0"),
        ({"repetition_penalty": 1e-60, "token_counts": COUNTS}, "repetition_penalty must be"),
        ({"presence_penalty": 1e60, "token_counts": COUNTS}, "presence_penalty must be"),
        ({"token_counts": COUNTS.long()}, "token_counts dtype must be int32"),
        ({"token_mask": COUNTS}, r"token_mask shape must be \[..., 2\], got \[2, 40\]"),
        ({"prompt_mask": COUNTS[:, :2].bool()}, "prompt_mask dtype must be int32"),
        ({"logit_bias": torch.zeros(2, 1)}, r"logit_bias shape must be \[..., 40\]"),
        ({"logit_bias": torch.zeros(3, 40)}, r"logit_bias shape must be \[2, 40\] or broadcast"),
        ({"logit_bias": {3: 1.0}}, "logit_bias must be a tensor, got dict"),
        ({"top_logprobs": 65}, "top_logprobs must be from 0 to 64, got 65"),
        ({"top_logprobs": 2, "out": (None,) * 3}, "out must be a tuple"),
        ({"top_logprobs": 2, "out": (None, None, None, COUNTS.long(), None)}, "out.top_ids shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"^sample_with_info: {message}"):
        spotweld.sample_with_info(torch.zeros(2, 40), **options)
