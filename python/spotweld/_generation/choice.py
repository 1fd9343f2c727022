"""Turns logits into tokens. `sample` does what it can, and the other processors run before it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from spotweld._generation.graphs import generator_lock
from spotweld._generation.processors import Ban, Penalty, take_bans, take_filters, take_penalty
from spotweld._generation.prompt import Prompt
from spotweld._generation.text import Text
from spotweld._generation.transfers import HOST, upload, upload_to
from spotweld._generation.workspace import Workspace
from spotweld.sampling import pack_token_mask, sample


class Choice:
    def __init__(
        self, prompt: Prompt, processors: Any, text: Text, workspace: Workspace, has_drafts: bool
    ) -> None:
        self._ids, self._text, self._workspace = prompt.ids, text, workspace
        self.is_greedy = not prompt.config.do_sample
        self._processors = LogitsProcessorList(processors)
        self._numbers: dict[str, float] = {}
        self._bans: list[Ban] = []
        self._penalty: Penalty | None = None
        self._active_bans: list[Ban] | None = None
        if text.scores is None:  # Otherwise transformers' own processors must make the scores.
            self._numbers = take_filters(self._processors)
            rest = list(self._processors)
            bans, penalty = take_bans(rest), take_penalty(rest, prompt.ids)
            if not rest and not has_drafts:
                self._processors.clear()
                self._bans, self._penalty = bans, penalty
        self.options: dict[str, Any] = {}
        """The keywords of `sample`, without the seed and the offset."""
        self.seed: int | Tensor = 0

    @property
    def needs_host(self) -> bool:
        """Whether the logits must go through `process`, so that a graph cannot draw the token."""
        text = self._text
        return bool(self._processors) or text.scores is not None or text.logits is not None

    @property
    def key(self) -> Hashable:
        """All that a graph of `draw` bakes in. It reads the options' values from tensors."""
        return self.is_greedy, tuple(self.options)

    def start(self, logits: Tensor) -> None:
        """Puts the options on the device, given the prompt's logits."""
        options, tensor = self.options, self._workspace.tensor
        self._vocabulary = logits.shape[-1]
        for name, value in self._numbers.items():
            self._set_option(name, value)
        if self._penalty is not None:
            self._start_penalty(self._penalty)
        if self._bans:
            options["token_mask"] = tensor("token_mask", [-(-self._vocabulary // 32)], torch.int32)
        if self.is_greedy:
            options["temperature"] = 0.0
        else:
            with generator_lock:
                self.seed = tensor("seed", ()).random_()

    def _start_penalty(self, penalty: Penalty) -> None:
        """A prompt may have tokens that the head cannot give, such as an image's."""
        ids, tensor, device = self._text.host_ids, self._workspace.tensor, self._workspace.device
        counted = upload((penalty.covers & (ids < self._vocabulary)).int(), device)
        counts = tensor("token_counts", (len(ids), self._vocabulary), torch.int32).zero_()
        counts.scatter_add_(1, upload(ids.clamp(max=self._vocabulary - 1), device), counted)
        self.options["token_counts"] = counts
        self._set_option("repetition_penalty", penalty.value)

    def _set_option(self, name: str, value: float) -> None:
        dtype = torch.int64 if name == "top_k" else torch.float32
        rounded = torch.tensor(value, dtype=dtype, device=HOST).item()  # `fill_` refuses overflow.
        self.options[name] = self._workspace.tensor(name, (), dtype).fill_(rounded)

    def update_bans(self, new_tokens: int) -> None:
        """Call it before queuing the draw that follows this many new tokens."""
        active = [ban for ban in self._bans if self._ids.shape[1] + new_tokens < ban.until]
        if self._bans and active != self._active_bans:
            self._active_bans = active
            allowed = torch.ones(self._vocabulary, dtype=torch.bool, device=HOST)
            allowed[[t for ban in active for t in ban.tokens if 0 <= t < len(allowed)]] = False
            upload_to(self.options["token_mask"], pack_token_mask(allowed))

    def process(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the processors that are left. Returns the logits before and after, as float32."""
        logits = logits.to(ids.device, torch.float32, copy=True)
        return logits, self._processors(ids, logits)

    def draw(self, logits: Tensor, offset: int | Tensor, out: Tensor) -> None:
        """Writes a token for each row of `[B, V]` to `out`, which is `[B, 1]`."""
        sample(logits, **self.options, seed=self.seed, offset=offset, out=out[:, 0])
        if "token_counts" in self.options:
            self.options["token_counts"].scatter_(1, out, 1)

    def choose(self, logits: Tensor, out: Tensor) -> None:
        """As `draw`, for the text's next token, with the processors and outside a graph."""
        if self.needs_host:
            logits, scores = self.process(self._text.ids(), logits)
            self._text.record(logits, scores)
            if self.is_greedy and self._processors:  # They may leave an ended row no token.
                out.copy_(scores.argmax(-1, keepdim=True))
                return
            logits = scores.to(out.device)
        self.update_bans(self._text.new_tokens)
        self.draw(logits, self._text.new_tokens, out)
