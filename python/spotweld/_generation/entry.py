"""Sends the `generate` calls of accelerated models to our loop.

`generate` looks its decoding method up on the model's class, so that is wrapped, once, in
`GenerationMixin`. The model keeps its class and gains no attribute. A model with no fused attention
passes straight through. (The `custom_generate` hook would lose the streamer and the tokenizer.)
"""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import GenerationMixin

from spotweld._generation.call import Call
from spotweld._generation.obstacles import model_obstacles
from spotweld._generation.parts import Parts, find_parts
from spotweld._patching.known import defining_module

_METHODS = ("_sample", "_assisted_decoding", "_beam_search")
_install_lock = threading.Lock()

last_call: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
"""For `report`: why each model's latest call was slower than our loop can be, if it was."""


def install() -> None:
    with _install_lock:
        for name in _METHODS:
            method = getattr(GenerationMixin, name)
            if not hasattr(method, "_wraps_stock_code"):
                setattr(GenerationMixin, name, _with_our_loop(name, method))


def obstacles(parts: Parts) -> Iterator[str]:
    """What keeps this model's usual calls from our loop."""
    yield from _patches(parts.model, "_sample")
    yield from model_obstacles(parts)


def _patches(model: nn.Module, name: str) -> Iterator[str]:
    """Our loop would skip a patch under ours. One over it, or a subclass, may not call ours."""
    method = getattr(type(model), name)
    if defining_module(method) != __name__ or not method._wraps_stock_code:
        yield f"other code has replaced transformers' {name}"


def _with_our_loop(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(model: Any, *arguments: Any, **keywords: Any) -> Any:
        is_usual = len(arguments) == 1 and not torch.compiler.is_compiling()
        if not is_usual or (parts := find_parts(model)) is None:
            return stock(model, *arguments, **keywords)
        call = Call(name, parts, arguments[0], **keywords)
        obstacle = next(chain(_patches(model, name), call.obstacles()), None)
        result = call.run() if obstacle is None else stock(model, *arguments, **keywords)
        if obstacle is not None:
            last_call[model] = f"The last call ran on transformers' loop, as {obstacle}"
        elif call.shortfall is not None:
            last_call[model] = f"The last call {call.shortfall}"
        else:
            last_call.pop(model, None)
        return result

    vars(method)["_wraps_stock_code"] = defining_module(stock) == GenerationMixin.__module__
    return method
