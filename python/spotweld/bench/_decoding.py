"""A language model's time for a token: in a CUDA graph, and through `generate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld.bench._case import OURS, READ, Result
from spotweld.bench._lineup import Lineup, compare
from spotweld.bench._reading import read_calls
from spotweld.bench._timing import Call, time_contenders
from spotweld.nn import QuantizedWeight

OURS_IN_BF16 = f"{OURS} BF16"
_ROUNDS = 3
_READ_PARTS = 8
"""The read-only time is scaled from a buffer this many times smaller, yet far larger than L2."""


def static_step(model: Any, tokens: Tensor, cache_length: int) -> Call:
    """A call that gives the logits of the last of `tokens`, the others being in a static cache.

    It has no host sync, and can be repeated without end: each call starts at the same position.
    """
    from transformers import StaticCache

    context, last = tokens[:, :-1], tokens[:, -1:].contiguous()
    cache: Any = StaticCache(model.config, cache_length)
    model(context, past_key_values=cache, logits_to_keep=1)
    # Each layer counts its tokens on the device. As views of one tensor, one kernel rewinds them.
    lengths = tokens.new_empty(len(cache.layers))
    for layer, length in zip(cache.layers, lengths, strict=True):
        layer.cumulative_length = length

    def step() -> Any:
        lengths.fill_(context.shape[1])
        return model(last, past_key_values=cache).logits

    return step


def weight_bytes(model: Any) -> int:
    """What a step reads of the weights: all but the embedding table, of which it takes a row."""
    table = model.get_input_embeddings().weight
    return sum(_held_bytes(weight) for weight in model.parameters() if weight is not table)


def _held_bytes(weight: Tensor) -> int:
    if isinstance(weight, QuantizedWeight):
        return weight.codes.nbytes + weight.scale.nbytes
    return weight.nbytes


def _readers(size: int, device: torch.device) -> tuple[dict[str, list[Call]], list[str]]:
    if device.type != "cuda":
        return {}, []
    pages = -(-size // (_READ_PARTS * 8192))
    return read_calls([torch.randn(pages, 4096, dtype=torch.bfloat16, device=device)])


def _models(lineup: Lineup, precision: str, with_eager: bool) -> tuple[dict[str, Any], list[str]]:
    """By contender, and how far from the stock model ours is on a prefill."""
    ours = lineup.accelerated(precision)
    models = {OURS: ours.model}
    if with_eager:
        models["eager"] = lineup.stock.model
    if precision != "BF16":
        models[OURS_IN_BF16] = lineup.accelerated("BF16").model
    return models, [lineup.check(f"on a prefill, {OURS}", ours)]


def _baselines(models: Mapping[str, Any]) -> list[str]:
    return [name for name in models if name != OURS]


@dataclass(frozen=True)
class Decoding:
    batch: int
    context: int = 512
    cache_length: int = 1024
    prompt: int = 8
    """Of `generate`. It is so short that its prefill costs what a step does, and counts as one."""
    new_tokens: int = 16

    def _tokens(self, lineup: Lineup, length: int) -> Tensor:
        vocabulary = lineup.stock.model.config.vocab_size
        return torch.randint(vocabulary, (self.batch, length), device=lineup.device)

    def in_a_graph(self, lineup: Lineup, precision: str, peers: tuple[str, ...]) -> Result:
        models, _ = _models(lineup, precision, with_eager=True)
        tokens = self._tokens(lineup, self.context + 1)
        steps = {name: static_step(m, tokens, self.cache_length) for name, m in models.items()}
        expected = steps["eager"]()
        notes = [compare(name, steps[name](), expected) for name in steps if name != "eager"]
        if "eager" not in peers:
            del steps["eager"]

        size = weight_bytes(models[OURS])
        readers, read_notes = _readers(size, lineup.device)
        calls = {name: [step] for name, step in steps.items()} | readers
        times = time_contenders(calls, lineup.device, rounds=_ROUNDS)
        if readers:
            times[READ] = _READ_PARTS * min([times.pop(name) for name in readers])
        values = {name: time / 1e3 for name, time in times.items()}
        return Result(values, size, notes + read_notes, speedups_over=_baselines(steps))

    def through_generate(self, lineup: Lineup, precision: str, peers: tuple[str, ...]) -> Result:
        models, notes = _models(lineup, precision, "eager" in peers)
        prompt = self._tokens(lineup, self.prompt)
        mask = torch.ones_like(prompt)

        def generate(model: Any) -> None:
            text = model.generate(
                prompt, attention_mask=mask, do_sample=False, max_new_tokens=self.new_tokens
            )
            assert text.shape[1] == self.prompt + self.new_tokens, "generate stopped early"

        # The warm-up is the same call, as attention may plan anew for each length that it meets.
        calls = {name: [partial(generate, model)] for name, model in models.items()}
        times = time_contenders(calls, lineup.device, wall=True, rounds=_ROUNDS)
        values = {name: time / 1e3 / self.new_tokens for name, time in times.items()}
        return Result(values, notes=notes, speedups_over=_baselines(models))
