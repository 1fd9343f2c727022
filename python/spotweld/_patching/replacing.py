"""Makes the subclasses that replace stock classes.

A replaced method checks the stock code on every call, and runs it instead if we do not know it.
Stock signatures are also read during calls, from a cache. When the subclass is made, a patch with
another signature may be in place.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from spotweld._core.dispatch import constant_when_compiled
from spotweld._patching.known import deprecated_keywords, unknown_code, unwrap
from spotweld._patching.modules import has_hub_kernels

_Class = TypeVar("_Class", bound=type)


def replaces(stock: type, method: str | None = "forward") -> Callable[[_Class], _Class]:
    """Decorates a subclass of `stock` that overrides `method`, or no fused method if that is None.

    Our method takes the stock one's parameters in order, or the first few and `*arguments`. Callers
    use the stock keywords, whatever this release calls them. A deprecated one runs the stock code.
    """

    def decorate(kind: _Class) -> _Class:
        members = {"_stock_class": stock, "__reduce_ex__": _reduce}
        if method is not None:
            members[method] = _with_fallback(kind, stock, method)
        for name, member in members.items():
            setattr(kind, name, member)
        return kind

    return decorate


def derive(
    name: str, mixin: type, stock: type, method: str | None = "forward", **members: object
) -> type:
    """A subclass of `mixin` and `stock` that `replaces` the latter, with these class attributes.

    `name` must be the stock name, by which libraries find the blocks to compile, shard or offload.
    """
    kind = type(name, (mixin, stock), {"__module__": mixin.__module__, **members})
    return replaces(stock, method)(kind)


def stock_class(module: object) -> type:
    """The module's class, or the one that it replaces if it is ours."""
    return vars(type(module)).get("_stock_class", type(module))  # type: ignore[no-any-return]


@constant_when_compiled
def stock_parameters(kind: Any) -> tuple[str, ...]:
    """The names of the positional parameters of the stock `forward` that `kind` replaces."""
    return _parameters_of(kind._stock_class.forward)


@constant_when_compiled
def stock_defaults(kind: Any) -> tuple[tuple[str, Any], ...]:
    """The name and default of each optional parameter of that `forward`."""
    return _defaults_of(kind._stock_class.forward)


def as_keywords(kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Adds the positional arguments after a call's first to `keywords`, under their stock names."""
    names = stock_parameters(kind)[1:]
    named = dict(zip(names, arguments, strict=False)) | keywords
    if len(named) != len(arguments) + len(keywords):
        raise TypeError(f"{kind.__name__}.forward() got too many arguments, or one of them twice")
    return named


def _with_fallback(kind: type, stock: type, method: str) -> Callable[..., Any]:
    fused = getattr(kind, method)

    @constant_when_compiled
    def renamed_keywords() -> tuple[tuple[str, str | None], ...]:
        return _renamed_keywords(getattr(stock, method), fused)

    @wraps(getattr(stock, method))
    def fused_or_stock(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_kernelized = "_kernel_funcs" in self.__dict__ and has_hub_kernels(self)
        if is_kernelized or unknown_code(kind, method) is not None:
            return getattr(stock, method)(self, *arguments, **keywords)
        if keywords:
            for theirs, ours in renamed_keywords():
                if theirs in keywords:
                    if ours is None:
                        return getattr(stock, method)(self, *arguments, **keywords)
                    keywords[ours] = keywords.pop(theirs)
        return fused(self, *arguments, **keywords)

    return fused_or_stock


@cache
def _renamed_keywords(stock: Any, fused: Any) -> tuple[tuple[str, str | None], ...]:
    """Pairs of a caller's keyword and our name for it.

    The keywords that only the stock code can handle come first, paired with None. They are the
    deprecated ones, and our own names, which a caller of the stock method could not use.
    """
    pairs = zip(_parameters_of(stock), _parameters_of(fused), strict=False)
    renamed = [(theirs, ours) for theirs, ours in pairs if theirs != ours]
    for_stock = {*deprecated_keywords(stock), *(ours for _, ours in renamed)}
    return (*((keyword, None) for keyword in sorted(for_stock)), *renamed)


@cache
def _parameters_of(method: Any) -> tuple[str, ...]:
    code = unwrap(method).__code__
    return tuple(code.co_varnames[1 : code.co_argcount])


@cache
def _defaults_of(method: Any) -> tuple[tuple[str, Any], ...]:
    parameters = inspect.signature(unwrap(method)).parameters.values()
    return tuple((p.name, p.default) for p in parameters if p.default is not p.empty)


def _reduce(self: Any, protocol: int) -> Any:
    """Pickles and copies an instance by its stock class, so that no pickle names ours."""
    from spotweld.integrations import new_fused  # That package imports this module.

    if "_stock_class" not in vars(type(self)):  # Someone's subclass of ours keeps its own name.
        return object.__reduce_ex__(self, protocol)
    return new_fused, (self._stock_class,), self.__getstate__()
