"""The two sources of drafts: repeats in the text, and an assistant model."""

from copy import deepcopy
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import PromptLookupCandidateGenerator

from spotweld._generation.choice import Choice
from spotweld._generation.decoder import Decoder
from spotweld._generation.prompt import CACHE, Prompt
from spotweld._generation.text import Text
from spotweld.sampling import sample_with_info, sampling_distribution


class Drafter(Protocol):
    def propose(self, text: Text, most: int) -> tuple[list[int], Tensor | None]:
        """Up to `most` tokens, and the distributions `[1, n, V]` if they were drawn at random."""

    def update(self, text: Text, kept_all: bool) -> None:
        """Learns how the latest draft fared."""


class PromptLookup(Drafter):
    def __init__(self, config: Any, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._search = PromptLookupCandidateGenerator(
            num_output_tokens=config.prompt_lookup_num_tokens,
            max_matching_ngram_size=config.max_matching_ngram_size or 2,
            max_length=config.max_length,
        )

    def propose(self, text: Text, most: int) -> tuple[list[int], None]:
        found = self._search.get_candidates(text.host_ids)[0][0, text.length :].tolist()
        return list(takewhile(lambda token: token < self._vocabulary, found[:most])), None

    def update(self, text: Text, kept_all: bool) -> None:
        pass


class StockDecoder:
    """As `Decoder`, on transformers' cache, for an assistant that cannot use pages."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        self._model, self._ids = model, prompt.ids
        self._cache = DynamicCache()  # Without a config it keeps every token, so it can go back.
        self.fed = 0

    def prefill(self) -> Tensor:
        last = {"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {}
        return self._forward(self._ids, **last)[:, -1]

    def feed(self, tokens: list[int]) -> Tensor:
        if extra := self._cache.get_seq_length() - self._ids.shape[1] - self.fed:
            self._cache.crop(-extra)
        self.fed += len(tokens)
        return self._forward(self._ids.new_tensor([tokens]))

    def _forward(self, ids: Tensor, **options: Any) -> Tensor:
        options |= {CACHE: self._cache, "use_cache": True, "return_dict": True}
        return self._model(input_ids=ids, **options).logits  # type: ignore[no-any-return]


class Assistant(Drafter):
    """Draws from another model. Its generation config says how many tokens, as in transformers."""

    def __init__(self, model: Any, decoder: Decoder | StockDecoder, choice: Choice) -> None:
        self._decoder, self._choice, self._config = decoder, choice, model.generation_config
        config = deepcopy(self._config)
        config.update(**config._get_default_generation_params(), defaults_only=True)
        self._count = int(config.num_assistant_tokens)
        self._schedule = config.num_assistant_tokens_schedule
        self._least_confidence = config.assistant_confidence_threshold or 0.0
        self._draws = 0
        decoder.prefill()

    def propose(self, text: Text, most: int) -> tuple[list[int], Tensor | None]:
        decoder, choice = self._decoder, self._choice
        unseen = text.host_ids[0, text.length - text.new_tokens + decoder.fed :].tolist()
        drafts: list[int] = []
        distributions = []
        while len(drafts) < min(self._count, most):
            logits = decoder.feed(drafts[-1:] or unseen)[:, -1]
            self._draws += 1
            drawn = sample_with_info(logits, **choice.options, seed=choice.seed, offset=self._draws)
            if not choice.is_greedy:
                distributions.append(sampling_distribution(logits, **choice.options))
            token, confidence = torch.cat([drawn.ids.double(), drawn.logprob.exp()]).tolist()
            drafts.append(int(token))
            if confidence < self._least_confidence:
                break
        return drafts, torch.stack(distributions, 1) if distributions else None

    def update(self, text: Text, kept_all: bool) -> None:
        self._decoder.fed = min(self._decoder.fed, text.new_tokens - 1)
        if self._schedule in ("heuristic", "heuristic_transient"):
            self._count = self._count + 2 if kept_all else max(self._count - 1, 1)
        if self._schedule == "heuristic":
            self._config.num_assistant_tokens = self._count


def prompt_for_assistant(model: Any, prompt: Prompt) -> Prompt:
    """The prompt's tokens without their padding."""
    ids = prompt.ids[:, prompt.mask[0, -prompt.ids.shape[1] :]].to(model.device)
    positions = torch.arange(ids.shape[1], device=ids.device).unsqueeze(0)
    inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "position_ids": positions}
    inputs |= {CACHE: DynamicCache(config=model.config), "logits_to_keep": 1, "use_cache": True}
    return Prompt(ids, prompt.config, inputs)
