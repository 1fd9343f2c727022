"""The registry of model families. Each file in this package declares one, as `SPEC`.

To add a family, write such a file and run `scripts/add_fingerprints.py` with the family's name.
"""

import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import groupby
from pkgutil import iter_modules

from spotweld._blocks.family import Family
from spotweld._blocks.specs import DecoderSpec, DiTSpec

SHIPPED: tuple[DecoderSpec | DiTSpec, ...] = tuple(
    import_module(f"{__name__}.{file.name}").SPEC for file in iter_modules(__path__)
)
SPECS = list(SHIPPED)
"""The shipped families, and those that the user has registered."""

_families: dict[DecoderSpec | DiTSpec, Family] = {}


def family_of(spec: DecoderSpec | DiTSpec) -> Family:
    """Makes the family's classes on first use, which imports its library."""
    if spec not in _families:
        kind = "dit" if isinstance(spec, DiTSpec) else "decoder"
        family = import_module(f"spotweld._blocks.{kind}.build").build(spec)
        if spec not in SHIPPED:
            family = _borrowing(family, SPECS[: SPECS.index(spec)])
        # If two threads get here at once, both use the classes of the first.
        _families.setdefault(spec, family)
    return _families[spec]


def _borrowing(family: Family, earlier: Iterable[DecoderSpec | DiTSpec]) -> Family:
    """Copies and pickles name only the stock class, so each must have one fused class."""
    taken = ChainMap(*(dict(family_of(s).parts) for s in earlier if s.modeling in sys.modules))
    parts = {stock: taken.get(stock, fused) for stock, fused in family.parts.items()}
    return replace(family, parts=parts)


def families() -> list[Family]:
    """The families that this process could have a model of, as it has imported their classes.

    The latest comes first, because its block may be a subclass of another's.
    """
    return [family_of(spec) for spec in reversed(SPECS) if spec.modeling in sys.modules]


@contextmanager
def registering(spec: DecoderSpec) -> Iterator[None]:
    """Adds a family in place of any with the same block, unless the body raises an error."""
    earlier = list(SPECS)
    SPECS[:] = [s for s in earlier if (s.modeling, s.block) != (spec.modeling, spec.block)] + [spec]
    built = _families.pop(spec, None)  # A notebook may have defined its classes again since.
    try:
        yield
    except BaseException:
        SPECS[:] = earlier
        if built is not None:
            _families[spec] = built
        raise


def describe(specs: Iterable[DecoderSpec | DiTSpec]) -> str:
    """Lists families for an error message, as in "transformers' Llama or Qwen3"."""
    phrases = []
    ordered = sorted(specs, key=lambda spec: (isinstance(spec, DiTSpec), spec.name != "Llama"))
    for library, group in groupby(ordered, key=lambda spec: spec.library):
        *others, last = (spec.model if isinstance(spec, DiTSpec) else spec.name for spec in group)
        phrases.append(f"{library}' " + (f"{', '.join(others)} or {last}" if others else last))
    return ", or ".join(phrases)
