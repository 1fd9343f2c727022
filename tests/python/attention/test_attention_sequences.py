"""Sequences are independent of each other, and may be empty, long or of changing lengths."""

import pytest
import torch

import spotweld
from arguments import blank_like
from attention_calls import (
    DECODE,
    PREFILL,
    RAGGED_FORMS,
    Sequence,
    batched,
    by_token,
    check,
    each_form,
    each_kernel,
    every_form,
    every_kernel,
    integers,
    packed,
    paged,
    paged_fp8,
    random_sequences,
    run,
    run_and_check,
)
from helpers import assert_same_bits

pytestmark = pytest.mark.one_cpu_backend
ragged_forms = each_form(*RAGGED_FORMS)


def tokens(result, begin, end):
    return [part[begin:end] for part in by_token(result)]


def assert_no_key_was_seen(result):
    out, lse = result
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


def run_over_nan(call):
    """Writes into buffers of NaN, so that an element that is left out shows."""
    return run(call | {"out": blank_like(run(call))})


@every_form
@every_kernel
def test_a_query_with_no_visible_key_gives_zeros(form, kernel, device):
    """The second sequence's one key comes after all its queries but the last."""
    call = form(kernel.sequences(device, (0, 1, 300)), causal=True)
    result = run_over_nan(call)
    check(result, call)
    assert_no_key_was_seen(tokens(result, 0, 2 * kernel.queries - 1))


@every_form
@every_kernel
def test_a_call_with_no_keys_at_all(form, kernel, device):
    assert_no_key_was_seen(run_over_nan(form(kernel.sequences(device, (0, 0)))))


@every_kernel
def test_a_cache_with_no_pages_and_a_table_with_no_columns(kernel, device):
    call = paged(kernel.sequences(device, (0, 0)))
    call |= {name: call[name][:0] for name in ("k_cache", "v_cache")}
    assert_no_key_was_seen(run_over_nan(call | {"block_table": call["block_table"][:, :0]}))


@every_form
def test_a_call_with_no_queries(form, device):
    out, lse = run(form(random_sequences(device, [(0, 40), (0, 0)], dv=8)))
    assert (out.shape[-3:], lse.shape) == ((0, 4, 8), out.shape[:-1])


@ragged_forms
def test_sequences_with_no_queries_among_others(form, device):
    lengths = [(0, 70), (2, 9), (0, 0), (0, 300), (40, 50), (0, 5)]
    run_and_check(form(random_sequences(device, lengths), causal=True))


@ragged_forms
@pytest.mark.parametrize("extra", [1, 16, 17, 300])
@pytest.mark.parametrize("batch", [0, 2])
def test_queries_after_the_last_offset_give_zeros(form, extra, batch, device):
    """They are padding, and may be NaN."""
    call = form(random_sequences(device, [(2, 600), (30, 30)]), causal=True)
    used = 32 if batch else 0
    expected = tokens(run(call), 0, used)
    call["q"] = torch.cat([call["q"][:used], call["q"].new_full((extra, 4, 64), torch.nan)])
    sizes = {"cu_seqlens_q": batch + 1, "cu_seqlens_k": batch + 1}
    sizes |= {"block_table": batch, "seq_lens": batch}
    call |= {name: call[name][:size] for name, size in sizes.items() if name in call}
    result = run_over_nan(call)
    assert_same_bits(tokens(result, 0, used), expected)
    assert_no_key_was_seen(tokens(result, used, None))


@every_kernel
def test_key_starts_and_lengths_count_from_a_packed_sequences_first_key(kernel, device):
    call = packed(kernel.sequences(device, (100, 300, 50)), causal=True)
    for begin, end in [(0, 7), (90, 230), (399, 450)]:
        call["k"][begin:end] = call["v"][begin:end] = torch.nan
    call["key_starts"] = integers([7, 130, 20], device)
    call["key_lengths"] = integers([90, 299, 20], device)
    run_and_check(call)


@every_form
@every_kernel
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_stays_in_its_sequence_and_stays_visible(form, kernel, poison, device):
    sequences = kernel.sequences(device, (37, 70, 150))
    clean = run(form(sequences))
    sequences[1] = Sequence(*(torch.full_like(t, poison) for t in sequences[1]))
    result, count = run(form(sequences)), kernel.queries
    for begin in (0, 2 * count):
        assert_same_bits(tokens(result, begin, begin + count), tokens(clean, begin, begin + count))
    assert not tokens(result, count, 2 * count)[0].isfinite().any()


@each_form(batched, paged_fp8)
@every_kernel
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_nan_stays_visible_and_stays_with_its_kv_head(form, kernel, name, device):
    sequences = kernel.sequences(device, [600])
    clean = by_token(run(form(sequences)))[0]
    getattr(sequences[0], name)[2 if name == "q" else 300, 0, 9] = torch.nan
    out = by_token(run(form(sequences)))[0]
    assert out[2, 0, 9].isnan()
    assert_same_bits(out[:, 2:], clean[:, 2:])


@ragged_forms
@pytest.mark.parametrize("queries", [1, 5, 16, 17, 150])
@pytest.mark.parametrize("window", [None, (300, -1)], ids=["causal", "window"])
def test_a_sequences_bits_do_not_depend_on_its_batch(form, queries, window, device):
    (ours,) = random_sequences(device, [(queries, 1500)])
    alone = run(form([ours], causal=True, window=window))
    for others in ([(1, 9000)], [(1, 3), (200, 300), (7, 0)], [(1, 20)] * 70, [(16, 16)] * 70):
        before = random_sequences(device, others)
        call = form([*before, ours, before[0]], causal=True, window=window)
        first = sum(count for count, _ in others)
        assert_same_bits(tokens(run(call), first, first + queries), alone)


@each_form(batched, paged)
@every_kernel
def test_a_sequences_bits_do_not_depend_on_the_size_of_a_uniform_batch(form, kernel, device):
    sequences = kernel.sequences(device, [600, *[40] * (140 if device.type == "cuda" else 3), 3000])
    alone = by_token(run(form(sequences[:1], causal=True)))
    assert_same_bits(tokens(run(form(sequences, causal=True)), 0, kernel.queries), alone)


@each_form(batched, paged, paged_fp8)
@pytest.mark.parametrize("window", [None, (5, -1), (250, -1)], ids=["causal", "narrow", "wide"])
@pytest.mark.parametrize("keys", [16, 135, 263, 1030, 4100, 8200])
def test_draft_tokens_get_the_bits_of_single_decodes(form, window, keys, device):
    """The 16 drafts straddle a seam between KV splits."""
    ((q, k, v),) = random_sequences(device, [(16, keys)], heads=5, kv_heads=1, spread=4)
    options = {"causal": True, "window": window, "sinks": torch.randn(5, device=device)}
    ends = range(keys - 15, keys + 1)
    singles = [Sequence(q[i : i + 1], k[:end], v[:end]) for i, end in enumerate(ends)]
    together = run(form([Sequence(q, k, v)], **options))
    assert_same_bits(by_token(together), by_token(run(form(singles, **options))))


def assert_replays_follow(call, changes):
    """Captures the call, and replays it with each set of new values in its index tensors."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(call)
    for change in changes:
        for name, values in change.items():
            call[name].copy_(torch.tensor(values))
        for part in result:
            part.fill_(torch.nan)
        graph.replay()
        check(result, call)


@each_form(paged, paged_fp8)
def test_one_graph_decodes_at_every_length(form, gpu):
    call = form(random_sequences(gpu, [(1, 9000)] * 3))
    call["seq_lens"].fill_(1)
    lengths = [[9000, 1, 300], [0, 4097, 9000], [2, 2, 0]]
    assert_replays_follow(call, [{"seq_lens": values} for values in lengths])


def test_one_graph_serves_every_mix_of_decode_tokens_and_prompts(gpu):
    call = paged(random_sequences(gpu, [(600, 2000)] * 3, heads=32), causal=True)
    offsets = [[0, 1, 2, 3], [0, 1700, 1716, 1800], [0, 600, 1200, 1800], [0, 0, 0, 0]]
    lengths = [[2000, 1, 700], [1700, 2000, 90], [600, 2000, 601], [5, 5, 5]]
    changes = [{"cu_seqlens_q": o, "seq_lens": n} for o, n in zip(offsets, lengths, strict=True)]
    assert_replays_follow(call, changes)


@each_kernel(DECODE, PREFILL)
def test_one_graph_serves_every_length_of_a_static_cache(kernel, gpu):
    call = batched(kernel.sequences(gpu, [3000] * 2), causal=True)
    call |= {"key_starts": integers([0, 0], gpu), "key_lengths": integers([80, 80], gpu)}
    changes = [{"key_lengths": [3000, 81]}, {"key_starts": [1234, 9], "key_lengths": [2000, 9]}]
    assert_replays_follow(call, changes)


def test_a_sequence_whose_scores_would_not_fit_in_memory(device):
    """All the scores would take 360 GB. The window keeps the work small."""
    (sequence,) = random_sequences(device, [(300_000, 300_000)], heads=1, kv_heads=1, d=8)
    result = run(batched([sequence], window=(3, 0)))
    end = Sequence(sequence.q[-50:], sequence.k[-60:], sequence.v[-60:])
    check([part[:, -50:] for part in result], batched([end], window=(3, 0)))


@pytest.mark.parametrize(
    ("form", "options"),
    [(batched, {}), (batched, {"precision": "fp8"}), (packed, {}), (paged, {})],
    ids=["batched", "fp8", "packed", "paged"],
)
def test_memory_grows_linearly(form, options, gpu):
    def peak_bytes(count):
        call = form(random_sequences(gpu, [(count, count)], d=128), causal=True, **options)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run(call)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak_bytes(32768) <= 4.1 * peak_bytes(8192)


@pytest.mark.parametrize("window", [None, (40, 0)], ids=str)
def test_an_infinite_value_reaches_the_same_queries_with_any_threads(window, limit_cpu):
    q, k, v = (torch.randn(1, 256, heads, 64, dtype=torch.bfloat16) for heads in (4, 1, 1))
    v[0, [20, 150]] = torch.inf
    limit_cpu("avx512", 1)
    expected = spotweld.attention(q, k, v, causal=True, window=window)
    limit_cpu("avx512", 8)
    assert_same_bits(spotweld.attention(q, k, v, causal=True, window=window), expected)
