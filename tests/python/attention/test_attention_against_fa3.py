"""Our error is no more than 1.5 times that of FlashAttention-3, in the build that vLLM ships."""

import pytest
import torch

from attention_calls import Sequence, exact, packed, random_sequences, relative_rms_error, run
from helpers import DTYPES, HAS_WGMMA, short_name


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short_name)
@pytest.mark.parametrize("sharpness", [1, 8], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    "lengths", [[(2048, 2048)], [(1, 8192), (1, 3000), (1, 500)] * 2], ids=["prefill", "decode"]
)
def test_the_error_is_near_flashattention_3s(dtype, sharpness, lengths, gpu):
    if not HAS_WGMMA:
        pytest.skip("FlashAttention-3 needs Hopper")
    flash_attention = pytest.importorskip("vllm.vllm_flash_attn")
    sequences = random_sequences(gpu, lengths, dtype, heads=16, kv_heads=4, d=128, spread=0)
    call = packed([Sequence(sharpness * q, k, v) for q, k, v in sequences], causal=True)
    max_queries, max_keys = torch.tensor(lengths).amax(0).tolist()
    theirs = flash_attention.flash_attn_varlen_func(
        *(call[name] for name in "qkv"),
        max_queries,
        call["cu_seqlens_q"],
        max_keys,
        call["cu_seqlens_k"],
        causal=True,
        fa_version=3,
    )
    y = exact(call)[0]
    their_error = relative_rms_error(theirs, y)
    assert their_error < torch.finfo(dtype).eps  # Or it was not called as intended.
    assert relative_rms_error(run(call)[0], y) <= 1.5 * their_error
