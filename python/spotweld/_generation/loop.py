"""Greedy and sampled decoding, with the host one step ahead of the GPU.

Each step is queued before the host reads the token that the step is fed. If that token ends the
text, the step is wasted and nothing reads its result. No processor ever runs ahead.
"""

import torch
from torch import Tensor

from spotweld._generation.cache import PAGE_SIZE
from spotweld._generation.choice import Choice
from spotweld._generation.decoder import Decoder
from spotweld._generation.text import Text
from spotweld._generation.transfers import HOST, Download, upload


def decode(decoder: Decoder, choice: Choice, text: Text) -> None:
    workspace, tokens = decoder.workspace, decoder.tokens()
    padding = _Padding(text, tokens)

    def draw(logits: Tensor, fed: Tensor) -> Tensor:
        choice.draw(logits[:, -1], fed[0], tokens)
        # The next step overwrites `tokens`, perhaps before the host has read them.
        most = workspace.page_count * PAGE_SIZE // len(tokens)
        return workspace.tensor("history", (most + 1, len(tokens))).index_copy_(0, fed, tokens.T)

    def step() -> Tensor | Download:
        if choice.needs_host:
            return decoder.step()[:, -1]
        choice.update_bans(decoder.fed + 1)
        return Download(decoder.step(1, draw, choice.key)[decoder.fed])

    logits = decoder.prefill()
    choice.start(logits)
    result: Tensor | Download = logits
    while True:
        if isinstance(result, Tensor):
            choice.choose(result, tokens)
            result = Download(tokens[:, 0].clone())
        padding.apply()
        ahead = step() if workspace.has_graphs and decoder.fed < decoder.limit else None
        text.append(result.tolist())
        if text.is_done:
            return
        result = step() if ahead is None else ahead


class _Padding:
    """Feeds the model the pad token for each row that has ended, as transformers does."""

    def __init__(self, text: Text, tokens: Tensor) -> None:
        self._text, self._tokens = text, tokens
        self._rows = text.has_ended
        self._mask: Tensor | None = None

    def apply(self) -> None:
        if self._text.pad is None:
            return
        if self._rows != self._text.has_ended:
            self._rows = self._text.has_ended
            self._mask = upload(
                torch.tensor(self._rows, device=HOST).unsqueeze(1), self._tokens.device
            )
        if self._mask is not None:
            self._tokens.masked_fill_(self._mask, self._text.pad)
