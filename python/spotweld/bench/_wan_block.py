"""One block of Wan 2.2 TI2V 5B with random weights, stock and accelerated."""

import copy
import math
from functools import partial

import torch

import spotweld
from spotweld.bench._case import OURS, Result
from spotweld.bench._timing import time_contenders

_WIDTH, _HEADS, _FFN_WIDTH, _TEXT_TOKENS = 3072, 24, 14336, 512
_GRID = (31, 22, 40)  # Frames, height and width in tokens, of 121 frames at 1280 x 704.


def race(device: torch.device) -> Result:
    from diffusers.models.transformers import transformer_wan as wan

    tokens = math.prod(_GRID)
    with device:
        stock = wan.WanTransformerBlock(_WIDTH, _FFN_WIDTH, _HEADS, cross_attn_norm=True)
        rope = wan.WanRotaryPosEmbed(_WIDTH // _HEADS, (1, 1, 1), max_seq_len=1024)
        video, text = (torch.randn(1, n, _WIDTH).bfloat16() for n in (tokens, _TEXT_TOKENS))
        temb = 0.5 * torch.randn(1, tokens, 6, _WIDTH).bfloat16()
        inputs = (video, text, temb, rope(torch.empty(1, 1, *_GRID)))
    for layer in (stock.attn1, stock.attn2, stock.ffn):  # from_pretrained keeps the rest in FP32.
        layer.bfloat16()
    fused = spotweld.accelerate(copy.deepcopy(stock))
    expected = stock(*inputs).float()
    assert (fused(*inputs) - expected).norm() < 0.01 * expected.norm()

    calls = {OURS: [partial(fused, *inputs)], "eager": [partial(stock, *inputs)]}
    times = time_contenders(calls, device, wall=True)
    return Result({name: microseconds / 1e3 for name, microseconds in times.items()})
