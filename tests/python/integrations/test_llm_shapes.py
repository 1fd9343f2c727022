"""The core operators together, by positional calls at a transformer's sizes."""

import pytest
import torch

import checks
import spotweld
from helpers import DTYPES, short_name


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_a_layers_worth_of_calls(dtype, default_device):
    x = torch.randn(2, 1024, 4096, device=default_device, dtype=dtype)
    weight = torch.ones(4096, device=default_device, dtype=dtype)
    last = x[:, -4:]
    checks.check_rmsnorm(spotweld.rmsnorm(x, weight, eps=1e-6)[:, -4:], last, weight)
    checks.check_layernorm(
        spotweld.layernorm(x, weight, weight)[:, -4:], last, weight=weight, bias=weight
    )
    checks.check_softmax(spotweld.softmax(x, -1)[:, -4:], last)
    checks.check_gelu(spotweld.gelu(x)[:, -4:], last)
    checks.check_gelu(spotweld.gelu(x, approximate="tanh")[:, -4:], last, approximate="tanh")
    checks.check_swiglu(spotweld.swiglu(x)[:, -4:], last)

    q, k = torch.randn(2, 2, 1024, 16, 64, device=default_device, dtype=dtype)
    cos, sin = spotweld.precompute_rope_embeddings(1024, 64, device=default_device)
    checks.check_rope(spotweld.apply_rotary_pos_emb(q, k, cos, sin), q, k, cos, sin)
