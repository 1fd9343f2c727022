"""Calls on latent caches, and checks of their results."""

import torch

from helpers import FP32_ROUNDOFF, assert_rounded_once, raw
from spotweld import dsa, reference

EXTRA_BYTES = {
    "plain": lambda width: 0,
    "with_rope": lambda width: 64,
    "tiled": lambda width: width // 32 + 128,
}
"""By layout, what an entry has after the latent's codes."""


def blank_cache(entry, device, pages=3, page_size=5):
    """Full of NaN bytes."""
    return torch.full((pages, page_size, entry), 0xFF, dtype=torch.uint8, device=device)


def write_arguments(layout, shape, device, dtype=torch.bfloat16, scale=0.037):
    """For latents of `shape`, whose tiles differ in size. Every third token is padding."""
    *leading, width = shape
    tokens = torch.Size(leading).numel()
    cache = blank_cache(width + EXTRA_BYTES[layout](width), device, pages=tokens // 5 + 2)
    slots = torch.randperm(5 * len(cache))[:tokens]
    slots[1::3] = -1
    sizes = 0.2 ** (torch.arange(width) // 128 % 4)
    tensors = {"kv": torch.randn(shape).to(dtype), "weight": (torch.randn(width) * sizes).to(dtype)}
    if layout != "plain":
        tensors["rope"] = torch.randn(*leading, 64).to(dtype)
    tensors |= {"slots": slots.view(leading), "cache": cache}
    arguments = {name: tensor.to(device) for name, tensor in tensors.items()}
    return arguments | {"eps": 1e-5, "scale": 1.0 if layout == "tiled" else scale}


def gather_arguments(written):
    """For what a write with these arguments stored."""
    kept = {name: written[name] for name in ("cache", "slots", "scale")}
    return kept | {"width": written["kv"].shape[-1], "with_rope": written.get("rope") is not None}


def write_call(layout, tokens, dtype, device):
    """The plain layout comes in the other forms: an FP8 cache, and a scale on the device."""
    arguments = write_arguments(layout, (tokens, 512), device, dtype)
    if layout == "plain":
        arguments["scale"] = torch.tensor([0.1], device=device)
        arguments["cache"] = arguments["cache"].view(torch.float8_e4m3fn).clone()
    return arguments


def gather_call(layout, tokens, dtype, device):
    written = write_call(layout, tokens, dtype, device)
    dsa.latent_write(**written)
    return gather_arguments(written) | {"dtype": dtype}


def check_write(write, arguments):
    """Runs it. Each byte must be the reference's, for a norm within 18 FP32 roundings of FP64's."""
    weight = arguments["weight"]
    low, high = (
        raw(reference.latent_write(**{**arguments, "weight": bound}))
        for error in (-18 * FP32_ROUNDOFF, 18 * FP32_ROUNDOFF)
        for bound in [None if weight is None else weight.double() * (1 + error)]
    )
    actual = raw(write(**arguments))
    wrong = (actual != low) & (actual != high)
    assert not wrong.any(), f"{int(wrong.sum())} bytes differ, from {wrong.nonzero()[0].tolist()}"


def check_gather(result, **arguments):
    exact = reference.latent_gather(**arguments)
    assert_rounded_once(result, exact, FP32_ROUNDOFF * exact.abs())
