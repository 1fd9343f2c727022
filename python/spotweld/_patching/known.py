"""Tells whether another library's code is the code that our fused versions were written from.

A release may change a `forward`, and libraries such as Liger and Unsloth patch `forward` methods
and their helpers at any time. So the check runs on every call. It compares a few references, and
reads source only when one of them has changed. A compiled model keeps the result from its tracing.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import getclosurevars
from types import FunctionType, ModuleType
from typing import Any

from spotweld._core.dispatch import constant_when_compiled
from spotweld._patching.fingerprints import FINGERPRINTS, fingerprint

TRUSTED = ("spotweld.", "torch.nn.modules.")
"""Code from these modules needs no fingerprint. PyTorch's layers keep their documented meaning."""

_TRANSPARENT = (
    "kernels.",
    "torch.utils._contextlib",
    "transformers.modeling_layers",
    "transformers.modeling_rope_utils",
    "transformers.utils.deprecation",
)
"""The modules whose decorators do not change a function's result, or whose work ours does too."""

_Attribute = tuple[Any, str, object]
"""A class or a Python module, the name of an attribute, and its value."""


@dataclass
class _Check:
    """The result of checking one method. It is valid while each attribute in `seen` is the same."""

    seen: list[_Attribute] = field(default_factory=list)
    reason: str | None = None

    def examine(self, owner: Any, name: str) -> None:
        """Checks a function of a class or Python module, and the listed helpers that it calls."""
        value = getattr(owner, name, None)
        self.seen.append((owner, name, value))
        function, is_method = unwrap(value), isinstance(owner, type)
        if is_method and defining_module(function).startswith(TRUSTED):
            return
        label = f"{owner.__name__}.{name}" if is_method else name
        if name == "forward" and owner in _accepted:
            self.compare(_accepted[owner])
            return
        module = owner.__module__ if is_method else owner.__name__
        if (reason := _why_unknown(function, label, module)) is not None:
            self.reason = self.reason or reason
            return
        for helper in function.__code__.co_names:
            if helper in FINGERPRINTS[module]:
                self.examine(sys.modules[module], helper)
            elif helper != name and f"{owner.__name__}.{helper}" in FINGERPRINTS[module]:
                self.examine(owner, helper)

    def compare(self, accepted: list[_Attribute]) -> None:
        for owner, name, value in accepted:
            self.seen.append((owner, name, now := getattr(owner, name, None)))
            if now is not value:
                patch = f"{owner.__name__}.{name} has changed since register_family checked it"
                self.reason = self.reason or patch


_checks: dict[object, _Check] = {}
_accepted: dict[type, list[_Attribute]] = {}
"""For each class of a user's family: its `forward` and helpers, as they were when registered."""


@contextmanager
def accepting(code: dict[type, list[_Attribute]]) -> Iterator[None]:
    """Takes these classes' code as known from now on, unless the body raises an error."""
    earlier = dict(_accepted)
    _accepted.update(code)
    _checks.clear()
    try:
        yield
    except BaseException:
        _accepted.clear()
        _accepted.update(earlier)
        _checks.clear()
        raise


@constant_when_compiled
def unknown_code(kind: type, method: str = "forward") -> str | None:
    """Says what we do not know in a method, in those that it overrides, or in their helpers.

    None means that all of it is known.
    """
    function = getattr(kind, method)
    if (check := _checks.get(function)) is not None:
        for owner, name, value in check.seen:
            if getattr(owner, name, None) is not value:
                break
        else:
            return check.reason
    check = _Check()
    first, *overridden = (base for base in kind.__mro__ if method in vars(base))
    check.examine(first, method)
    del check.seen[0]  # The lookup by `function` already compares this attribute.
    for base in overridden:
        if not base.__module__.startswith(("spotweld.", "torch.nn.modules.module")):
            check.examine(base, method)
    _checks[function] = check
    return check.reason


def known_function(module: ModuleType, name: str) -> Any:
    """A Python module's function, or None if it is not the one that we know."""
    function = getattr(module, name)
    return function if _why_unknown(function, name, module.__name__) is None else None


def defining_module(function: object) -> str:
    """The module that has the function's code. `__module__` may come from `functools.wraps`."""
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def deprecated_keywords(method: Any) -> Iterator[str]:
    """The keywords that transformers' decorators on this method warn about and rename."""
    for wrapper in _unwrapping(method):
        if defining_module(wrapper) == "transformers.utils.deprecation":
            yield getclosurevars(wrapper).nonlocals["old_name"]


def unwrap(function: Any) -> Any:
    """The function without the decorators that do not change its result."""
    *_, innermost = _unwrapping(function)
    return innermost


def _unwrapping(function: Any) -> Iterator[Any]:
    """Yields each such decorator's wrapper from the outside in, and then the function itself."""
    forward: Any = getattr(type(function), "forward", None)
    if defining_module(forward).startswith("kernels."):  # It turns functions into `nn.Module`s.
        function = getclosurevars(forward).nonlocals.get("func")
    while defining_module(function).startswith(_TRANSPARENT) and hasattr(function, "__wrapped__"):
        yield function
        function = function.__wrapped__
    yield function


def _why_unknown(function: Any, label: str, module: str) -> str | None:
    if (actual := defining_module(function)) != module:
        return f"{label} was patched by {actual or f'a {type(function).__name__}'}"
    known = FINGERPRINTS.get(module, {}).get(label)
    if known is None:
        return f"{label} is not code that Spotweld knows"
    found = fingerprint(function.__code__)
    if found is None:
        return f"the source of {label} cannot be read"
    if found not in known:
        return f"{label} differs from the releases that Spotweld knows (fingerprint {found})"
    return None
