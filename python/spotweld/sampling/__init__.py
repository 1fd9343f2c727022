"""Drawing tokens from logits. docs/sampling.md has the rules in full."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from spotweld._core import dispatch
from spotweld.sampling._options import fresh_seed, integer, key, one_per_row, real

__all__ = ["SampleInfo", "sample", "sample_with_info", "top_k_sampling", "top_p_sampling"]

_NATIVE = {
    "sample": dispatch.define("sample"),
    "sample_with_info": dispatch.define("sample_with_info"),
}
_top_k_sampling = dispatch.define("top_k_sampling")
_top_p_sampling = dispatch.define("top_p_sampling")


class SampleInfo(NamedTuple):
    ids: Tensor
    logprob: Tensor
    """Float32: the token's log-probability with no temperature or filter. NaN if not `valid`."""
    valid: Tensor
    """Bool: False for the rows that got id 0 in place of a draw."""


def _launch(
    operator: str,
    logits: Tensor,
    filters: tuple[object, object, object, object],
    randomness: tuple[object, object, Generator | None],
    outputs: tuple[Tensor, ...],
    user_outputs: bool,
) -> None:
    temperatures, temperature = real(operator, "temperature", filters[0])
    top_ks, top_k = integer(operator, "top_k", filters[1])
    top_ps, top_p = real(operator, "top_p", filters[2])
    min_ps, min_p = real(operator, "min_p", filters[3])
    (seeds, seed), (offsets, offset) = key(operator, logits, *randomness)
    _NATIVE[operator](
        (logits, temperatures, top_ks, top_ps, min_ps, seeds, offsets, *outputs),
        (temperature, top_k, top_p, min_p, seed, offset),
        user_outputs,
    )


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws a token id from each row of `logits`, as int64.

    Each option is a number, or a tensor on the same device with no dimensions or with an element
    for each row. They apply in the order below, and keep or drop equal logits together.

    Args:
        logits: `[..., vocabulary]`, as float32, float16 or bfloat16.
        temperature: Divides the logits. Below 1e-5, the token is the first of the largest.
        top_k: Keeps a token if fewer than this many are larger. Zero or less keeps all.
        top_p: Keeps a token if the larger ones have less than this share of what `top_k` left.
            The largest always stay.
        min_p: Keeps a token that is at least this many times as likely as the likeliest.
        seed: Replaces PyTorch's generator. With one for each row, a row's token does not depend on
            the rest of the batch or on its place there.
        offset: Required with `seed`. The same pair draws the same token, so advance it by 1 each
            step. While a CUDA graph is captured, one of the two must be a tensor.
        generator: Where to get a seed, if not from the device's default generator.

    Raises:
        ValueError: A row has a NaN, is all -inf, or has an option out of range in a tensor. On a
            GPU that row gets id 0, and `spotweld.check()` or a later call raises the error.
    """
    ids = one_per_row("sample", logits, torch.int64) if out is None else out
    filters = (temperature, top_k, top_p, min_p)
    _launch("sample", logits, filters, (seed, offset, generator), (ids,), out is not None)
    return ids


def sample_with_info(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    generator: Generator | None = None,
    out: tuple[Tensor | None, Tensor | None, Tensor | None] | None = None,
) -> SampleInfo:
    """`sample`, with each token's log-probability and whether its row could be drawn from.

    A row that could not raises nothing, so read `valid`.
    """
    operator = "sample_with_info"
    given = (None, None, None) if out is None else out
    if not isinstance(given, tuple | list) or len(given) != 3:
        kind = type(out).__name__
        raise ValueError(f"{operator}: out must be a triple (ids, logprob, valid), got {kind}")
    ids, logprob, valid = (
        one_per_row(operator, logits, dtype) if tensor is None else tensor
        for tensor, dtype in zip(given, (torch.int64, torch.float32, torch.bool), strict=True)
    )
    filters = (temperature, top_k, top_p, min_p)
    outputs = (ids, logprob, valid)
    _launch(operator, logits, filters, (seed, offset, generator), outputs, out is not None)
    return SampleInfo(ids, logprob, valid)


def top_k_sampling(
    logits: Tensor,
    k: int | Tensor,
    temperature: float | Tensor = 1.0,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`sample(logits, top_k=k, temperature=temperature)`."""
    operator = "top_k_sampling"
    ks, k = integer(operator, "k", k)
    temperatures, temperature = real(operator, "temperature", temperature)
    ids = one_per_row(operator, logits, torch.int64) if out is None else out
    seed = fresh_seed(operator, logits, generator)
    _top_k_sampling((logits, ks, temperatures, seed, ids), (k, temperature), out is not None)
    return ids


def top_p_sampling(
    logits: Tensor,
    p: float | Tensor,
    temperature: float | Tensor = 1.0,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`sample(logits, top_p=p, temperature=temperature)`."""
    operator = "top_p_sampling"
    ps, p = real(operator, "p", p)
    temperatures, temperature = real(operator, "temperature", temperature)
    ids = one_per_row(operator, logits, torch.int64) if out is None else out
    seed = fresh_seed(operator, logits, generator)
    _top_p_sampling((logits, ps, temperatures, seed, ids), (p, temperature), out is not None)
    return ids
