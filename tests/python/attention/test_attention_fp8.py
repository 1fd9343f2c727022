"""`precision="fp8"` errs by a few percent on Hopper's kernel, and changes nothing elsewhere."""

import pytest
import torch

from attention_calls import (
    DECODE,
    PLAIN,
    PREFILL,
    Sequence,
    batched,
    each_form,
    every_kernel,
    exact,
    has_hopper_kernels,
    left_padded,
    packed,
    random_sequences,
    relative_rms_error,
    run,
)
from helpers import DTYPES, assert_equal, assert_same_bits, short_name

pytestmark = pytest.mark.one_cpu_backend
unpaged_forms = each_form(batched, left_padded, packed)

FP8 = {"precision": "fp8"}
MAX_RMS_ERROR = 0.07
MAX_LSE_ERROR = 0.125
OPTIONS = {
    "full": {},
    "causal": {"causal": True},
    "causal_window": {"causal": True, "window": (127, -1)},
    "both_windows": {"window": (200, 33)},
    "softcap": {"softcap": 2.0, "causal": True},
    "scale": {"scale": 0.03},
}


@pytest.fixture
def hopper(gpu):
    if not has_hopper_kernels(gpu):
        pytest.skip("only Hopper's tuned kernel uses 8 bits")
    return gpu


def unit_normal(device, lengths=((300, 700), (300, 129), (300, 0)), d=128, **heads):
    return random_sequences(device, lengths, spread=0, d=d, **heads)


def assert_close_in_8_bits(call, value_sizes=1):
    """Each head is measured by itself, so that a wrong one cannot hide among the others."""
    (out, lse), (y, exact_lse) = run(call | FP8), exact(call)
    assert not torch.equal(out, run(call)[0])
    for ours, theirs in zip(
        (out / value_sizes).unbind(-2), (y / value_sizes).unbind(-2), strict=True
    ):
        assert relative_rms_error(ours, theirs) < MAX_RMS_ERROR
    assert not out[(y == 0).all(-1)].any()
    assert_equal(lse == -torch.inf, exact_lse == -torch.inf, "the queries with an LSE of -inf")
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=MAX_LSE_ERROR)


@every_kernel
def test_only_hoppers_prefill_uses_8_bits(kernel, device):
    call = batched(kernel.sequences(device), causal=True)
    is_same = torch.equal(run(call | FP8)[0], run(call)[0])
    assert is_same == (kernel in (DECODE, PLAIN) or not has_hopper_kernels(device))


@each_form(batched, packed)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize(
    ("d", "dv"), [(40, 40), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
)
def test_head_sizes(form, dtype, d, dv, hopper):
    assert_close_in_8_bits(form(unit_normal(hopper, dtype=dtype, d=d, dv=dv), causal=True))


@unpaged_forms
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_masks_and_options(form, options, hopper):
    assert_close_in_8_bits(form(unit_normal(hopper), **options))


@pytest.mark.parametrize("group", [1, 5, 12])
def test_groups_of_heads_with_sinks(group, hopper):
    sinks = 5 + torch.randn(2 * group, device=hopper)
    assert_close_in_8_bits(packed(unit_normal(hopper, heads=2 * group), sinks=sinks))


@pytest.mark.parametrize(
    ("lengths", "heads"),
    [
        ([(17, 5)], 2),
        ([(129, 127)], 2),
        ([(900, 900), (900, 70), (900, 333)], 40),
        ([(130, 70_000)], 2),
    ],
    ids=["few_keys", "ragged_tiles", "dynamic_scheduling", "long_context"],
)
def test_lengths(lengths, heads, hopper):
    assert_close_in_8_bits(batched(unit_normal(hopper, lengths, heads=heads)))


@unpaged_forms
@pytest.mark.parametrize(
    ("size", "softcap", "sink"),
    [(20, None, None), (3, None, 6.0), (1, 3.0, None)],
    ids=["large", "with_sinks", "with_softcap"],
)
def test_a_common_offset_in_the_keys(form, size, softcap, sink, hopper):
    """The softmax ignores it, but the LSE, a sink and a softcap do not."""
    offset = size * torch.randn(2, 128, device=hopper).bfloat16()
    sequences = [Sequence(q, k + offset, v) for q, k, v in unit_normal(hopper)]
    sinks = None if sink is None else torch.full((4,), sink, device=hopper)
    assert_close_in_8_bits(form(sequences, softcap=softcap, sinks=sinks))


def test_outlier_channels_in_the_keys(hopper):
    sizes = torch.ones(128, dtype=torch.bfloat16, device=hopper)
    sizes[[3, 77]] = 16
    sequences = [Sequence(q / sizes, k * sizes, v) for q, k, v in unit_normal(hopper)]
    assert_close_in_8_bits(batched(sequences))


def test_outlier_channels_in_the_values(hopper):
    sizes = torch.ones(128, dtype=torch.bfloat16, device=hopper)
    sizes[[3, 77]] = 128
    sequences = [Sequence(q, k, v * sizes) for q, k, v in unit_normal(hopper)]
    assert_close_in_8_bits(batched(sequences), sizes)


def test_tensors_of_zeros(hopper):
    (sequence,) = unit_normal(hopper, [(PREFILL.queries, 256)])
    out, lse = run(batched([Sequence(*map(torch.zeros_like, sequence))], **FP8))
    assert not out.any()
    torch.testing.assert_close(lse, torch.full_like(lse, 256).log())


def test_short_sequences_of_a_packed_call_keep_16_bits(hopper):
    call = packed(unit_normal(hopper, [(1, 900), (16, 300), (200, 200)]), causal=True)
    assert_same_bits(run(call | FP8)[0][:17], run(call)[0][:17])
    assert_close_in_8_bits(call)


def test_a_sequences_bits_do_not_depend_on_its_batch(hopper):
    before, ours, after = unit_normal(hopper, [(77, 150), (200, 333), (40, 900)])
    before = Sequence(*(100 * tensor for tensor in before))
    after = Sequence(*(torch.nan * tensor for tensor in after))
    together = run(packed([before, ours, after], causal=True, **FP8))
    assert_same_bits([part[77:277] for part in together], run(packed([ours], causal=True, **FP8)))


@pytest.mark.parametrize("extra", [1, 20, 300])
def test_queries_after_the_last_offset_leave_the_sequences_alone(extra, hopper):
    call = packed(unit_normal(hopper, [(300, 700), (40, 300)])) | FP8
    expected = run(call)[0]
    call["q"] = torch.cat([call["q"], call["q"][:extra]])
    out = run(call)[0]
    assert_same_bits(out[:340], expected)
    assert not out[340:].any()
