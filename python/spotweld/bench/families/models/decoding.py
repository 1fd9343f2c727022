"""A language model's time for a token: in a CUDA graph, and through `generate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spotweld.bench.families.models.variants import Variants, compare
from spotweld.bench.harness.case import OURS, OURS_IN_BF16, READ, Result
from spotweld.bench.harness.limits import read_calls
from spotweld.bench.harness.timing import Call, keep_fastest, time_interleaved
from spotweld.nn import QuantizedWeight

_ROUNDS = 3
_READ_PARTS = 8
"""The read-only time is scaled from a buffer this many times smaller, yet far larger than L2."""


def static_step(model: Any, tokens: Tensor, cache_length: int) -> Call:
    """Caches all but the last of `tokens`, and returns a call that decodes the last one.

    The call suits a CUDA graph: it never waits for the GPU, and always starts at the same position.
    """
    from transformers import StaticCache

    context, last = tokens[:, :-1], tokens[:, -1:].contiguous()
    cache: Any = StaticCache(model.config, cache_length)
    model(context, past_key_values=cache, logits_to_keep=1)
    # The layers' token counts become views of one tensor, so that one kernel resets them all.
    lengths = tokens.new_empty(len(cache.layers))
    for layer, length in zip(cache.layers, lengths, strict=True):
        layer.cumulative_length = length

    def step() -> Any:
        lengths.fill_(context.shape[1])
        return model(last, past_key_values=cache).logits

    return step


def weight_bytes(model: Any) -> int:
    """Counts the weights that a step reads. It reads only a row of the embedding table."""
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


def _models(
    variants: Variants, precision: str, with_eager: bool
) -> tuple[dict[str, Any], list[str]]:
    """Returns the models to time, and a note of how far ours is from the stock one on a prefill."""
    ours = variants.accelerated(precision)
    models = {OURS: ours.model}
    if with_eager:
        models["eager"] = variants.stock.model
    if precision != "BF16":
        models[OURS_IN_BF16] = variants.accelerated("BF16").model
    return models, [variants.check(f"on a prefill, {OURS}", ours)]


def _baselines(models: Mapping[str, Any]) -> list[str]:
    return [name for name in models if name != OURS]


@dataclass(frozen=True)
class Decoding:
    batch: int
    context: int = 512
    cache_length: int = 1024
    prompt: int = 8
    """The length of `generate`'s prompt. Its prefill costs what a step does, and counts as one."""
    new_tokens: int = 16

    def _tokens(self, variants: Variants, length: int) -> Tensor:
        vocabulary = variants.stock.model.config.vocab_size
        return torch.randint(vocabulary, (self.batch, length), device=variants.device)

    def in_a_graph(self, variants: Variants, precision: str, peers: tuple[str, ...]) -> Result:
        models, _ = _models(variants, precision, with_eager=True)
        tokens = self._tokens(variants, self.context + 1)
        steps = {name: static_step(m, tokens, self.cache_length) for name, m in models.items()}
        expected = steps["eager"]()
        notes = [compare(name, steps[name](), expected) for name in steps if name != "eager"]
        if "eager" not in peers:
            del steps["eager"]

        size = weight_bytes(models[OURS])
        readers, read_notes = _readers(size, variants.device)
        calls = {name: [step] for name, step in steps.items()} | readers
        times = time_interleaved(calls, variants.device, rounds=_ROUNDS)
        if readers:
            keep_fastest(times, readers, READ)
            times[READ] *= _READ_PARTS
        values = {name: time / 1e3 for name, time in times.items()}
        return Result(values, size, notes + read_notes, speedups_over=_baselines(steps))

    def through_generate(
        self, variants: Variants, precision: str, peers: tuple[str, ...]
    ) -> Result:
        models, notes = _models(variants, precision, "eager" in peers)
        prompt = self._tokens(variants, self.prompt)
        mask = torch.ones_like(prompt)

        def generate(model: Any) -> None:
            text = model.generate(
                prompt, attention_mask=mask, do_sample=False, max_new_tokens=self.new_tokens
            )
            assert text.shape[1] == self.prompt + self.new_tokens, "generate stopped early"

        # The warm-up generates as many tokens, because attention may make a plan for each length.
        calls = {name: [partial(generate, model)] for name, model in models.items()}
        times = time_interleaved(calls, variants.device, wall=True, rounds=_ROUNDS)
        values = {name: time / 1e3 / self.new_tokens for name, time in times.items()}
        return Result(values, notes=notes, speedups_over=_baselines(models))
