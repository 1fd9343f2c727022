"""Runs a Wan 2.2 TI2V 5B block with random weights, stock and accelerated.

Prints how far each is from the same block in FP32, and how long each takes.
"""

import copy
import statistics
import time
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

import spotweld

WIDTH, HEADS, FFN_WIDTH = 3072, 24, 14336


def make_inputs(grid: tuple[int, int, int]) -> list[Any]:
    """Returns video tokens, text tokens, a modulation for each video token, and RoPE tables."""
    tokens = grid[0] * grid[1] * grid[2]
    rope = WanRotaryPosEmbed(WIDTH // HEADS, (1, 1, 1), max_seq_len=1024)
    return [
        torch.randn(1, tokens, WIDTH).bfloat16(),
        torch.randn(1, min(tokens, 512), WIDTH).bfloat16(),
        0.5 * torch.randn(1, tokens, 6, WIDTH).bfloat16(),
        rope(torch.empty(1, 1, *grid)),
    ]


def milliseconds(block: torch.nn.Module, inputs: list[Any]) -> float:
    start = time.perf_counter()
    block(*inputs)[0, 0, 0].item()  # Reading a value waits for the GPU.
    return (time.perf_counter() - start) * 1e3


def can_use_gpu() -> bool:
    if not torch.cuda.is_available():
        return False
    try:
        spotweld.modulated_layernorm(torch.ones(8, device="cuda"))
    except RuntimeError as error:  # Such as a build without nvcc.
        print(f"{error}\nRunning on the CPU instead.")
        return False
    return True


@torch.no_grad()
def main() -> None:
    gpu = can_use_gpu()
    grid = (31, 22, 40) if gpu else (2, 8, 8)  # On a GPU, 121 frames at 1280 x 704.
    torch.set_default_device("cuda" if gpu else "cpu")
    torch.manual_seed(0)
    inputs = make_inputs(grid)
    torch.set_default_device(None)
    device = inputs[0].device
    name = torch.cuda.get_device_name() if gpu else "the CPU"
    print(f"Wan 2.2 5B block in BF16, {inputs[0].shape[1]} tokens, on {name}")

    stock = WanTransformerBlock(WIDTH, FFN_WIDTH, HEADS, cross_attn_norm=True).to(device)
    for layer in (stock.attn1, stock.attn2, stock.ffn):  # from_pretrained keeps the rest in FP32.
        layer.bfloat16()
    blocks = {"stock": stock, "accelerated": spotweld.accelerate(copy.deepcopy(stock))}

    exact = copy.deepcopy(stock).float()(*(tensor.float() for tensor in inputs[:3]), inputs[3])
    errors = {key: (block(*inputs) - exact).norm() / exact.norm() for key, block in blocks.items()}
    rounds = [[milliseconds(b, inputs) for b in blocks.values()] for _ in range(9 if gpu else 3)]
    times = dict(zip(blocks, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    for key in blocks:
        print(f"{key:>12}: {times[key]:8.1f} ms, relative error against FP32 {errors[key]:.2e}")
    print(f"    speed-up: {times['stock'] / times['accelerated']:8.2f}x")
    if not gpu:
        print(
            "On a CPU the block is nearly all matmuls; `spotweld bench dit` times the norms alone."
        )


if __name__ == "__main__":
    main()
