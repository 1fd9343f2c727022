"""Attention is accurate for every shape of heads, mask and length, in each of the GPU's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import spotweld
from arguments import blank_like
from attention_calls import (
    DECODE,
    E4M3,
    PREFILL,
    RAGGED_FORMS,
    batched,
    each_form,
    each_kernel,
    every_form,
    every_kernel,
    exact,
    packed,
    paged,
    paged_fp8,
    random_sequences,
    run,
    run_and_check,
)
from helpers import DTYPES, assert_same_bits, compiled, offset, short_name
from schemes import FUSED_SCHEMES, global_scale_for, quant_options

pytestmark = pytest.mark.one_cpu_backend
fast_kernels = each_kernel(DECODE, PREFILL)
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])

TUNED_HEADS = [(64, 64), (128, 128), (192, 128), (256, 256)]
OTHER_HEADS = [(size, size) for size in (1, 8, 40, 72, 96, 320, 512)] + [(64, 256), (80, 16)]
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "own_key_only": {"window": (0, 0)},
    "causal_window": {"causal": True, "window": (127, -1)},
    "left_window": {"window": (37, -1)},
    "right_window": {"window": (-1, 70)},
    "both_windows": {"window": (100, 1)},
    "causal_beats_right_window": {"causal": True, "window": (9, 9)},
    "window_past_32_bits": {"window": (2**40, 2**32)},
}


def mixed_lengths(batch):
    queries = [1, 16, 0, 130, 4, 1, 17, 1, 9]
    return [(queries[b % 9], 130 + 211 * b % 1500) for b in range(batch)]


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_agrees_with_pytorch(causal):
    call = batched(random_sequences("cpu", [(5, 9)] * 2, torch.float64, dv=8), causal=causal)
    q, k, v = (call[name].transpose(1, 2) for name in "qkv")
    mask = causal_lower_right(5, 9) if causal else None
    theirs = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    torch.testing.assert_close(exact(call)[0], theirs.transpose(1, 2))


def test_a_small_case_that_can_be_followed_by_eye(device):
    """All scores are 0, so a query gets the mean of the values that it sees."""
    q, k = torch.zeros(1, 3, 1, 1, device=device), torch.zeros(1, 5, 1, 1, device=device)
    v = torch.arange(5.0, device=device).view(k.shape)
    for function in (spotweld.attention, spotweld.reference.attention):
        for options, means, counts in [
            ({"causal": True}, [1, 1.5, 2], [3, 4, 5]),
            ({"window": (1, 1)}, [2, 3, 3.5], [3, 3, 2]),
            ({"sinks": q.new_zeros(1)}, [10 / 6] * 3, [6] * 3),
        ]:
            out, lse = function(q, k, v, return_lse=True, **options)
            assert out.flatten().tolist() == pytest.approx(means)
            assert lse.exp().flatten().tolist() == pytest.approx(counts)


@every_form
@fast_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_dtypes(form, kernel, dtype, device):
    run_and_check(form(kernel.sequences(device, dtype=dtype, d=128), causal=True))


@each_form(batched, paged, paged_fp8)
@fast_kernels
@pytest.mark.parametrize(("d", "dv"), TUNED_HEADS + OTHER_HEADS)
def test_head_sizes(form, kernel, d, dv, device):
    for dtype, causal in [(torch.float16, False), (torch.bfloat16, True)]:
        run_and_check(form(kernel.sequences(device, dtype=dtype, d=d, dv=dv), causal=causal))


@each_form(batched, paged)
@every_kernel
@pytest.mark.parametrize("group", [1, 4, 5, 12, 32, 71, 130])
def test_query_heads_for_each_kv_head(form, kernel, group, device):
    kv_heads = 3 if group < 32 else 1
    sequences = kernel.sequences(device, (75, 140), heads=group * kv_heads, kv_heads=kv_heads)
    sinks = torch.randn(group * kv_heads, device=device)
    run_and_check(form(sequences, causal=True, sinks=sinks))


@every_form
@every_kernel
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masks(form, kernel, mask, device):
    """The first sequence has fewer keys than queries."""
    run_and_check(form(kernel.sequences(device, (2, 400)), **mask))


@each_form(batched, paged_fp8)
@every_kernel
@pytest.mark.parametrize(
    "options",
    [{"scale": 1.0}, {"softcap": 50.0}, {"softcap": 0.5, "scale": 3.0, "causal": True}],
    ids=["scale", "softcap", "saturated_softcap_before_the_mask"],
)
def test_scale_and_softcap(form, kernel, options, device):
    run_and_check(form(kernel.sequences(device), **options))


@each_form(*RAGGED_FORMS)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_decode_at_each_seam_between_kv_splits(form, d, device):
    if d > 64 and device.type == "cpu":
        pytest.skip("only the GPU's seams depend on the head size")
    keys = [1, 15, 17, 64, 127, 128, 129, 256, 257, 513, 1024, 1025, 2049, 4097, 8192, 9001]
    run_and_check(form(random_sequences(device, [(1, n) for n in keys], kv_heads=1, d=d)))


@each_form(packed, paged_fp8)
@pytest.mark.parametrize("group", [1, 5, 8])
def test_decode_at_each_seam_between_row_tiles(form, group, device):
    """The last sequence has just too many queries for the decode kernel."""
    lengths = [(queries, 250 + 3 * queries) for queries in (1, 2, 3, 4, 7, 15, 16, 17)]
    run_and_check(form(random_sequences(device, lengths, heads=2 * group), causal=True))


@each_form(batched, paged)
@pytest.mark.parametrize("batch", [33, 70])
def test_decode_of_many_sequences(form, batch, device):
    lengths = [(1, 1 + 97 * b % 700) for b in range(batch)]
    run_and_check(form(random_sequences(device, lengths)))


@each_form(packed, paged)
@causal_or_not
@pytest.mark.parametrize(("d", "dv"), TUNED_HEADS)
def test_prefill_at_each_seam_between_tiles(form, causal, d, dv, device):
    lengths = [(17, 1), (63, 64), (64, 65), (65, 80), (127, 81), (128, 96), (129, 97), (33, 127)]
    lengths += [(128, 128), (257, 129), (193, 700)]
    sequences = random_sequences(device, lengths, heads=1, kv_heads=1, d=d, dv=dv)
    run_and_check(form(sequences, causal=causal))


@every_form
@causal_or_not
@pytest.mark.parametrize("heads", [12, 40], ids=["more_tiles_than_sms", "dynamic_scheduling"])
def test_prefill_of_many_tiles(form, causal, heads, gpu):
    lengths = [(700, 700), (700, 90), (700, 1100)]
    call = form(random_sequences(gpu, lengths, heads=heads, kv_heads=4, d=128), causal=causal)
    assert_same_bits(run_and_check(call), run(call))


@each_form(batched, paged_fp8)
def test_prefill_over_a_long_context(form, gpu):
    run_and_check(form(random_sequences(gpu, [(130, 70_000)], d=128), causal=True))


@each_form(*RAGGED_FORMS)
def test_a_mix_of_decode_tokens_drafts_and_prompts(form, device):
    lengths = mixed_lengths(9 if device.type == "cpu" else 150)
    run_and_check(form(random_sequences(device, lengths), causal=True))


@each_form(packed, paged)
@pytest.mark.parametrize("is_mixed", [False, True], ids=["decode", "mixed"])
def test_decode_with_one_long_sequence_among_many(form, is_mixed, gpu):
    """The long one spans many CTAs, and 141 sequences are more than a CTA has threads."""
    lengths = [*(mixed_lengths(20) if is_mixed else [(1, 300)] * 140), (1, 8200)]
    run_and_check(form(random_sequences(gpu, lengths, heads=64, d=256), causal=True))


@every_form
@fast_kernels
def test_unaligned_heads(form, kernel, device):
    call = form(kernel.sequences(device), causal=True)
    for name in sorted({"q", "k", "v_cache"} & set(call)):
        run_and_check(call | {name: offset(call[name])})


@fast_kernels
@pytest.mark.parametrize("layout", ["heads_first", "one_qkv_buffer", "shared_by_the_batch"])
def test_the_usual_views(kernel, layout, device):
    call = batched(kernel.sequences(device, [kernel.queries] * 2), causal=True)
    q, k, v = (call[name] for name in "qkv")
    views = {
        "heads_first": [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v)],
        "one_qkv_buffer": torch.cat([q, k, v], 2).split([4, 2, 2], 2),
        "shared_by_the_batch": [q, k[:1].expand_as(k), v[:1].expand_as(v)],
    }
    run_and_check(call | dict(zip("qkv", views[layout], strict=True)))


@every_form
@every_kernel
def test_the_lse_is_optional_and_indices_may_be_int64(form, kernel, device):
    call = form(kernel.sequences(device), causal=True)
    out, lse = run(call)
    assert_same_bits(run(call | {"return_lse": False}), out)
    indices = [name for name in call if getattr(call[name], "dtype", None) == torch.int32]
    assert_same_bits(run(call | {name: call[name].long() for name in indices}), (out, lse))


@each_form(batched, paged)
@fast_kernels
@pytest.mark.parametrize("scheme", FUSED_SCHEMES.values(), ids=FUSED_SCHEMES)
def test_a_quantized_result_has_the_heads_joined(form, kernel, scheme, device):
    call = form(kernel.sequences(device, (30, 50), dv=40))
    out, lse = run(call)
    global_scale = global_scale_for(scheme, device)
    expected = spotweld.quantize(out.flatten(-2), scheme, global_scale=global_scale)
    call |= quant_options(scheme, device)
    assert_same_bits(run(call), (expected, lse))
    assert_same_bits(run(call | {"out": blank_like(expected)}), (expected, lse))


@each_form(batched, packed, paged, paged_fp8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    "scheme",
    [
        spotweld.FP8_GROUP,
        spotweld.Scheme(E4M3, (1, 128), torch.bfloat16, reciprocal=True),
        spotweld.Scheme(E4M3, (1, 128), torch.float8_e8m0fnu),
    ],
    ids=["fp32", "bf16", "e8m0"],
)
def test_decoding_quantizes_each_head_of_128(form, dtype, queries, scheme, device):
    """On a GPU, the decode kernels do that themselves, for sequences of one split and of many."""
    lengths = [(queries, keys) for keys in (30, 900, 0, 64, 70)]
    sequences = random_sequences(device, lengths, dtype, d=128)
    sequences[3].v[0, 0, 5], sequences[4].q[0, 1, 0] = torch.inf, torch.nan
    call = form(sequences)
    out, lse = run(call)
    expected = spotweld.quantize(out.flatten(-2), scheme)
    call["quant"] = scheme
    assert_same_bits(run(call), (expected, lse))
    assert_same_bits(run(call | {"out": blank_like(expected)}), (expected, lse))


@each_form(packed, paged)
@pytest.mark.parametrize("d", [64, 192, 200, 256])
def test_decoding_quantizes_values_of_128_beside_other_keys(form, d, device):
    call = form(random_sequences(device, [(1, 30), (1, 900)], d=d, dv=128))
    out, lse = run(call)
    expected = spotweld.quantize(out.flatten(-2), spotweld.FP8_GROUP)
    call |= {"quant": spotweld.FP8_GROUP, "out": blank_like(expected)}
    assert_same_bits(run(call), (expected, lse))


@each_form(packed, paged)
def test_packed_calls_compile_with_dynamic_shapes(form, default_device):
    operator = spotweld.attention if form is packed else spotweld.paged_attention
    function = compiled(operator, dynamic=True, backend="aot_eager")
    # The compiler ties the axes that are equally long in the first call, so those all differ.
    for step, lengths in enumerate([[(3, 50), (20, 90), (1, 7), (2, 2), (5, 60)], [(9, 9)] * 8]):
        call = form(random_sequences(default_device, lengths, dv=32), causal=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_bits(function(**call), run(call))
