"""One call of a decoding method: whether our loop can take it, and how its parts fit together."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from spotweld._generation.choice import Choice
from spotweld._generation.decoder import Decoder
from spotweld._generation.drafts import (
    Assistant,
    Drafter,
    PromptLookup,
    StockDecoder,
    prompt_for_assistant,
)
from spotweld._generation.loop import decode
from spotweld._generation.obstacles import call_obstacles, draft_obstacles, model_obstacles
from spotweld._generation.parts import Parts, find_parts
from spotweld._generation.prompt import Prompt
from spotweld._generation.speculation import speculate
from spotweld._generation.text import Text, max_new_tokens
from spotweld._generation.workspace import borrow


class Call:
    def __init__(
        self,
        method: str,
        parts: Parts,
        input_ids: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        assistant_model: Any = None,
        # These two repeat the prompt and what the stop strings' criterion already has.
        inputs_tensor: Tensor | None = None,
        tokenizer: Any = None,
        **model_inputs: Any,
    ) -> None:
        """After `input_ids` come the method's own arguments."""
        self._method, self._parts = method, parts
        self._prompt = Prompt(input_ids, generation_config, model_inputs)
        self._processors, self._criteria = logits_processor, stopping_criteria
        self._is_synced, self._streamer, self._assistant = synced_gpus, streamer, assistant_model
        self._has_drafts = method == "_assisted_decoding"
        self.shortfall: str | None = None
        """For `report`: why the call was slower than our loop can be."""

    def obstacles(self) -> Iterator[str]:
        """Only the first counts: each check assumes that those before it have passed."""
        if self._method == "_beam_search":
            yield "it used beam search"
        if self._is_synced:
            yield "it had synced_gpus=True"
        yield from model_obstacles(self._parts)
        new_tokens = max_new_tokens(self._prompt, self._criteria)
        yield from call_obstacles(self._parts, self._prompt, new_tokens)
        if self._has_drafts:
            yield from draft_obstacles(self._parts, self._prompt, self._assistant)

    def run(self) -> Any:
        parts, prompt = self._parts, self._prompt
        text = Text(prompt, self._criteria, self._streamer)
        with torch.cuda.device_of(parts.embeddings), ExitStack() as stack:
            workspace = stack.enter_context(borrow(parts))
            decoder = Decoder(parts, prompt, workspace, text.max_new_tokens - 1)
            choice = Choice(prompt, self._processors, text, workspace, self._has_drafts)
            if self._has_drafts:
                speculate(decoder, choice, text, self._drafter(choice, decoder.limit, stack))
            else:
                decode(decoder, choice, text)
            if prompt.returns_cache:
                decoder.store(text.new_tokens - 1)
        if workspace.capture_error is not None:
            self.shortfall = f"had no CUDA graph, as its capture failed: {workspace.capture_error}"
        return text.result()

    def _drafter(self, choice: Choice, limit: int, stack: ExitStack) -> Drafter:
        config, model = self._prompt.config, self._assistant
        if config.prompt_lookup_num_tokens is not None:
            return PromptLookup(config, self._parts.decoder.config.vocab_size)
        parts, prompt = find_parts(model), prompt_for_assistant(model, self._prompt)
        obstacle: str | None = "it is not accelerated"
        if parts is not None:
            checks = model_obstacles(parts), call_obstacles(parts, prompt, limit + 1)
            if (obstacle := next(chain(*checks), None)) is None:
                workspace = stack.enter_context(borrow(parts))
                return Assistant(model, Decoder(parts, prompt, workspace, limit), choice)
        self.shortfall = f"ran its assistant on transformers' cache, as {obstacle}"
        return Assistant(model, StockDecoder(model, prompt), choice)
