"""Calls of `merge_attention`, and the check of its results."""

import torch

from helpers import FP32_ROUNDOFF, assert_rounded_once
from spotweld import reference


def merge_call(tokens, dtype, device, heads=3, width=64):
    arguments = {}
    for part in "ab":
        arguments[f"out_{part}"] = torch.randn(tokens, heads, width, device=device).to(dtype)
        arguments[f"lse_{part}"] = 3 * torch.randn(tokens, heads, device=device)
    return arguments


def check_merge(result, out_a, lse_a, out_b, lse_b):
    """For finite LSEs. Rounding their difference changes the smaller weight in proportion to that
    difference. Then come ten roundings: the exponential, the division, the products and the sum."""
    out, lse = reference.merge_attention(out_a, lse_a, out_b, lse_b)
    assert [part.dtype for part in result] == [out_a.dtype, torch.float32]
    roundings = 10 + (lse_a.double() - lse_b).abs().clamp(max=104)  # exp(-104) is 0 in FP32.
    size, _ = reference.merge_attention(out_a.abs(), lse_a, out_b.abs(), lse_b)
    assert_rounded_once(result[0], out, FP32_ROUNDOFF * roundings[..., None] * size)
    assert_rounded_once(result[1], lse, 4 * FP32_ROUNDOFF)
