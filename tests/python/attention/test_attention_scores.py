"""Scores of any size, and sinks."""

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
    packed,
    paged,
    paged_fp8,
    random_sequences,
    run,
    run_and_check,
)
from helpers import DTYPES, short_name

pytestmark = pytest.mark.one_cpu_backend

KEYS = 700
LEVELS = {
    "ties": lambda key: 1 + key % 7,
    "very_negative": lambda key: -1 - key % 7,
    "rising": lambda key: key // 50 - 3,
    "falling": lambda key: 3 - key // 50,
    "one_dominant_key": lambda key: 3 * (key == 533),
}
"""The score of each key, as a small integer that every dtype holds exactly."""


def with_scores(kernel, device, levels, size, dtype):
    """A sequence in which q . k is `size` times the key's level."""
    ((q, k, v),) = kernel.sequences(device, [KEYS], dtype=dtype, heads=2, kv_heads=1)
    q.zero_()[..., 5] = size
    k[..., 5] = levels(torch.arange(KEYS, device=device))[:, None]
    return [Sequence(q, k, v)]


@each_form(batched, paged_fp8)
@every_kernel
@pytest.mark.parametrize("levels", LEVELS.values(), ids=LEVELS)
@pytest.mark.parametrize("size", [1e4, 1e12, 1e30])
def test_huge_scores(form, kernel, levels, size, device):
    """float16 cannot hold such queries, so it gets its scores from the scale."""
    by_queries = with_scores(kernel, device, levels, size, kernel.dtype)
    run_and_check(form(by_queries, causal=True, scale=0.7), ties_only=True)
    if kernel is not PLAIN:
        by_scale = with_scores(kernel, device, levels, 1, torch.float16)
        run_and_check(form(by_scale, scale=size), ties_only=True)


@every_kernel
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize("step", [1, 4, 11, 100])
def test_a_max_that_grows_tile_after_tile(kernel, dtype, step, device):
    dtype = kernel.dtype if kernel is PLAIN else dtype
    run_and_check(batched(with_scores(kernel, device, LEVELS["rising"], step, dtype), scale=1.0))


@every_kernel
def test_a_huge_score_in_one_row_does_not_disturb_the_others(kernel, device):
    ((q, k, v),) = kernel.sequences(device, [KEYS])
    q[1, 1] *= 1e20
    out, _ = run_and_check(batched([Sequence(q, k, v)]))
    best = (k[:, 0].double() @ q[1, 1].double()).argmax()
    torch.testing.assert_close(out[0, 1, 1], v[best, 0])


@every_kernel
def test_a_huge_score_that_is_masked_does_not_count(kernel, device):
    """Only the last query sees the last key."""
    ((q, k, v),) = kernel.sequences(device, [KEYS])
    q[..., 5], k[..., 5] = 1, 0
    k[-1, :, 5] = 1e30
    run_and_check(batched([Sequence(q, k, v)], causal=True))


@each_form(batched, packed, paged_fp8)
@every_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_sinks(form, kernel, dtype, device):
    """They range from negligible to dominant, and some queries see nothing else."""
    sinks = torch.tensor([-torch.inf, -1e4, -1, 0, 3, 7, 60, 1e4], device=device).to(dtype)
    run_and_check(form(kernel.sequences(device, (0, 2, 600), heads=8), causal=True, sinks=sinks))


@pytest.mark.parametrize("queries", [1, DECODE.queries, PREFILL.queries])
def test_a_sink_counts_once_however_the_keys_are_split(queries, device):
    """Every score is 0 and every value 1, and the sink weighs as much as all the keys."""
    ((q, k, v),) = random_sequences(device, [(queries, 8192)], heads=1, kv_heads=1)
    sinks = torch.tensor([8192.0], device=device).log()
    out, lse = run(paged([Sequence(0 * q, k, torch.ones_like(v))], sinks=sinks))
    assert (out == 0.5).all()
    torch.testing.assert_close(lse, torch.full_like(lse, 16384).log())
