"""Turns logits into tokens. `sample` does what it can, and the other processors run before it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from spotweld._generation.graphs import generator_lock
from spotweld._generation.processors import take_filters
from spotweld._generation.prompt import Prompt
from spotweld._generation.text import Text
from spotweld._generation.workspace import Workspace
from spotweld.sampling import sample


class Choice:
    def __init__(self, prompt: Prompt, processors: Any, text: Text, workspace: Workspace) -> None:
        self._text, self._workspace = text, workspace
        self._device = prompt.ids.device
        self._is_greedy = not prompt.config.do_sample
        self._processors = LogitsProcessorList(processors)
        self._filters = take_filters(self._processors) if text.scores is None else {}
        self.options: dict[str, Any] = {}
        """The keywords of `sample`, but for the offset."""

    @property
    def needs_host(self) -> bool:
        """Whether the logits must go through `process`, so that a graph cannot draw the token."""
        text = self._text
        return bool(self._processors) or text.scores is not None or text.logits is not None

    @property
    def key(self) -> Hashable:
        """All that a graph of `draw` bakes in. It reads the options' values from tensors."""
        return self._is_greedy, tuple(self.options)

    def start(self) -> None:
        """Puts the options on the device."""
        if self._is_greedy:
            self.options = {"temperature": 0.0, "seed": 0}
            return
        for name, value in self._filters.items():
            dtype = torch.int64 if name == "top_k" else torch.float32
            self.options[name] = self._workspace.tensor(name, (), dtype).fill_(value)
        with generator_lock:
            self.options["seed"] = self._workspace.tensor("seed", ()).random_()

    def process(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the processors that are left. Returns the logits before and after, as float32."""
        logits = logits.to(self._device, torch.float32, copy=True)
        return logits, self._processors(ids, logits)

    def draw(self, logits: Tensor, offset: int | Tensor, out: Tensor) -> None:
        """Writes a token for each row of `[B, V]` to `out`, which is `[B, 1]`."""
        sample(logits, **self.options, offset=offset, out=out[:, 0])

    def choose(self, logits: Tensor, out: Tensor) -> None:
        """As `draw`, for the text's next token, with the processors and outside a graph."""
        if self.needs_host:
            logits, scores = self.process(self._text.ids(), logits)
            self._text.record(logits, scores)
            if self._is_greedy and self._processors:  # They may leave an ended row no token.
                out.copy_(scores.argmax(-1, keepdim=True))
                return
            logits = scores.to(out.device)
        self.draw(logits, self._text.new_tokens, out)
