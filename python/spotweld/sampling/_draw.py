"""The operators that draw one token from each row."""

from typing import Literal, NamedTuple, Unpack, overload

import torch
from torch import Generator, Tensor

from spotweld._core import dispatch
from spotweld.sampling._options import (
    DrawOptions,
    integer,
    key_arguments,
    one_per_row,
    option_arguments,
    real,
)

_sample = dispatch.define("sample")
_sample_with_info = dispatch.define("sample_with_info")
_top_k_sampling = dispatch.define("top_k_sampling")
_top_p_sampling = dispatch.define("top_p_sampling")

_MAX_TOP_LOGPROBS = 64
_Buffers = tuple[Tensor | None, ...] | None


class SampleInfo(NamedTuple):
    """The result of `sample_with_info`, with an element for each row.

    Attributes:
        ids: The tokens, as int64.
        logprob: Each token's float32 log-probability under the raw logits. Of all the options, only
            `token_mask` changes it. It is NaN where `valid` is False.
        valid: False for a row that had no token to draw. Its id is 0.
    """

    ids: Tensor
    logprob: Tensor
    valid: Tensor


class SampleInfoWithTop(NamedTuple):
    """The result of `sample_with_info` with `top_logprobs=n`: a `SampleInfo`'s fields and two more.

    Attributes:
        top_ids: The `n` likeliest tokens of each row, as int64 `[..., n]`. The likeliest comes
            first, and among equals the lowest id. It is -1 where a row has no more tokens.
        top_logprobs: Their float32 log-probabilities, defined as `logprob` is. They are -inf where
            a row has no more tokens, and NaN in a row that has a NaN or no token at all.
    """

    ids: Tensor
    logprob: Tensor
    valid: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draws a token from each row of `logits`, and returns the ids as int64.

    The mask, the bias and the penalties apply first, with each step rounded to float32. Then come
    the temperature, `top_k`, `top_p` and `min_p`, in that order. All of it is one launch.

    A scalar option is a number, or a tensor on the same device that has no dimensions or one
    element for each row. Real options are rounded to float32, and integer tensors are int32 or
    int64. The leading dimensions of a mask, a bias or the counts broadcast to those of `logits`.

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
        logit_bias: `[..., vocabulary]`, added to the logits. A bias of -inf bans a token.
        token_mask: The tokens that may be drawn, as int32 `[..., ceil(vocabulary / 32)]`. This is
            xgrammar's layout, and `pack_token_mask` makes it from flags.
        token_counts: How often each token has been generated, as int32 `[..., vocabulary]`. The
            call does not update it. A negative count is read as 0.
        prompt_mask: The tokens of the prompt, in the layout of `token_mask`.
        repetition_penalty: For a token that is in the prompt or has been generated, divides a
            positive logit and multiplies any other. It needs `token_counts` or `prompt_mask`.
        presence_penalty: Subtracted once if the token has been generated. It needs `token_counts`.
        frequency_penalty: Subtracted for each time that the token has been generated. It needs
            `token_counts`.
        seed: With one seed, each row draws from its own subsequence, chosen by the row's number.
            With a seed for each row, a row's token does not depend on the rest of the batch.
            Without a seed, one is drawn from PyTorch's generator, which gives a new draw on each
            replay of a CUDA graph. That costs a launch, except in eager mode with a single thread.
        offset: Required with `seed`. The same pair draws the same token, so add 1 at each step. In
            a CUDA graph it must be a tensor, or every replay would repeat the draw.
        generator: The generator to use when there is no `seed`. `torch.compile` compiles the call
            once for each generator object.
        out: Where to write the ids.

    Raises:
        ValueError: A row has a NaN or no token left to draw, a temperature is negative or NaN,
            `top_p` or `min_p` is outside 0 to 1, a penalty is not finite, or `repetition_penalty`
            is not above 0. For values inside a GPU tensor, see `spotweld.check`.
    """
    operator = "sample"
    ids = one_per_row(operator, logits, torch.int64) if out is None else out
    tensors, numbers = option_arguments(
        operator,
        (temperature, top_k, top_p, min_p),
        (logit_bias, token_mask, token_counts, prompt_mask),
        (repetition_penalty, presence_penalty, frequency_penalty),
    )
    key_tensors, key_numbers = key_arguments(operator, logits, seed, offset, generator)
    _sample((logits, *tensors, *key_tensors, ids), numbers + key_numbers, out is not None)
    return ids


@overload
def sample_with_info(  # type: ignore[overload-overlap]
    logits: Tensor,
    *,
    top_logprobs: Literal[0] = 0,
    out: _Buffers = None,
    **options: Unpack[DrawOptions],
) -> SampleInfo: ...
@overload
def sample_with_info(
    logits: Tensor, *, top_logprobs: int, out: _Buffers = None, **options: Unpack[DrawOptions]
) -> SampleInfoWithTop: ...
def sample_with_info(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    logit_bias: Tensor | None = None,
    token_mask: Tensor | None = None,
    token_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
    top_logprobs: int = 0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    generator: Generator | None = None,
    out: _Buffers = None,
) -> SampleInfo | SampleInfoWithTop:
    """Draws tokens as `sample` does, and returns a `SampleInfo`.

    With `top_logprobs` from 1 to 64, the same launch also finds that many of each row's likeliest
    tokens, and the result is a `SampleInfoWithTop`.

    A row with no token to draw, or with a bad value in an option's tensor, raises no error here.
    Read `valid` to find such rows. `out` has a buffer or None for each field of the result.
    """
    operator = "sample_with_info"
    count = dispatch.require_integer(operator, "top_logprobs", top_logprobs)
    if not 0 <= count <= _MAX_TOP_LOGPROBS:
        expected = f"from 0 to {_MAX_TOP_LOGPROBS}"
        raise ValueError(f"{operator}: top_logprobs must be {expected}, got {count}")
    results = _info_buffers(operator, logits, count, out)
    tensors, numbers = option_arguments(
        operator,
        (temperature, top_k, top_p, min_p),
        (logit_bias, token_mask, token_counts, prompt_mask),
        (repetition_penalty, presence_penalty, frequency_penalty),
    )
    key_tensors, key_numbers = key_arguments(operator, logits, seed, offset, generator)
    outputs = results if count else (*results, None, None)
    _sample_with_info(
        (logits, *tensors, *key_tensors, *outputs), numbers + key_numbers, out is not None
    )
    return SampleInfoWithTop(*results) if count else SampleInfo(*results)


def _info_buffers(operator: str, logits: Tensor, count: int, out: _Buffers) -> list[Tensor]:
    rows = dispatch.require_tensor(operator, "logits", logits).shape[:-1]
    forms: list[tuple[tuple[int, ...], torch.dtype]]
    forms = [(rows, torch.int64), (rows, torch.float32), (rows, torch.bool)]
    if count:
        forms += [((*rows, count), torch.int64), ((*rows, count), torch.float32)]
    if out is None:
        return [logits.new_empty(shape, dtype=dtype) for shape, dtype in forms]
    if not isinstance(out, tuple | list) or len(out) != len(forms):
        expected = "a triple (ids, logprob, valid)"
        if count:
            expected = "a tuple (ids, logprob, valid, top_ids, top_logprobs)"
        raise ValueError(f"{operator}: out must be {expected}, got {type(out).__name__}")
    buffers = [
        logits.new_empty(shape, dtype=dtype) if given is None else given
        for given, (shape, dtype) in zip(out, forms, strict=True)
    ]
    # The native operator reads the count from this shape.
    if count and dispatch.require_tensor(operator, "out.top_ids", buffers[3]).shape != forms[3][0]:
        expected, actual = str([*rows, count]), list(buffers[3].shape)
        raise ValueError(f"{operator}: out.top_ids shape must be {expected}, got {actual}")
    return buffers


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
    key_tensors, key_numbers = key_arguments(operator, logits, None, None, generator)
    tensors = (logits, ks, temperatures, *key_tensors, ids)
    _top_k_sampling(tensors, (k, temperature, *key_numbers), out is not None)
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
    key_tensors, key_numbers = key_arguments(operator, logits, None, None, generator)
    tensors = (logits, ps, temperatures, *key_tensors, ids)
    _top_p_sampling(tensors, (p, temperature, *key_numbers), out is not None)
    return ids
