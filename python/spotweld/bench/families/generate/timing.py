"""Times a prefill or a decoding step by the wall clock, in the same way for every engine."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Generate = Callable[[Tensor, int], float]
"""Adds that many tokens to each prompt, and returns the seconds that the call took."""

_SHORT_CALL = 8
_PREFILLS = 5
_MARGIN = 4
"""The streamed tokens that are ignored at each end. Warming up falls among the first. The last
may come early, as a loop that runs ahead of the GPU has no more steps to queue."""


@dataclass(frozen=True)
class Workload:
    batch: int
    context: int
    """The tokens in each prompt."""
    steps: int = 128
    """The decoding steps that are timed. With none, the prefill is."""
    fp8: bool = False
    streamed: bool = False
    """Whether a transformers model is timed by `streamed_step_ms` and not by `step_ms`."""
    rounds: int = 2

    def __str__(self) -> str:
        return f"batch {self.batch}, context {self.context}, {'FP8' if self.fp8 else 'BF16'}"

    def prompts(self, vocabulary: int) -> Tensor:
        return torch.randint(vocabulary, (self.batch, self.context))


def prefill_ms(
    engines: Mapping[str, Generate], work: Workload, vocabulary: int
) -> dict[str, float]:
    """Times calls for one token. Each has a new prompt, which no prefix cache can hold."""
    rounds = [
        {name: generate(work.prompts(vocabulary), 1) for name, generate in engines.items()}
        for _ in range(_PREFILLS)
    ]
    return {name: 1e3 * min(seconds[name] for seconds in rounds) for name in engines}


def step_ms(engines: Mapping[str, Generate], work: Workload, vocabulary: int) -> dict[str, float]:
    """Takes a short call's time from a long one's, which leaves only the steps between them."""
    prompts, short, long = work.prompts(vocabulary), _SHORT_CALL, _SHORT_CALL + work.steps
    for generate in engines.values():
        generate(prompts, short)
    rounds = [
        {
            (name, n): generate(prompts, n)
            for name, generate in engines.items()
            for n in (short, long)
        }
        for _ in range(work.rounds)
    ]

    def least(name: str, count: int) -> float:
        return min(seconds[name, count] for seconds in rounds)

    times = {name: 1e3 * (least(name, long) - least(name, short)) / work.steps for name in engines}
    assert min(times.values()) > 0, "a short call took longer than a long one: the machine is busy"
    return times


class _Arrivals:
    """A streamer that notes when the prompt and then each token reach it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        tokens.cpu()  # A token has not arrived until the host can read it.
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def streamed_step_ms(
    models: Mapping[str, Callable[..., Any]], work: Workload, vocabulary: int
) -> dict[str, float]:
    """Times the steps within one call, which suits a prefill too long to repeat or subtract."""
    prompts, count = work.prompts(vocabulary), work.steps + 2 * _MARGIN

    def once(generate: Callable[..., Any]) -> float:
        arrivals = _Arrivals()
        generate(prompts, count, streamer=arrivals)
        assert len(arrivals.times) == 1 + count, "the streamer did not get each token by itself"
        return arrivals.times[_MARGIN + work.steps] - arrivals.times[_MARGIN]

    rounds = [{name: once(model) for name, model in models.items()} for _ in range(work.rounds)]
    return {name: 1e3 * min(seconds[name] for seconds in rounds) / work.steps for name in models}
