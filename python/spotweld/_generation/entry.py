"""Sends the `generate` calls of accelerated models to our loop.

`generate` looks its decoding method up on the model's class, so that is wrapped, once, in
`GenerationMixin`. The model keeps its class and gains no attribute. A model with no fused attention
passes straight through. (The `custom_generate` hook would lose the streamer and the tokenizer.)
"""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from spotweld._generation.choice import Choice
from spotweld._generation.decoder import Decoder
from spotweld._generation.loop import decode
from spotweld._generation.obstacles import call_obstacles, model_obstacles
from spotweld._generation.parts import Parts, find_parts
from spotweld._generation.prompt import Prompt
from spotweld._generation.text import Text, max_new_tokens
from spotweld._generation.workspace import borrow
from spotweld._patching.known import defining_module

_METHODS = ("_sample", "_assisted_decoding", "_beam_search")
_install_lock = threading.Lock()

last_call: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
"""For `report`: what kept each model's latest call from the fast loop, if anything did."""


def install() -> None:
    with _install_lock:
        for name in _METHODS:
            method = getattr(GenerationMixin, name)
            if not hasattr(method, "_spotweld_loop"):
                setattr(GenerationMixin, name, _with_fast_loop(name, method))


def obstacles(parts: Parts) -> Iterator[str]:
    """What keeps every call of this model from the fast loop."""
    method = type(parts.model)._sample
    if not hasattr(method, "_spotweld_loop") or not method._spotweld_loop:
        yield "other code has replaced transformers' _sample"
    yield from model_obstacles(parts)


def _with_fast_loop(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(model: Any, input_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        parts = None if torch.compiler.is_compiling() or arguments else find_parts(model)
        if parts is None:
            return stock(model, input_ids, *arguments, **keywords)
        call = _Call(parts, input_ids, **keywords)
        if (obstacle := next(call.obstacles(name), None)) is None:
            return call.run()
        last_call[model] = f"The last call ran on transformers' loop, as {obstacle}"
        return stock(model, input_ids, **keywords)

    vars(method)["_spotweld_loop"] = defining_module(stock) == GenerationMixin.__module__
    return method


class _Call:
    """The arguments of a decoding method."""

    def __init__(
        self,
        parts: Parts,
        input_ids: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_inputs: Any,
    ) -> None:
        self._parts, self._processors, self._criteria = parts, logits_processor, stopping_criteria
        self._is_synced, self._streamer = synced_gpus, streamer
        model_inputs.pop("tokenizer", None)  # The stop strings' criterion already has it.
        self._prompt = Prompt(input_ids, generation_config, model_inputs)

    def obstacles(self, method: str) -> Iterator[str]:
        """Only the first counts: each check assumes that those before it have passed."""
        if method != "_sample":
            yield "it used beam search"
        if self._is_synced:
            yield "it had synced_gpus=True"
        yield from obstacles(self._parts)
        new_tokens = max_new_tokens(self._prompt, self._criteria)
        yield from call_obstacles(self._parts, self._prompt, new_tokens)

    def run(self) -> Any:
        parts, prompt = self._parts, self._prompt
        last_call.pop(parts.model, None)
        text = Text(prompt, self._criteria, self._streamer)
        with torch.cuda.device_of(parts.embeddings), borrow(parts) as workspace:
            decoder = Decoder(parts, prompt, workspace, text.max_new_tokens - 1)
            decode(decoder, Choice(prompt, self._processors, text, workspace), text)
            if prompt.returns_cache:
                decoder.store(text.new_tokens - 1)
        if (error := workspace.capture_error) is not None:
            last_call[parts.model] = (
                f"The last call had no CUDA graph, as its capture failed: {error}"
            )
        return text.result()
