"""Runs a model over a paged cache: first the prompt, and then a few tokens at a time."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld._blocks.decoder.paged import PagedLayers
from spotweld._generation.attention import PromptAttention, StepAttention
from spotweld._generation.cache import PagedCache
from spotweld._generation.parts import Parts
from spotweld._generation.prompt import CACHE, Prompt
from spotweld._generation.snapshot import take_snapshot
from spotweld._generation.transfers import HOST, upload, upload_to
from spotweld._generation.workspace import Workspace

_MIN_REPLAYS = 4
"""A capture costs about as much as this many steps without a graph."""


class Counters(NamedTuple):
    """Where a step's tokens are. These are views of one tensor, so one launch advances them all."""

    fed: Tensor
    """`[1]`: the number of tokens after the prompt, with this step's."""
    slots: Tensor
    seq_lens: Tensor
    position_ids: Tensor


Ending = Callable[[Tensor, Tensor], Tensor]
"""The rest of a step, given its logits and the counter `fed`."""


class Decoder:
    def __init__(self, parts: Parts, prompt: Prompt, workspace: Workspace, limit: int) -> None:
        """It will be fed at most `limit` tokens after the prompt."""
        self._parts, self._prompt, self.workspace, self.limit = parts, prompt, workspace, limit
        self._last_positions = prompt.last_positions
        self._cache = PagedCache(workspace, prompt.mask, limit)
        self._model = parts.model
        self._no_mask = workspace.empty((0, 0, 0, 0), torch.bool)  # Models pass a 4D mask on as is.
        self._counted: tuple[int, int] | None = None
        """The `fed` and the width for which the counters are right."""
        self._weights: object = None
        """Keeps alive the memory that a graph reads, even if the model lets go of it meanwhile."""
        self.fed = 0
        """The number of tokens in the cache after the prompt. Lower it to take some back."""

    def prefill(self) -> Tensor:
        """Runs the prompt, and returns the logits `[B, V]` that follow it.

        An unusual prompt runs as on transformers' loop, and is then copied into the pages.
        """
        parts, prompt = self._parts, self._prompt
        # A model from outside the decoder's family may have its own idea of a prompt's mask.
        is_causal = prompt.is_plain and type(parts.model).__module__ == parts.modeling
        if is_causal and parts.is_attention_faster(is_decoding=False):
            return self._prefill_pages()[:, -1]
        output = self._model._prefill(prompt.ids, prompt.config, prompt.keywords)
        logits: Tensor = output.logits
        prompt.cache.layers = output[CACHE].layers  # Phi-3 starts another cache for a long prompt.
        if self.limit > 0:
            self._cache.load(prompt.cache)
        if not prompt.returns_cache:
            prompt.cache.layers.clear()
        return logits[:, -1]

    def tokens(self, width: int = 1) -> Tensor:
        """`[B, width]`: where the next step of that width reads its tokens."""
        return self.workspace.tensor("tokens", (len(self._prompt.ids), width))

    def step(self, width: int = 1, ending: Ending | None = None, key: Hashable = None) -> Tensor:
        """Feeds `tokens(width)`, and returns the logits `[B, width, V]` or the ending's result.

        The next step may overwrite the result. `key` stands for all that the ending bakes in.
        """
        self._prepare(width)
        key = self.tokens(width).shape, self._last_positions.shape, key
        may_capture = self.limit - self.fed >= _MIN_REPLAYS
        result = self.workspace.run(key, partial(self._run, width, ending), may_capture=may_capture)
        self.fed += width
        self._counted = self.fed, width
        return result

    def feed(self, tokens: list[int]) -> Tensor:
        """Feeds a batch of one these tokens, and returns their logits `[1, len(tokens), V]`."""
        width = count = len(tokens)
        if self.workspace.has_graphs:  # Each width needs a graph, and a few more rows are free.
            width = min(1 << (count - 1).bit_length(), self.limit - self.fed)
        upload_to(
            self.tokens(width), torch.tensor([tokens + tokens[-1:] * (width - count)], device=HOST)
        )
        logits = self.step(width)
        self.fed -= width - count
        return logits[:, :count]

    def store(self, count: int) -> None:
        """Leaves the prompt and the next `count` tokens in transformers' cache."""
        self._cache.store(self._prompt.cache, count)

    def _prefill_pages(self) -> Tensor:
        prompt, device = self._prompt, self.workspace.device
        padding = prompt.length - self._cache.prompt_lengths
        key_starts = upload(padding, device) if padding.any() else None
        slots = upload(self._cache.prompt_slots(), device)
        cache = PromptAttention(self._cache, slots, key_starts, len(self._parts.attentions) - 1)
        if prompt.embeddings is None:
            inputs = {"input_ids": prompt.ids.to(device).contiguous()}
        else:
            inputs = {"inputs_embeds": prompt.embeddings.to(device)}
        return self._forward(cache, prompt.keywords["position_ids"].to(device), 1, **inputs)

    def _prepare(self, width: int) -> None:
        """Does the host's part of a step, which is nothing for most."""
        if self._weights is None:  # A GPU is busy with the prompt.
            snapshot, self._weights = take_snapshot(self._parts)
            self.workspace.expect(snapshot)
            self._block_table = self._cache.upload_block_table()
        if self.fed + width > self._cache.room:
            self._cache.grow(self.fed + width)
            self._block_table, self._counted = self._cache.upload_block_table(), None
        if self._counted != (self.fed, width):
            self._set_counters(width)

    def _set_counters(self, width: int) -> None:
        places, end = torch.arange(self.fed, self.fed + width, device=HOST), self.fed + width
        values = Counters(
            fed=torch.tensor([end], device=HOST),
            slots=self._cache.next_slots.unsqueeze(1) + places,
            seq_lens=self._cache.prompt_lengths + end,
            position_ids=self._last_positions + 1 + places,
        )
        flat = torch.cat([value.flatten() for value in values])
        self._all_counters = upload_to(self.workspace.tensor("counters", flat.shape), flat)
        parts = self._all_counters.split([value.numel() for value in values])
        self._counters = Counters(*(p.view(v.shape) for p, v in zip(parts, values, strict=True)))

    def _run(self, width: int, ending: Ending | None) -> Tensor:
        """A step's work on the device. A graph may replay it, so it changes nothing on the host."""
        counters, tokens, offsets = self._counters, self.tokens(width), None
        if width > 1:
            offsets = torch.arange(0, tokens.numel() + 1, width, device=tokens.device)
        cache = StepAttention(
            self._cache, counters.slots, self._block_table, counters.seq_lens, offsets
        )
        result = self._forward(cache, counters.position_ids, width, input_ids=tokens)
        if ending is not None:
            result = ending(result, counters.fed)
        self._all_counters.add_(width)
        return result

    def _forward(self, cache: PagedLayers, positions: Tensor, kept: int, **inputs: Any) -> Tensor:
        inputs |= {CACHE: cache, "attention_mask": self._no_mask, "position_ids": positions}
        output = self._model(**inputs, logits_to_keep=kept, use_cache=True, return_dict=True)
        return output.logits  # type: ignore[no-any-return]
