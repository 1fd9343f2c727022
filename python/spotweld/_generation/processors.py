"""Finds the logits processors whose work `sample` can do.

Each function takes its processors off the end of a list. They are in the reverse of the order in
which `sample` works.
"""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from spotweld._generation.transfers import HOST

_FILTERS = {
    generation.MinPLogitsWarper: "min_p",
    generation.TopPLogitsWarper: "top_p",
    generation.TopKLogitsWarper: "top_k",
    generation.TemperatureLogitsWarper: "temperature",
}
"""Each has its value under the name of the option."""


class Ban(NamedTuple):
    """Tokens that cannot be drawn while the text is shorter than `until`."""

    tokens: list[int]
    until: float


class Penalty(NamedTuple):
    """A repetition penalty."""

    value: float
    covers: Tensor
    """`[1 or B, S]` booleans on the host: the tokens of the prompt to which it applies."""


def take_filters(processors: list[Any]) -> dict[str, float]:
    """The temperature and the filters, as options of `sample`."""
    options = {}
    for kind, name in _FILTERS.items():
        if processors and type(last := processors[-1]) is kind:
            removes = getattr(last, "filter_value", -inf) == -inf
            if removes and getattr(last, "min_tokens_to_keep", 1) == 1:
                options[name] = getattr(processors.pop(), name)
    return options


def take_bans(processors: list[Any]) -> list[Ban]:
    bans = []
    while processors:
        last = processors[-1]
        if type(last) is generation.MinLengthLogitsProcessor:
            tokens, until = last.eos_token_id, last.min_length
        elif type(last) is generation.MinNewTokensLengthLogitsProcessor:
            tokens, until = last.eos_token_id, last.prompt_length_to_skip + last.min_new_tokens
        elif type(last) is generation.SuppressTokensLogitsProcessor:
            tokens, until = last.suppress_tokens, inf
        else:
            break
        bans.append(Ban(tokens.flatten().tolist(), until))
        processors.pop()
    return bans


def take_penalty(processors: list[Any], prompt_ids: Tensor) -> Penalty | None:
    """None also if the penalty ignores some new tokens, because a step counts them all."""
    last: Any = processors[-1] if processors else None
    if type(last) is not generation.RepetitionPenaltyLogitsProcessor:
        return None
    # Recent releases ignore each row's padding, and so give a tensor.
    ignored = 0 if last.prompt_ignore_length is None else last.prompt_ignore_length
    starts, (rows, length) = torch.as_tensor(ignored, device=HOST).view(-1, 1), prompt_ids.shape
    if len(starts) not in (1, rows) or starts.max() > length:
        return None
    return Penalty(processors.pop().penalty, torch.arange(length, device=HOST) >= starts)
