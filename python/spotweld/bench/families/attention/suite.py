"""The cases of `attention` and `paged_attention`.

The peer `eager` is one back end of PyTorch's SDPA: cuDNN for a prefill on the GPU, FlashAttention-2
beside the portable path, and PyTorch's own flash kernel on the CPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import spotweld
from spotweld.bench.families.attention import shapes
from spotweld.bench.families.attention.comparison import Comparison
from spotweld.bench.families.attention.peers import flash_attention_3, sdpa
from spotweld.bench.families.attention.shapes import E4M3, Qkv, Shape, packed, paged
from spotweld.bench.harness.case import OURS, OURS_IN_BF16, Case, Function, Options, Result
from spotweld.bench.harness.portable import portable_path

UNPAGED = f"{OURS} unpaged"
_FA3 = "flash_attn_3"
_CACHES = {"a BF16 cache": torch.bfloat16, "an FP8 cache": E4M3}
_CPU_DTYPES = (torch.float32, torch.bfloat16)
_FP8_QUERIES = 8192
"""FP8 is timed from this many queries on, where quantizing is a small share of the work."""

_Measure = Callable[[Shape, tuple[str, ...], torch.device], Result]


def _attention(shape: Shape, precision: str | None = None) -> Function:
    return partial(spotweld.attention, causal=shape.causal, precision=precision)


def _paged_comparison(
    cache_dtype: torch.dtype, shape: Shape, device: torch.device
) -> tuple[Comparison, Qkv, Tensor]:
    """Returns a comparison that has `paged_attention` in it, with its inputs and block table."""
    # The cache's dtype holds these values exactly, so storing them adds no error.
    comparison = Comparison(shape, shape.inputs(device).to(cache_dtype).to(shape.dtype))
    cached, block_table = paged(comparison.inputs, cache_dtype)
    ours = partial(
        spotweld.paged_attention,
        block_table=block_table,
        seq_lens=shape.key_lengths(device),
        cu_seqlens_q=shape.offsets(shape.queries, device) if shape.queries > 1 else None,
        causal=shape.causal,
    )
    comparison.add(OURS, ours, cached)
    return comparison, cached, block_table


def prefill(shape: Shape, peers: tuple[str, ...], device: torch.device) -> Result:
    inputs = shape.inputs(device)
    comparison = Comparison(shape, inputs)
    comparison.add(OURS, _attention(shape), inputs)
    if "eager" in peers:
        comparison.add_peer("eager", sdpa(SDPBackend.CUDNN_ATTENTION, shape), inputs)
    if _FA3 in peers:
        comparison.add_peer(_FA3, flash_attention_3(shape, shape.dtype, device), packed(inputs))
    return Result(comparison.times(), notes=comparison.notes, flops=shape.flops)


def fp8_prefill(shape: Shape, peers: tuple[str, ...], device: torch.device) -> Result:
    """Spotweld's time includes quantizing, while FlashAttention-3 gets FP8 inputs ready-made."""
    inputs = shape.inputs(device)
    comparison = Comparison(shape, inputs)
    comparison.add(OURS, _attention(shape, "fp8"), inputs, fp8=True)
    comparison.add(OURS_IN_BF16, _attention(shape), inputs)
    if _FA3 in peers:
        settings = flash_attention_3(shape, E4M3, device)
        comparison.add_peer(_FA3, settings, packed(inputs).to(E4M3), fp8=True)
    times = comparison.times()
    others = [name for name in times if name != OURS]
    return Result(times, notes=comparison.notes, flops=shape.flops, speedups_over=others)


def paged_decode(
    cache_dtype: torch.dtype, shape: Shape, peers: tuple[str, ...], device: torch.device
) -> Result:
    """Over an FP8 cache, FlashAttention-3 needs FP8 queries, and gets them ready-made."""
    comparison, cached, block_table = _paged_comparison(cache_dtype, shape, device)
    if _FA3 in peers:
        settings = flash_attention_3(shape, cache_dtype, device, block_table)
        comparison.add_peer(_FA3, settings, cached.to(cache_dtype), fp8=cache_dtype == E4M3)
    cache_bytes = cached.k.nbytes + cached.v.nbytes
    comparison.add_read_limit(cache_bytes)
    return Result(comparison.times(), cache_bytes, comparison.notes)


def paged_prefill(
    cache_dtype: torch.dtype, shape: Shape, peers: tuple[str, ...], device: torch.device
) -> Result:
    comparison, _, _ = _paged_comparison(cache_dtype, shape, device)
    comparison.add(UNPAGED, _attention(shape), comparison.inputs)
    return Result(comparison.times(), flops=shape.flops, speedups_over=[UNPAGED])


def _beside_flash_back_end(shape: Shape, inputs: Qkv, peers: tuple[str, ...]) -> Result:
    comparison = Comparison(shape, inputs)
    comparison.add(OURS, _attention(shape), inputs)
    if "eager" in peers:
        comparison.add_peer("eager", sdpa(SDPBackend.FLASH_ATTENTION, shape), inputs)
    return Result(comparison.times(), notes=comparison.notes, flops=shape.flops)


def portable(shape: Shape, peers: tuple[str, ...], device: torch.device) -> Result:
    with portable_path(device):
        return _beside_flash_back_end(shape, shape.inputs(device), peers)


def on_cpu(shape: Shape, peers: tuple[str, ...], device: torch.device) -> Result:
    """The heads come before the tokens in memory, as in SDPA's own layout and transformers'."""
    inputs = Qkv(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in shape.inputs(device)))
    return _beside_flash_back_end(shape, inputs, peers)


def _gpu_tables() -> Iterator[tuple[str, _Measure, list[Shape]]]:
    groups = {"prefill": shapes.PREFILL, "prefill of other shapes": shapes.OTHER_PREFILL}
    for title, group in groups.items():
        yield f"BF16 {title}", prefill, group
    for title, group in groups.items():
        yield f"FP8 {title}", fp8_prefill, [s for s in group if s.queries >= _FP8_QUERIES]
    for cache, dtype in _CACHES.items():
        yield f"paged decode from {cache}", partial(paged_decode, dtype), shapes.DECODE
    for cache, dtype in _CACHES.items():
        yield f"paged prefill from {cache}", partial(paged_prefill, dtype), shapes.PREFILL
    yield "portable path", portable, shapes.PREFILL


def cases(options: Options) -> Iterator[Case]:
    if options.gpu is not None:
        is_hopper = torch.cuda.get_device_capability(options.gpu)[0] == 9
        peers = tuple(peer for peer in options.peers if peer != _FA3 or is_hopper)
        for title, measure, group in _gpu_tables():
            for shape in group:
                run = partial(measure, shape, peers, options.gpu)
                yield Case(f"Attention, {title} on the GPU, µs", str(shape), run)
    for title, group in [("prefill", shapes.CPU_PREFILL), ("decode", shapes.CPU_DECODE)]:
        for shape in (replace(s, dtype=dtype) for s in group for dtype in _CPU_DTYPES):
            run = partial(on_cpu, shape, options.peers, torch.device("cpu"))
            yield Case(f"Attention, {title} on the CPU, µs", str(shape), run)
