"""`sample` as a logits processor for transformers' `generate`."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from spotweld.sampling import sample


@dataclass(frozen=True, kw_only=True, eq=False)
class Sampler:
    """A logits processor that draws each token of transformers' `generate` with `spotweld.sample`.

    It sets the score of every other token to -inf. Put it last in `logits_processor`, and pass
    `do_sample=False`. The options are those of `sample`, and None turns one off. With a `seed`, the
    token's position is the offset, so the same call gives the same text.

    These options of `generate` would not work with the draw, so they raise `ValueError` at the
    first step:

    - `num_beams`, `assistant_model` and prompt lookup. Use `do_sample=True` without a `Sampler`.
    - `output_scores`. Use `output_logits`.
    - A processor or a watermark that runs after the `Sampler`. Put it earlier in the list.
    - With `do_sample=True`, a temperature or filter of `generate`'s own, except a `top_k` that is
      no smaller than the `Sampler`'s. Give it to the `Sampler`.

    `num_return_sequences` needs `do_sample=True`. In that case, turn off `generate`'s own
    temperature and filters, and pass it `top_k=0`, because its default is 50.
    """

    __module__ = "spotweld.integrations"

    temperature: float | Tensor | None = 1.0
    top_k: int | Tensor | None = 0
    top_p: float | Tensor | None = 1.0
    min_p: float | Tensor | None = 0.0
    seed: int | Tensor | None = None
    generator: Generator | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            for variables in _running_generate_calls():
                self._check_options(variables)
                self._check_later_processors(variables)
        options = {name: value for name, value in vars(self).items() if value is not None}
        offset = None if self.seed is None else input_ids.shape[-1]
        ids = sample(scores, **options, offset=offset)
        return torch.full_like(scores, -torch.inf).scatter_(-1, ids.unsqueeze(-1), 0.0)

    def _check_options(self, variables: dict[str, Any]) -> None:
        config = variables["generation_config"]
        mode = config.get_generation_mode(variables["assistant_model"]).value
        if mode not in ("greedy_search", "sample"):
            raise ValueError(
                "Sampler: generate must pick one token for each row at a time, with no num_beams, "
                f"assistant_model or prompt lookup, got {mode}. Use generate's own do_sample=True."
            )
        if config.output_scores and config.return_dict_in_generate:
            raise ValueError(
                "Sampler: output_scores must be False, got True. The scores after the draw are 0 "
                "and -inf, so use output_logits=True."
            )

    def _check_later_processors(self, variables: dict[str, Any]) -> None:
        """`generate` puts its own temperature, filters and watermark after the user's list."""
        from transformers import LogitNormalization, TopKLogitsWarper

        given = variables["logits_processor"]
        for processor in reversed(variables["prepared_logits_processor"]):
            # If this object is not in the user's list, a processor in that list wraps it.
            if processor is self or (self not in given and processor in given):
                return
            if isinstance(processor, LogitNormalization) or (
                isinstance(processor, TopKLogitsWarper) and self._keeps_within(processor.top_k)
            ):
                continue
            raise ValueError(
                f"Sampler: the draw must come last, got {type(processor).__name__} after it, which "
                "would have no effect. Put the Sampler last in logits_processor and pass "
                "do_sample=False, or turn that option of generate off (its top_k is 50 by default)."
            )

    def _keeps_within(self, top_k: int) -> bool:
        return not isinstance(self.top_k, Tensor | None) and 0 < self.top_k <= top_k


def _running_generate_calls() -> list[dict[str, Any]]:
    """The local variables of each `generate` on the stack, outermost first.

    transformers tells a logits processor nothing about the call that runs it. There can be several
    calls, because an assistant model runs its own.
    """
    calls = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "GenerationMixin.generate":
            calls.append(frame.f_locals)
    # A call that handed over to a custom `generate` has prepared no processors.
    return [call for call in reversed(calls) if "prepared_logits_processor" in call]
