"""Finds the functions on which a method's result depends."""

import sys
from collections.abc import Iterator
from typing import Any

from spotweld._patching.known import defining_module, unwrap

_CALLED_AS_STOCK = ("eager_attention_forward", "_upcast_and_reordered_attn")
"""The helpers that still run in a fused model, so their code is free to change."""


def with_helpers(kind: type, method: str = "forward") -> Iterator[tuple[Any, str]]:
    """The owner and the name of the method, and of each function that it reaches by a name.

    An owner is `kind` or a Python module. PyTorch's functions are left out.
    """
    found: list[tuple[Any, str]] = [(kind, method)]
    for owner, name in found:  # The list grows as the loop runs.
        yield owner, name
        function = unwrap(getattr(owner, name))
        if not (module := defining_module(function)):
            continue
        for helper in function.__code__.co_names:
            for holder in (sys.modules.get(module), kind if owner is kind else None):
                source = defining_module(unwrap(getattr(holder, helper, None)))
                is_helper = source.partition(".")[0] not in ("", "torch")
                if is_helper and helper not in _CALLED_AS_STOCK and (holder, helper) not in found:
                    found.append((holder, helper))
