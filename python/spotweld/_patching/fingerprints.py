"""Hashes of the functions of other libraries whose work Spotweld does.

A fingerprint covers a function's parameters and statements. It does not depend on the version of
Python, or on docstrings, comments, annotations, layout and error messages.

fingerprints.json lists those of transformers 5.17 to 5.27 and diffusers 0.43. When a release
changes a function, read the new code and make ours do the same. Only then add its fingerprint, with
`scripts/add_fingerprints.py`.
"""

import ast
import hashlib
import inspect
import json
import textwrap
from pathlib import Path
from types import CodeType

FILE = Path(__file__).with_suffix(".json")

FINGERPRINTS: dict[str, dict[str, list[str]]] = json.loads(FILE.read_text(encoding="utf-8"))
"""By Python module and qualified name. A listed helper is checked along with its callers."""

_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "kind", "ctx")


def fingerprint(code: CodeType) -> str | None:
    """The hash, or None if the source cannot be read."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None
    return hashlib.sha256(repr(_normalize(tree)).encode()).hexdigest()[:12]


def _normalize(node: object) -> object:
    """The syntax tree as plain data. Empty fields are dropped, as each Python release adds some."""
    if isinstance(node, list):
        return [_normalize(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Raise):
        return "Raise"
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _normalize(ast.Assign([node.target], node.value))
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _normalize(value))
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED_FIELDS and value not in (None, [])
    ]
    return type(node).__name__, sorted(fields)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
