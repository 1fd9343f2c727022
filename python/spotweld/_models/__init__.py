"""The registry of model families. Each file in this package declares one, as `SPEC`.

To add a family, write such a file and run `scripts/add_fingerprints.py` with the family's name.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from itertools import groupby
from pkgutil import iter_modules

from spotweld._blocks.family import Family
from spotweld._blocks.specs import DecoderSpec, DiTSpec

SPECS: list[DecoderSpec | DiTSpec] = sorted(
    (import_module(f"{__name__}.{file.name}").SPEC for file in iter_modules(__path__)),
    key=lambda spec: (isinstance(spec, DiTSpec), spec.name != "Llama"),
)
"""In the order in which errors list them: Llama, the other language models, and the DiTs."""

_families: dict[DecoderSpec | DiTSpec, Family] = {}


def family_of(spec: DecoderSpec | DiTSpec) -> Family:
    """Makes the family's classes on first use, which imports its library."""
    if spec not in _families:
        kind = "dit" if isinstance(spec, DiTSpec) else "decoder"
        # If two threads get here at once, both use the classes of the first.
        _families.setdefault(spec, import_module(f"spotweld._blocks.{kind}.build").build(spec))
    return _families[spec]


def families() -> list[Family]:
    """The families that this process could have a model of, as it has imported their classes."""
    return [family_of(spec) for spec in SPECS if spec.modeling in sys.modules]


def describe(specs: Iterable[DecoderSpec | DiTSpec]) -> str:
    """Lists families for an error message, as in "transformers' Llama or Qwen3"."""
    phrases = []
    for library, group in groupby(specs, key=lambda spec: spec.library):
        *others, last = (spec.model if isinstance(spec, DiTSpec) else spec.name for spec in group)
        phrases.append(f"{library}' " + (f"{', '.join(others)} or {last}" if others else last))
    return ", or ".join(phrases)
