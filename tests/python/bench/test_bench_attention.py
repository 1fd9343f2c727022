"""`spotweld bench attention`, at tiny sizes. A stand-in takes the place of FlashAttention-3."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import spotweld
from spotweld import reference
from spotweld.bench.families.attention import cache_and_merge, shapes, suite
from spotweld.bench.families.attention.shapes import E4M3, Shape
from spotweld.bench.harness import timing
from spotweld.bench.harness.case import COPY, OURS, OURS_IN_BF16, PEERS, READ, Options

CPU = torch.device("cpu")
FA3 = "flash_attn_3"
CAUSAL = Shape(2, 48, 48, 4, 2, 64, 64, causal=True)
CROSS = Shape(1, 40, 32, 2, 2, 192, 128)
DECODE = Shape(2, 1, 64, 4, 2, 64, 64, causal=True)

both_caches = pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=["BF16", "FP8"])


@pytest.fixture(autouse=True)
def _two_sets(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_SETS", 2)


def described(q, k, v, block_table, lengths, options):
    """The arguments of `get_scheduler_metadata` that suit a call."""
    return options | {
        "batch_size": len(lengths),
        "num_heads_q": q.shape[-2],
        "num_heads_kv": k.shape[-2],
        "headdim": q.shape[-1],
        "headdim_v": v.shape[-1],
        "cache_seqlens": lengths.tolist(),
        "qkv_dtype": q.dtype,
        "page_size": None if block_table is None else k.shape[1],
    }


@pytest.fixture
def flash_attention(monkeypatch):
    """Installs the stand-in, and gives the dtype, splits and use of a schedule of its calls."""
    settings = set()

    def get_scheduler_metadata(cache_seqlens, **options):
        return options | {"cache_seqlens": cache_seqlens.tolist()}

    def flash_attn_varlen_func(
        q, k, v, *, fa_version, cu_seqlens_k=None, seqused_k=None, block_table=None, **options
    ):
        schedule, starts = options.pop("scheduler_metadata", None), options["cu_seqlens_q"]
        lengths = cu_seqlens_k.diff() if block_table is None else seqused_k
        assert (fa_version, k.dtype, v.dtype) == (3, q.dtype, q.dtype)
        assert {starts.dtype, lengths.dtype} == {torch.int32}
        assert options["max_seqlen_q"] == starts.diff().max()
        assert options["max_seqlen_k"] == lengths.max()
        assert schedule in (None, described(q, k, v, block_table, lengths, options))
        settings.add((q.dtype, options["num_splits"], schedule is not None))

        qkv = (x.bfloat16() for x in (q, k, v))
        shared = {"cu_seqlens_q": starts, "causal": options["causal"]}
        if block_table is None:
            return reference.attention(*qkv, cu_seqlens_k=cu_seqlens_k, **shared)
        assert block_table.dtype == torch.int32
        return reference.paged_attention(*qkv, block_table, lengths, **shared)

    library = SimpleNamespace(
        flash_attn_varlen_func=flash_attn_varlen_func, get_scheduler_metadata=get_scheduler_metadata
    )
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", library)
    return settings


@pytest.mark.parametrize("shape", [CAUSAL, CROSS], ids=str)
def test_prefill_leaves_out_a_peer_that_cannot_run(flash_attention, shape):
    result = suite.prefill(shape, PEERS, CPU)
    assert set(result.values) == {OURS, FA3}
    assert result.notes[0].startswith("eager with SDPA's cuDNN back end left out")
    assert result.notes[1].startswith(f"{FA3} ran with num_splits=0")
    assert flash_attention == {(torch.bfloat16, 0, False), (torch.bfloat16, 0, True)}


def test_fp8_prefill_notes_the_errors_and_is_compared_with_bf16(flash_attention):
    result = suite.fp8_prefill(CAUSAL, PEERS, CPU)
    assert result.speedups_over == [OURS_IN_BF16, FA3]
    assert [note.partition(" has a relative error of ")[0] for note in result.notes[:2]] == [
        OURS,
        FA3,
    ]
    assert flash_attention == {(E4M3, 0, False), (E4M3, 0, True)}


@both_caches
def test_paged_decode_tries_every_setting_of_its_peer(flash_attention, cache_dtype):
    result = suite.paged_decode(cache_dtype, DECODE, PEERS, CPU)
    assert set(result.values) == {OURS, FA3, READ}
    assert result.bytes_moved == 2 * 64 * 2 * (64 + 64) * cache_dtype.itemsize
    assert flash_attention == {
        (cache_dtype, splits, scheduled) for splits in (0, 1, 32) for scheduled in (False, True)
    }


@both_caches
def test_paged_prefill_is_compared_with_unpaged(default_device, cache_dtype):
    result = suite.paged_prefill(cache_dtype, CAUSAL, PEERS, default_device)
    assert set(result.values) == {OURS, suite.UNPAGED}
    assert result.flops == 4 * 2 * 48 * 48 * 4 * 64 // 2


@pytest.mark.parametrize("shape", [CAUSAL, DECODE], ids=str)
def test_the_cpu_is_compared_with_sdpa(shape):
    result = suite.on_cpu(shape, PEERS, CPU)
    assert set(result.values) == {OURS, "eager"}
    assert not any("left out" in note for note in result.notes)


def test_a_kernel_that_misses_the_last_key_is_not_timed(monkeypatch):
    def short(q, k, v, causal, precision):
        output = reference.attention(q, k, v, causal=True)
        output[:, -1:] = reference.attention(q[:, -1:], k[:, :-1], v[:, :-1])
        return output

    monkeypatch.setattr(spotweld, "attention", short)
    with pytest.raises(AssertionError, match="spotweld is off by"):
        suite.prefill(CAUSAL, (), CPU)


@both_caches
@pytest.mark.parametrize("with_rope", [False, True])
def test_a_cache_write_counts_only_the_slots_it_fills(default_device, cache_dtype, with_rope):
    result = cache_and_merge.CacheWrite(5, cache_dtype, with_rope, pages=4).run(default_device)
    assert set(result.values) == {OURS, COPY, *["two calls"] * with_rope}
    write = 5 * (2 * 8 * 128 * (2 + cache_dtype.itemsize) + 8)
    rope = 5 * ((2 * 32 + 8) * 128 * 2 + 128 * 4) + 2 * 128 * 2
    assert result.bytes_moved == write + rope * with_rope


def test_a_merge_is_compared_with_a_copy(default_device):
    result = cache_and_merge.merge(5, default_device)
    assert set(result.values) == {OURS, COPY}
    assert result.bytes_moved == 3 * 5 * 32 * (128 * 2 + 4)


def test_pages_are_shuffled():
    _, block_table = shapes.paged(shapes.decode(2, 256).inputs(CPU), E4M3)
    pages = block_table.flatten().tolist()
    assert pages != sorted(pages) == list(range(32))


def test_every_case_has_a_name_of_its_own_and_whole_pages(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    names = [(case.table, case.name) for case in suite.cases(Options(PEERS, torch.device("cuda")))]
    assert len(names) == len(set(names))
    assert all(shape.keys % shapes.PAGE_SIZE == 0 for shape in shapes.PREFILL + shapes.DECODE)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("measure", "shape", "other"),
    [
        (suite.prefill, CAUSAL, "eager"),
        (suite.portable, CAUSAL, "eager"),
        (suite.fp8_prefill, CAUSAL, OURS_IN_BF16),
        (partial(suite.paged_decode, E4M3), DECODE, READ),
    ],
)
def test_the_gpu_cases_run_in_cuda_graphs(measure, shape, other):
    assert set(measure(shape, ("eager",), torch.device("cuda:0")).values) == {OURS, other}
