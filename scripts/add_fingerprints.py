"""Adds the installed library's fingerprints of a model family to fingerprints.json.

    python scripts/add_fingerprints.py Qwen3

Run it for a new family, or after a release has changed one. It prints each function that it adds:
its source, or the name of a known function with the same code. Commit the result only if the
family's spec and the shared block do what that code does.
"""

import argparse
import inspect
import json
import sys
from collections.abc import Iterator
from importlib import import_module
from types import FunctionType

from torch import nn

from spotweld import _models
from spotweld._blocks.specs import DecoderSpec, DiTSpec
from spotweld._patching import fingerprints
from spotweld._patching.fingerprints import FINGERPRINTS, fingerprint
from spotweld._patching.known import TRUSTED, defining_module, unwrap

CALLED_AS_STOCK = ("eager_attention_forward",)
"""The helpers that the shared blocks call themselves, so their code is free to change."""


def replaced_functions(spec: DecoderSpec | DiTSpec) -> Iterator[FunctionType]:
    """The stock functions whose work the family's fused classes do."""
    family = _models.family_of(spec)
    for kind in (*family.replacements, *family.absorbed):
        method = unwrap(getattr(kind, "forward" if issubclass(kind, nn.Module) else "__call__"))
        if not defining_module(method).startswith(TRUSTED):
            yield from with_helpers(method, kind)
    if isinstance(spec, DecoderSpec):
        yield import_module("transformers.integrations.sdpa_attention").sdpa_attention_forward


def with_helpers(function: FunctionType, kind: type) -> Iterator[FunctionType]:
    """The function, the functions of its module that it calls, and its listed helper methods."""
    yield function
    module = defining_module(function)
    for name in function.__code__.co_names:
        is_listed_method = f"{kind.__name__}.{name}" in FINGERPRINTS.get(module, {})
        helper = unwrap(getattr(kind if is_listed_method else sys.modules[module], name, None))
        is_helper = defining_module(helper) == module and helper is not function
        if is_helper and name not in CALLED_AS_STOCK:
            yield from with_helpers(helper, kind)


def add(function: FunctionType) -> None:
    module, label = defining_module(function), function.__qualname__
    if (found := fingerprint(function.__code__)) is None:
        raise SystemExit(f"the source of {module}.{label} cannot be read")
    if found in FINGERPRINTS.get(module, {}).get(label, ()):
        return
    twins = [f"{m}.{n}" for m, known in FINGERPRINTS.items() for n in known if found in known[n]]
    if twins:
        print(f"{label} has the code of {twins[0]}")
    else:
        print(f"{label} is new, so read it:\n\n{inspect.getsource(function.__code__)}")
    FINGERPRINTS.setdefault(module, {}).setdefault(label, []).append(found)


def main() -> None:
    specs = {spec.name: spec for spec in _models.SPECS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", choices=specs)
    for function in replaced_functions(specs[parser.parse_args().family]):
        add(function)
    text = json.dumps(FINGERPRINTS, indent=2, sort_keys=True)
    fingerprints.FILE.write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
