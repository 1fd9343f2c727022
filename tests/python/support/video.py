"""Arguments for FlashInfer's fused QK norm and RoPE, on a small video."""

import torch

GRID, CHANNELS = (2, 3, 5), (44, 42, 42)


def video_arguments(tokens, heads, dtype, device):
    qkv = torch.randn(*tokens, sum(heads) * 128, device=device).to(dtype)
    weights = [torch.randn(count * 128, device=device).to(dtype) for count in heads[:2]]
    names = ["qkv", "q_weight", "k_weight", "ppf", "pph", "ppw"]
    names += [f"num_{axis}_channels" for axis in ("frame", "height", "width")]
    names += [f"num_heads_{name}" for name in "qkv"]
    return dict(zip(names, [qkv, *weights, *GRID, *CHANNELS, *heads], strict=True), head_dim=128)
