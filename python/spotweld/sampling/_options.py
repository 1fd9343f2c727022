"""Turns a sampler's options into the arguments of a native operator, which validates them.

Each option becomes two arguments: a tensor or None, and the number to use if the tensor is None.
"""

from numbers import Integral
from typing import TypedDict

import torch
from torch import Generator, SymInt, Tensor

from spotweld._core.dispatch import (
    Scalars,
    Tensors,
    as_int64,
    from_numpy,
    is_capturing,
    is_number,
    require_tensor,
)
from spotweld.sampling._generator import next_key


class DrawOptions(TypedDict, total=False):
    """The keywords that the overloads of `sample_with_info` share."""

    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    logit_bias: Tensor | None
    token_mask: Tensor | None
    token_counts: Tensor | None
    prompt_mask: Tensor | None
    repetition_penalty: float | Tensor
    presence_penalty: float | Tensor
    frequency_penalty: float | Tensor
    seed: int | Tensor | None
    offset: int | Tensor | None
    generator: Generator | None


def real(operator: str, name: str, value: object) -> tuple[Tensor | None, float]:
    if type(value) is float:
        return None, value
    if isinstance(value, Tensor):
        return value, 0.0
    if is_number(value):
        return None, from_numpy(value)
    raise ValueError(f"{operator}: {name} must be a number or a tensor, got {type(value).__name__}")


def integer(operator: str, name: str, value: object) -> tuple[Tensor | None, int]:
    """Parses an integer option. An unsigned 64-bit value is reinterpreted as a signed one."""
    if type(value) is not int:
        if isinstance(value, Tensor):
            return (value.view(torch.int64) if value.dtype == torch.uint64 else value), 0
        value = from_numpy(value)
        if not isinstance(value, (Integral, SymInt)):
            kind = type(value).__name__
            raise ValueError(f"{operator}: {name} must be an integer or a tensor, got {kind}")
    number: int = value if isinstance(value, (int, SymInt)) else int(value)  # type: ignore[assignment]
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{operator}: {name} must be within 64 bits, got {number}")
    return None, as_int64(number)


def option_arguments(
    operator: str,
    filters: tuple[object, object, object, object],
    operands: Tensors,
    penalties: tuple[object, object, object],
) -> tuple[Tensors, Scalars]:
    """Returns the tensors and the numbers of all the options, which come in `sample`'s order."""
    temperature, top_k, top_p, min_p = filters
    repetition, presence, frequency = penalties
    temperatures = top_ps = min_ps = repetitions = presences = frequencies = None
    # Most options are floats, for which the calls of `real` would slow an eager call.
    if type(temperature) is not float:
        temperatures, temperature = real(operator, "temperature", temperature)
    top_ks, top_k = integer(operator, "top_k", top_k)
    if type(top_p) is not float:
        top_ps, top_p = real(operator, "top_p", top_p)
    if type(min_p) is not float:
        min_ps, min_p = real(operator, "min_p", min_p)
    if type(repetition) is not float:
        repetitions, repetition = real(operator, "repetition_penalty", repetition)
    if type(presence) is not float:
        presences, presence = real(operator, "presence_penalty", presence)
    if type(frequency) is not float:
        frequencies, frequency = real(operator, "frequency_penalty", frequency)
    return (
        (temperatures, top_ks, top_ps, min_ps, *operands, repetitions, presences, frequencies),
        (temperature, top_k, top_p, min_p, repetition, presence, frequency),
    )


def key_arguments(
    operator: str, logits: Tensor, seed: object, offset: object, generator: Generator | None
) -> tuple[Tensors, Scalars]:
    """Returns the tensors and the numbers of the seed and the offset."""
    if seed is None:
        if offset is not None:
            raise ValueError(f"{operator}: seed must be given with an offset, got None")
        return next_key(operator, logits, generator)
    if generator is not None:
        raise ValueError(f"{operator}: generator must be None with a seed, got {generator}")
    seeds = integer(operator, "seed", seed)
    if offset is None:
        raise ValueError(
            f"{operator}: offset must be given with a seed, got None. The same pair draws the same "
            "token, so pass the number of the step, or use a seeded generator= in place of both."
        )
    offsets = integer(operator, "offset", offset)
    # The native code refuses two numbers during capture. It cannot check this case, because a
    # user's seed tensor looks like the one from `next_key`, which changes on each replay.
    if seeds[0] is not None and offsets[0] is None and is_capturing(seeds[0]):
        raise ValueError(
            f"{operator}: offset must be a tensor in a CUDA graph, or every replay would repeat "
            "the draw, got a number"
        )
    return (seeds[0], offsets[0]), (seeds[1], offsets[1])


def one_per_row(operator: str, logits: Tensor, dtype: torch.dtype) -> Tensor:
    shape = require_tensor(operator, "logits", logits).shape
    rows = shape[0] if len(shape) == 2 else shape[:-1]  # PyTorch parses an int 1 µs sooner.
    return logits.new_empty(rows, dtype=dtype)
