"""Drawing tokens from logits, exactly and without sorting them."""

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
    """The result of `sample_with_info`, with an element for each row.

    Attributes:
        ids: The tokens, as int64.
        logprob: Each token's float32 log-probability under the raw logits, before the temperature
            and the filters. It is NaN where `valid` is False.
        valid: False for a row that had no token to draw. Its id is 0.
    """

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
    """Draws a token from each row of `logits`, and returns the ids as int64.

    The temperature and the three filters apply in the order below. Each option is a number, or a
    tensor on the same device that has no dimensions or one element for each row. Real options are
    rounded to float32, and integer tensors are int32 or int64.

    Equal logits are kept or dropped together, so `top_k=50` keeps more than 50 tokens if the 50th
    has ties, as is common in BF16. (transformers' top-k does the same, but its top-p splits ties.)
    A logit of -inf is never drawn, and logits of +inf share all the probability equally.

    Probabilities are summed in fixed point, so a token does not depend on how the work is split.
    Their resolution, relative to the likeliest token, is 2^-46 for a vocabulary of 151936 and 2^-39
    for one of 2^24. The random numbers come from Philox4x32-10. The CPU and the GPU round
    exponentials differently, so in rare cases one seed draws different tokens on each.

    Args:
        logits: `[..., vocabulary]`, with a vocabulary of up to 2^24.
        temperature: Divides the logits, and is capped at 1e37. Below 1e-5, the row is greedy: its
            token is the first of the largest logits.
        top_k: Keeps a token if fewer than `top_k` logits are larger. Zero or less keeps all.
        top_p: Keeps a token if the likelier ones hold less than this share of the probability that
            `top_k` left. The likeliest token always stays.
        min_p: Keeps a token that is at least `min_p` times as likely as the likeliest.
        seed: With one seed, each row draws from its own subsequence, chosen by the row's number.
            With a seed for each row, a row's token does not depend on the rest of the batch.
            Without a seed, one is drawn from PyTorch's generator, which costs a launch and gives a
            new draw on each replay of a CUDA graph.
        offset: Required with `seed`. The same pair draws the same token, so add 1 at each step. In
            a CUDA graph it must be a tensor, or every replay would repeat the draw.
        generator: The generator to use when there is no `seed`. `torch.compile` compiles the call
            once for each generator object.
        out: Where to write the ids.

    Raises:
        ValueError: A row has a NaN or is all -inf, a temperature is negative or NaN, or `top_p` or
            `min_p` is outside 0 to 1. For values inside a GPU tensor, see `spotweld.check`.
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
    """Draws tokens as `sample` does, and returns a `SampleInfo`.

    A row with no token to draw, or with a bad value in an option's tensor, raises no error here.
    Read `valid` to find such rows. `out` has a buffer or None for each field of the result.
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
    """Calls `sample(logits, top_k=k, temperature=temperature)`, under AITER's name."""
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
    """Calls `sample(logits, top_p=p, temperature=temperature)`, under AITER's name."""
    operator = "top_p_sampling"
    ps, p = real(operator, "p", p)
    temperatures, temperature = real(operator, "temperature", temperature)
    ids = one_per_row(operator, logits, torch.int64) if out is None else out
    seed = fresh_seed(operator, logits, generator)
    _top_p_sampling((logits, ps, temperatures, seed, ids), (p, temperature), out is not None)
    return ids
