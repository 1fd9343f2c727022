"""One block of Wan 2.2 TI2V 5B with random weights, stock and accelerated."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

import spotweld
from spotweld.bench._case import OURS, Result
from spotweld.bench._timing import time_contenders

_WIDTH, _HEADS, _FFN_WIDTH, _TEXT_TOKENS = 3072, 24, 14336, 512
GRID_720P = (31, 22, 40)
"""Frames, height and width in tokens, of 121 frames at 1280 x 704."""


def build(
    grid: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> tuple[nn.Module, tuple[Any, ...]]:
    """A stock block, and inputs for it with a timestep for each token."""
    from diffusers.models.transformers import transformer_wan as wan

    frames, height, width = grid
    tokens = frames * height * width
    with device:
        block: nn.Module = wan.WanTransformerBlock(_WIDTH, _FFN_WIDTH, _HEADS, cross_attn_norm=True)
        rope = wan.WanRotaryPosEmbed(_WIDTH // _HEADS, (1, 1, 1), max_seq_len=1024)
        inputs = (
            torch.randn(1, tokens, _WIDTH, dtype=dtype),
            torch.randn(1, _TEXT_TOKENS, _WIDTH, dtype=dtype),
            0.5 * torch.randn(1, tokens, 6, _WIDTH, dtype=dtype),
            rope(torch.empty(1, 1, frames, height, width)),
        )
    for name in ("attn1", "attn2", "ffn"):  # from_pretrained keeps the norms and table in FP32.
        block.get_submodule(name).to(dtype)
    return block.eval().requires_grad_(False), inputs


def milliseconds(
    blocks: dict[str, nn.Module], inputs: tuple[Any, ...], rounds: int = 9
) -> dict[str, float]:
    calls = {name: [partial(block, *inputs)] for name, block in blocks.items()}
    times = time_contenders(calls, inputs[0].device, wall=True, rounds=rounds)
    return {name: microseconds / 1e3 for name, microseconds in times.items()}


def race(device: torch.device) -> Result:
    stock, inputs = build(GRID_720P, torch.bfloat16, device)
    fused = spotweld.accelerate(copy.deepcopy(stock))
    expected = stock(*inputs).float()
    assert (fused(*inputs) - expected).norm() < 0.01 * expected.norm()
    return Result(milliseconds({OURS: fused, "eager": stock}, inputs))
