"""Adds the installed library's fingerprints of a model family to fingerprints.json.

    python scripts/add_fingerprints.py Qwen3

Run it for a new family, or after a release has changed one. It prints each function that it adds:
its source, or the name of a known function with the same code. Commit the result only if the
family's spec and the shared block do what that code does.
"""

import argparse
import inspect
import json
from collections.abc import Iterator
from importlib import import_module
from types import FunctionType

from torch import nn

from spotweld import _models
from spotweld._blocks.specs import DecoderSpec, DiTSpec
from spotweld._patching import fingerprints
from spotweld._patching.fingerprints import FINGERPRINTS, fingerprint
from spotweld._patching.helpers import with_helpers
from spotweld._patching.known import TRUSTED, defining_module, unwrap


def replaced_functions(spec: DecoderSpec | DiTSpec) -> Iterator[FunctionType]:
    """The stock functions whose work the family's fused classes do."""
    family = _models.family_of(spec)
    for kind in (*family.replacements, *family.absorbed):
        method = "forward" if issubclass(kind, nn.Module) else "__call__"
        module = defining_module(unwrap(getattr(kind, method)))
        if not module.startswith(TRUSTED):
            functions = (unwrap(getattr(*place)) for place in with_helpers(kind, method))
            yield from (function for function in functions if defining_module(function) == module)
    if isinstance(spec, DecoderSpec):
        yield import_module("transformers.integrations.sdpa_attention").sdpa_attention_forward
        if spec.attention.softcap is not None:  # Such a model may have only this attention.
            yield import_module(spec.modeling).eager_attention_forward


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
    parser.add_argument("families", nargs="+", choices=specs)
    for name in parser.parse_args().families:
        for function in replaced_functions(specs[name]):
            add(function)
    text = json.dumps(FINGERPRINTS, indent=2, sort_keys=True)
    fingerprints.FILE.write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
