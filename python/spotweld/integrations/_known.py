"""Tells whether another library's code is the code that our fused versions were written from.

A release may change a `forward`, and libraries such as Liger and Unsloth patch them and their
helpers, at any time. So every call asks. That compares a few references, and reads source only when
one of them has changed. A compiled model keeps the answer that it was compiled with.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from inspect import getclosurevars
from types import FunctionType, ModuleType
from typing import Any

from spotweld._core.dispatch import constant_when_compiled
from spotweld.integrations._fingerprints import FINGERPRINTS, fingerprint

_TRUSTED = ("spotweld.", "torch.nn.modules.")
"""PyTorch's layers keep their documented meaning, so it is enough that nobody has patched them."""

_TRANSPARENT = (
    "kernels.",
    "torch.utils._contextlib",
    "transformers.modeling_layers",
    "transformers.utils.deprecation",
)
"""The homes of the decorators that leave a function's result as it is."""


@dataclass
class _Verdict:
    """Holds for as long as each attribute in `seen` keeps its value."""

    seen: list[tuple[object, str, object]] = field(default_factory=list)
    objection: str | None = None

    def examine(self, owner: Any, name: str) -> None:
        """`owner` is a class or a Python module."""
        value = getattr(owner, name, None)
        self.seen.append((owner, name, value))
        function, is_method = _innermost(value), isinstance(owner, type)
        if is_method and home_of(function).startswith(_TRUSTED):
            return
        label = f"{owner.__name__}.{name}" if is_method else name
        home = owner.__module__ if is_method else owner.__name__
        if (objection := _objection(function, label, home)) is not None:
            self.objection = self.objection or objection
            return
        for helper in function.__code__.co_names:
            if helper in FINGERPRINTS:
                self.examine(sys.modules[home], helper)
            elif helper != name and f"{owner.__name__}.{helper}" in FINGERPRINTS:
                self.examine(owner, helper)


_verdicts: dict[object, _Verdict] = {}


@constant_when_compiled
def objection_to(kind: type, method: str = "forward") -> str | None:
    """What is unknown in a class's method, those that it overrides, or their helpers."""
    function = getattr(kind, method)
    if (verdict := _verdicts.get(function)) is not None:
        for owner, name, value in verdict.seen:
            if getattr(owner, name, None) is not value:
                break
        else:
            return verdict.objection
    verdict = _Verdict()
    first, *overridden = (base for base in kind.__mro__ if method in vars(base))
    for base in (first, *overridden):
        if base is first or not base.__module__.startswith(
            ("spotweld.", "torch.nn.modules.module")
        ):
            verdict.examine(base, method)
    del verdict.seen[0]  # It is the key.
    _verdicts[function] = verdict
    return verdict.objection


def known_function(module: ModuleType, name: str) -> Any:
    """A Python module's function, or None if it is not the one that we know."""
    function = getattr(module, name)
    return function if _objection(function, name, module.__name__) is None else None


def home_of(function: object) -> str:
    """The module that defines it. `functools.wraps` gives a wrapper another's `__module__`."""
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def parameters_of(method: Any) -> tuple[str, ...]:
    """The positional ones after `self`."""
    code = _innermost(method).__code__
    return tuple(code.co_varnames[1 : code.co_argcount])


def deprecated_keywords(method: Any) -> Iterator[str]:
    """Those that transformers' decorators warn of and rename."""
    for layer in _layers(method):
        if home_of(layer) == "transformers.utils.deprecation":
            yield getclosurevars(layer).nonlocals["old_name"]


def _layers(function: Any) -> Iterator[Any]:
    """The transparent wrappers from the outside in, and then what they wrap."""
    forward: Any = getattr(type(function), "forward", None)
    if home_of(forward).startswith("kernels."):  # That package makes functions into modules.
        function = getclosurevars(forward).nonlocals.get("func")
    while home_of(function).startswith(_TRANSPARENT) and hasattr(function, "__wrapped__"):
        yield function
        function = function.__wrapped__
    yield function


def _innermost(function: Any) -> Any:
    *_, innermost = _layers(function)
    return innermost


def _objection(function: Any, label: str, home: str) -> str | None:
    if home_of(function) != home:
        return f"{label} was patched by {home_of(function) or f'a {type(function).__name__}'}"
    if label not in FINGERPRINTS:
        return f"{label} is not code that Spotweld knows"
    found = fingerprint(function.__code__)
    if found is None:
        return f"the source of {label} cannot be read"
    if found not in FINGERPRINTS[label]:
        return f"{label} differs from the releases that Spotweld knows (fingerprint {found})"
    return None
