"""The tokens so far, on the host. Streamers, stopping criteria and the result see only these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from spotweld._generation.prompt import CACHE, Prompt
from spotweld._generation.transfers import HOST, side_stream, upload

_RUN_ON_HOST = (
    generation.MaxLengthCriteria,
    generation.MaxTimeCriteria,
    generation.StopStringCriteria,
)


def max_new_tokens(prompt: Prompt, criteria: Any) -> int:
    lengths = [c.max_length for c in criteria if type(c) is generation.MaxLengthCriteria]
    return max(int(min(lengths)) - prompt.ids.shape[1], 1)


class Text:
    def __init__(self, prompt: Prompt, criteria: Any, streamer: Any) -> None:
        config = prompt.config
        self._prompt, self._streamer = prompt, streamer
        self._ids = prompt.ids.to(HOST, torch.int64)
        self.length = prompt.ids.shape[1]
        self.max_new_tokens = max_new_tokens(prompt, criteria)
        self._criteria = [c for c in criteria if type(c) is not generation.EosTokenCriteria]
        ends = [c.eos_token_id for c in criteria if type(c) is generation.EosTokenCriteria]
        self.eos = {token for tokens in ends for token in tokens.flatten().tolist()}
        pads = any(hasattr(c, "eos_token_id") for c in criteria)
        self.pad = int(config._pad_token_tensor) if pads else None
        """What follows the end of a row. With None, the row goes on until all have ended."""
        self.has_ended = [False] * len(prompt.ids)
        returns = config.return_dict_in_generate
        self.scores: list[Tensor] | None = [] if returns and config.output_scores else None
        self.logits: list[Tensor] | None = [] if returns and config.output_logits else None

    @property
    def new_tokens(self) -> int:
        return self.length - self._prompt.ids.shape[1]

    @property
    def is_done(self) -> bool:
        return all(self.has_ended)

    @property
    def host_ids(self) -> Tensor:
        return self._ids[:, : self.length]

    def ids(self, drafts: Sequence[int] = ()) -> Tensor:
        """A copy of the tokens and any drafts, on the device where the prompt was given."""
        ids = (
            torch.cat([self.host_ids, torch.tensor([drafts], device=HOST)], 1)
            if drafts
            else self.host_ids
        )
        return upload(ids, self._prompt.ids.device)

    def record(self, logits: Tensor, scores: Tensor) -> None:
        """Keeps the next token's raw and processed logits, if the caller asked for them."""
        if self.logits is not None:
            self.logits.append(logits)
        if self.scores is not None:
            self.scores.append(scores)

    def append(self, tokens: list[int]) -> None:
        """Adds a token to each row."""
        self._add(tokens)
        if self._streamer is not None:
            self._streamer.put(self.host_ids[:, -1].clone())

    def extend(self, tokens: list[int], processed: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        """Adds tokens to the only row, until it ends. `processed` has what to `record` for each."""
        start = self.length
        for index, token in enumerate(tokens):
            if processed:
                self.record(*processed[index])
            self._add([token])
            if self.is_done:
                break
        if self._streamer is not None:
            self._streamer.put(self.host_ids[:, start:].clone())

    def result(self) -> Any:
        """Ends the stream, and returns what `generate` does."""
        if self._streamer is not None:
            self._streamer.end()
        if not self._prompt.config.return_dict_in_generate:
            return self.ids()
        fields: Any = {"scores": _tuple(self.scores), "logits": _tuple(self.logits)}
        fields |= {"sequences": self.ids(), CACHE: self._prompt.cache}
        return generation.GenerateDecoderOnlyOutput(**fields)

    def _add(self, tokens: list[int]) -> None:
        if self.pad is not None:
            tokens = [self.pad if end else t for t, end in zip(tokens, self.has_ended, strict=True)]
        if self.length == self._ids.shape[1]:
            self._ids = torch.nn.functional.pad(self._ids, (0, self.length + 1))
        self._ids[:, self.length] = torch.tensor(tokens, device=HOST)
        self.length += 1
        stops = zip(self.has_ended, tokens, self._meets_criteria(), strict=True)
        self.has_ended = [ended or token in self.eos or meets for ended, token, meets in stops]

    def _meets_criteria(self) -> list[bool]:
        meets = torch.zeros(len(self._ids), dtype=torch.bool, device=HOST)
        for criterion in self._criteria:
            if type(criterion) in _RUN_ON_HOST:
                meets |= criterion(self.host_ids, None)
                continue
            with side_stream(self._prompt.ids.device):
                verdict = criterion(self.ids(), _tuple(self.scores))
                meets |= torch.as_tensor(verdict, dtype=torch.bool, device=HOST)
        return meets.tolist()


def _tuple(tensors: list[Tensor] | None) -> tuple[Tensor, ...] | None:
    return None if tensors is None else tuple(tensors)
