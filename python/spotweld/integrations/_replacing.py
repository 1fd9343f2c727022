"""Makes the classes that replace other libraries'. Each gives way to code that it does not know."""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeVar

from spotweld._core.dispatch import constant_when_compiled
from spotweld.integrations._known import deprecated_keywords, objection_to, parameters_of
from spotweld.integrations._modules import has_hub_kernels

_Class = TypeVar("_Class", bound=type)


def replaces(stock: type, method: str = "forward") -> Callable[[_Class], _Class]:
    """Decorates a subclass of `stock`, whose method takes the stock one's parameters in order.

    The method then goes by the stock one's keywords, whatever this release calls them. A call
    runs the stock method if that is not the one we know, or if it uses a deprecated keyword.
    """

    def decorate(kind: _Class) -> _Class:
        fused = getattr(kind, method)

        @constant_when_compiled
        def renaming() -> tuple[tuple[str, str | None], ...]:
            return _renaming(getattr(stock, method), fused)

        @wraps(getattr(stock, method))
        def choose(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            is_kernelized = "_kernel_funcs" in self.__dict__ and has_hub_kernels(self)
            if is_kernelized or objection_to(kind, method) is not None:
                return getattr(stock, method)(self, *arguments, **keywords)
            if keywords:
                for theirs, ours in renaming():
                    if theirs in keywords:
                        if ours is None:
                            return getattr(stock, method)(self, *arguments, **keywords)
                        keywords[ours] = keywords.pop(theirs)
            return fused(self, *arguments, **keywords)

        setattr(kind, method, choose)
        kind._stock_class = stock  # type: ignore[attr-defined]
        return kind

    return decorate


@cache
def _renaming(stock: Any, fused: Any) -> tuple[tuple[str, str | None], ...]:
    """Pairs of a caller's keyword and ours. First come those that we leave to stock, with None."""
    pairs = zip(parameters_of(stock), parameters_of(fused), strict=True)
    renamed = [(theirs, ours) for theirs, ours in pairs if theirs != ours]
    left = {*deprecated_keywords(stock), *(ours for _, ours in renamed)}
    return (*((keyword, None) for keyword in sorted(left)), *renamed)


_parameters_of = cache(parameters_of)


@constant_when_compiled
def stock_parameters(kind: Any) -> tuple[str, ...]:
    """What this release calls the parameters of the `forward` that a class of ours replaces."""
    return _parameters_of(kind._stock_class.forward)


def derive(
    name: str, mixin: type, stock: type, home: ModuleType, namespace: dict[str, Any]
) -> type:
    """A subclass of both, in the module whose globals are `namespace`, where pickle finds it.

    `name` is the stock class's in `home`. By it libraries find the blocks to compile or keep whole.
    """
    members = {"__module__": namespace["__name__"], "_stock_module": home}
    derived = namespace[name] = replaces(stock)(type(name, (mixin, stock), members))
    return derived
