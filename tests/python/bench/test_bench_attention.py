"""`spotweld bench attention`. On a CPU, stand-ins take the place of the GPU kernels."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from spotweld.bench.families import attention
from spotweld.bench.families.attention import Attention
from spotweld.bench.harness.case import OURS, PEERS, Options

CPU = torch.device("cpu")
SMALL = Attention(queries=40, keys=24, heads=2)


def attend(q, k, v):
    """Takes `[B, tokens, heads, D]`, as the kernel does."""
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


@pytest.fixture
def _on_cpu(monkeypatch):
    def varlen(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k, **options):
        assert (max_seqlen_q, cu_seqlens_q.tolist()) == (40, [0, 40])
        assert (max_seqlen_k, cu_seqlens_k.tolist()) == (24, [0, 24])
        assert options == {"causal": False, "fa_version": 3}
        return attend(q[None], k[None], v[None])[0]

    library = SimpleNamespace(flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", library)
    monkeypatch.setattr(attention, "attend", attend)
    monkeypatch.setattr(attention, "rotation_size", lambda size: 2)


@pytest.mark.usefixtures("_on_cpu")
def test_the_peers_are_verified_and_one_that_cannot_run_is_left_out():
    result = SMALL.run(PEERS, CPU)
    assert set(result.values) == {OURS, "eager", "flash_attn_3"}
    assert result.flops == 4 * 40 * 24 * 2 * 128
    assert result.notes[0].startswith("cuDNN left out")
    assert result.notes[1:] == ["eager is SDPA's flash back end"]


@pytest.mark.usefixtures("_on_cpu")
def test_a_kernel_that_misses_a_key_is_not_timed(monkeypatch):
    monkeypatch.setattr(attention, "attend", lambda q, k, v: attend(q, k[:, :-1], v[:, :-1]))
    with pytest.raises(AssertionError, match="spotweld is off by"):
        SMALL.run((), CPU)


def test_the_kernel_runs_beside_both_back_ends_of_pytorch(gpu):
    if not list(attention.cases(Options((), gpu))):
        pytest.skip("this back end has no attention kernel")
    result = Attention(queries=1000, keys=512, heads=2).run(("eager",), gpu)
    assert set(result.values) == {OURS, "eager"}
    assert not any("left out" in note for note in result.notes)
