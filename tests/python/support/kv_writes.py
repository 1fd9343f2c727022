"""Calls that write a paged cache of keys and values, and checks of their results."""

from math import prod

import torch

import spotweld
from checks import check_rope
from helpers import assert_same_bits, raw
from spotweld import reference

E4M3 = torch.float8_e4m3fn
CACHE_ARGUMENTS = ("k_cache", "v_cache", "slots", "k_scale", "v_scale")


def blank(shape, dtype, device):
    """Full of NaN bytes."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    raw(tensor).fill_(-1)
    return tensor


def write_call(tokens, dtype, device, fp8=False, heads=2, widths=(32, 32), page_size=5):
    """`tokens` is a count or `(B, S)`, and every third one is padding.

    An FP8 cache has a scale for each head of k, and one for all of v. Both are so small that some
    values saturate.
    """
    leading = (tokens,) if isinstance(tokens, int) else tokens
    pages = prod(leading) // page_size + 2
    slots = torch.randperm(pages * page_size, device=device)[: prod(leading)].clone()
    slots[1::3] = -1
    arguments = {}
    for name, width in zip("kv", widths, strict=True):
        arguments[name] = torch.randn(*leading, heads, width, device=device).to(dtype)
        shape = (pages, page_size, heads, width)
        arguments[f"{name}_cache"] = blank(shape, E4M3 if fp8 else dtype, device)
    if fp8:
        arguments["k_scale"] = 0.003 + 0.003 * torch.rand(heads, device=device)
        arguments["v_scale"] = torch.tensor([0.0047], device=device)
    return arguments | {"slots": slots.view(leading)}


def check_write(result, **arguments):
    assert_same_bits(result, reference.write_kv_cache(**arguments))


def rope_call(tokens, dtype, device, norm="per head", pairs=None, q_heads=4, **options):
    """The arguments of `qk_norm_rope_and_cache`. The `options` are those of `write_call`."""
    written = write_call(tokens, dtype, device, **options)
    *leading, heads, width = written["k"].shape
    arguments = {"q": torch.randn(*leading, q_heads, width, device=device).to(dtype)}
    for name, count in (("q_weight", q_heads), ("k_weight", heads)):
        size = count * width if norm == "across heads" else width
        arguments[name] = torch.randn(size, device=device).to(dtype) if norm else None
    angles = 6 * torch.rand(50, pairs or width // 2, device=device)
    arguments |= {"cos": angles.cos(), "sin": angles.sin()}
    return arguments | written | {"position_ids": torch.randint(50, leading, device=device)}


def rope_and_cache(q_out, k_out, **arguments):
    """`qk_norm_rope_and_cache` as the table of operators needs it, returning all that it writes."""
    q, k = spotweld.qk_norm_rope_and_cache(**arguments, out=(q_out, k_out))
    return q, k, arguments["k_cache"], arguments["v_cache"]


def rope_call_with_buffers(tokens, dtype, device, **options):
    arguments = rope_call(tokens, dtype, device, **options)
    return arguments | {f"{name}_out": blank(arguments[name].shape, dtype, device) for name in "qk"}


def split_rope_call(arguments):
    """The arguments of the unfused rotation, and those of the write apart from the keys."""
    given = {name: value for name, value in arguments.items() if value is not None}
    write = {name: given.pop(name) for name in ("v", *CACHE_ARGUMENTS) if name in given}
    return given, write


def check_rope_and_cache(result, q_out, k_out, **arguments):
    rotation, write = split_rope_call(arguments)
    check_rope(result[:2], **rotation)
    check_write(result[2:], k=result[1], **write)
