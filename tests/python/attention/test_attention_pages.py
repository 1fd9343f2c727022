"""Attention over paged caches of any layout, page size and size, and over FP8 caches."""

import pytest
import torch

from attention_calls import (
    DECODE,
    E4M3,
    NO_PAGE,
    PREFILL,
    Sequence,
    batched,
    each_form,
    each_kernel,
    every_kernel,
    has_hopper_kernels,
    paged,
    paged_fp8,
    random_sequences,
    run,
    run_and_check,
    with_cache,
)
from helpers import assert_same_bits, raw

pytestmark = pytest.mark.one_cpu_backend
both_caches = each_form(paged, paged_fp8)

LAYOUTS = {
    "vllm": lambda new, n, p, h, d: new(n, p, h, 2 * d).chunk(2, -1),
    "vllm_heads_first": lambda new, n, p, h, d: new(n, h, p, 2 * d).transpose(1, 2).chunk(2, -1),
    "vllm_heads_before_pages": lambda new, n, p, h, d: (
        new(h, n, p, 2 * d).permute(1, 2, 0, 3).chunk(2, -1)
    ),
    "vllm_layers_in_a_page": lambda new, n, p, h, d: new(n, 3, p, h, 2 * d)[:, 1].chunk(2, -1),
    "flashinfer": lambda new, n, p, h, d: new(n, 2, p, h, d).unbind(1),
    "flashinfer_heads_first": lambda new, n, p, h, d: new(n, 2, h, p, d).transpose(2, 3).unbind(1),
}
"""Each makes views of the keys and values, for n pages of p tokens with h heads of size d."""


@both_caches
@every_kernel
@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 64, 128, 256])
def test_page_sizes(form, kernel, page_size, device):
    """With a window, the pages before it have an id of -1 and the keys before it are NaN."""
    sequences = kernel.sequences(device, (97, 256, 801), d=128)
    for window in (None, (200, -1)):
        run_and_check(form(sequences, page_size=page_size, causal=True, window=window))


@both_caches
@each_kernel(DECODE, PREFILL)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("page_size", [16, 128])
def test_another_librarys_cache(form, kernel, layout, page_size, device):
    call = form(kernel.sequences(device), page_size=page_size, causal=True)
    cache = call["k_cache"]

    def new(*shape):
        return raw(cache).new_full(shape, 0xFF if cache.dtype == E4M3 else -1).view(cache.dtype)

    assert_same_bits(run(with_cache(call, *layout(new, *cache.shape))), run(call))


@both_caches
@each_kernel(DECODE, PREFILL)
def test_sglangs_cache_of_single_tokens(form, kernel, device):
    """Its tensors are [slots, kv_heads, D], and its table is some columns of a wider one."""
    call = form(kernel.sequences(device), page_size=1, causal=True)
    views = {name: call[name].squeeze(1).unsqueeze(1) for name in ("k_cache", "v_cache")}
    run_and_check(call | views | {"block_table": call["block_table"][:, :-1]})


@every_kernel
def test_sequences_may_share_pages(kernel, device):
    call = paged(kernel.sequences(device), causal=True)
    call["block_table"][1, :8] = call["block_table"][0, :8]
    run_and_check(call)


def test_paged_attention_is_causal_by_default(device):
    call = paged(DECODE.sequences(device), causal=True)
    expected = run(call)
    del call["causal"]
    assert_same_bits(run(call), expected)


@pytest.fixture
def huge_buffer(device):
    """Just over 2^32 bytes, of which the operating system backs only what is touched."""
    buffer = torch.empty(2**32 + 2**22, dtype=torch.uint8, device=device)
    yield buffer
    buffer.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


@both_caches
@every_kernel
def test_pages_past_32_bits(form, kernel, huge_buffer, device):
    call = form(kernel.sequences(device), causal=True)
    small = torch.stack([raw(call["k_cache"]), raw(call["v_cache"])], 1)
    pages = huge_buffer.view(small.dtype).view(-1, *small.shape[1:])
    # The pages move to both sides of bytes 2^31 and 2^32.
    order = torch.arange(len(small), device=device)
    ids = (1 + order % 2) * (2**31 // small[0].nbytes) + order // 2 - 3
    pages[ids] = small
    k_cache, v_cache = pages.view(call["k_cache"].dtype).unbind(1)
    table = ids[call["block_table"]].where(call["block_table"] != NO_PAGE, NO_PAGE).int()
    moved = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table}
    assert_same_bits(run(call | moved), run(call))


@every_kernel
def test_batch_strides_past_32_bits(kernel, huge_buffer, device):
    call = batched(kernel.sequences(device, (100, 90, 80)))
    expected = run(call)

    def far_apart(tensor):
        strides = (2**31 // tensor.element_size(), *tensor.stride()[1:])
        return huge_buffer.view(tensor.dtype).as_strided(tensor.shape, strides)

    for name in "qkv":
        assert_same_bits(run(call | {name: far_apart(call[name]).copy_(call[name])}), expected)
    assert_same_bits(run(call | {"out": far_apart(expected[0])}), expected)


@every_kernel
def test_every_fp8_code_is_decoded_exactly(kernel, device):
    """The sequence has one key, so each result is its value. The LSE checks the key."""
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(E4M3).float().nan_to_num()
    ((q, k, _),) = kernel.sequences(device, [1], d=256)
    k[:] = codes
    out, _ = run_and_check(paged_fp8([Sequence(q, k, k)], k_scale=2**-10, v_scale=0.25))
    torch.testing.assert_close(out, (codes / 4).to(out.dtype).expand_as(out), rtol=1e-6, atol=0)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("window", [None, (250, -1)])
def test_prompts_over_an_fp8_cache_larger_than_the_scratch(gpu, d, window):
    """With this many heads, Hopper widens only the first sequences ahead of the prefill kernel."""
    if not has_hopper_kernels(gpu):
        pytest.skip("the portable kernel multiplies an FP8 cache in float16")
    lengths = [(1 if b % 5 == 0 else 17 + b, 300 + 13 * b) for b in range(45)]
    sequences = random_sequences(gpu, lengths, heads=48, kv_heads=48, d=d)
    call = paged(sequences, cache_dtype=E4M3, causal=True, window=window)
    widened = {name: call[name].to(call["q"].dtype) for name in ("k_cache", "v_cache")}
    queries = call["cu_seqlens_q"].diff()
    is_prompt = (queries > 1).repeat_interleave(queries)
    for ours, expected in zip(run(call), run(call | widened), strict=True):
        assert_same_bits(ours[is_prompt], expected[is_prompt])


@every_kernel
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_queries_outside_the_range_of_float16_over_an_fp8_cache(kernel, size, device):
    sequences = [Sequence(size * q, k, v) for q, k, v in kernel.sequences(device)]
    run_and_check(paged_fp8(sequences, k_scale=1 / size))


@every_kernel
def test_each_form_of_a_cache_scale(kernel, device):
    call = paged_fp8(kernel.sequences(device), k_scale=0.3, v_scale=0.7)
    expected = run_and_check(call)
    for shape in [(), (1,), (2,)]:
        k_scale, v_scale = (torch.full(shape, value, device=device) for value in (0.3, 0.7))
        assert_same_bits(run(call | {"k_scale": k_scale, "v_scale": v_scale}), expected)
    by_head = torch.tensor([[0.5, 0.1], [1.3, 0.9]], device=device)
    run_and_check(call | {"k_scale": by_head[:, 0], "v_scale": by_head[:, 1]})
    run_and_check(call | {"k_scale": None, "v_scale": None})


def test_a_graph_captures_a_number_and_follows_a_tensor_as_a_scale(gpu):
    call = paged_fp8(random_sequences(gpu, [(1, 500)] * 2), v_scale=0.7)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(call)
    call["k_scale"] *= 0.3
    graph.replay()
    assert_same_bits(result, run(call))
