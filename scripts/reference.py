"""Writes the Python reference under docs/reference/ from the docstrings.

Each public module gets a page with the names in its `__all__`. Docstrings are Markdown, with
Google-style `Args:`, `Attributes:`, `Returns:` and `Raises:` sections. A constant has no docstring
at run time, so the `Attributes:` section of its module describes it.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import spotweld
from spotweld import quant

FOLDER = Path(__file__).resolve().parents[1] / "docs/reference"


def public_modules(package: ModuleType) -> Iterator[str]:
    """Those that get a page. `spotweld.compat` has one for each library, and `bench` has no API."""
    for _, name, _ in iter_modules(package.__path__, f"{package.__name__}."):
        if name == "spotweld.compat":
            yield from public_modules(import_module(name))
        elif "._" not in name and name not in ("spotweld.bench", "spotweld.libspotweld_ffi"):
            yield name


# A name that several modules export is documented on the first of their pages.
MODULES = (*sorted(public_modules(spotweld), key=lambda name: "compat" in name), "spotweld")

_NOTICE = "<!-- scripts/reference.py writes this page. To change it, edit the docstrings. -->"
_KIND_ORDER = ("module ", "", "class ")
_WIDTH = 100
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)


def file_of(module: str) -> str:
    return "README.md" if module == "spotweld" else f"{module.removeprefix('spotweld.')}.md"


def docstring(name: str, item: object) -> str:
    """The item's own docstring. An inherited one, or one that Python made up, does not count."""
    text = item.__doc__
    if not text or text.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} is public, and has no docstring")
    return inspect.cleandoc(text)


def markdown(text: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if title == "Returns":
            return f"**Returns:** {body}"
        entries = re.sub(r"^(\S[^:]*):", lambda m: f"- {_code(m[1])}:", body, flags=re.MULTILINE)
        return f"**{title}:**\n\n{entries}"

    return _SECTION.sub(section, text)


def _code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split(", "))


def signature(name: str, item: Any) -> str:
    """Leaves out the annotations, since the docstring says more about each argument."""
    parts: list[str] = []
    for p in inspect.signature(item).parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            return ""  # The class forwards its arguments to a base class.
        if p.kind is p.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if p.name != "self":
            parts.append(p.name if p.default is p.empty else f"{p.name}={_default(p.default)}")
    call = f"{name}({', '.join(parts)})"
    return f"```text\n{textwrap.fill(call, _WIDTH, subsequent_indent=' ' * 4)}\n```"


def _default(value: object) -> str:
    return next((name for name in quant.__all__ if getattr(quant, name) is value), repr(value))


def members(cls: type) -> Iterator[str]:
    """The public methods and properties that Spotweld adds to a class, and its `forward`.

    A private base class may also have hooks for PyTorch, so only its documented methods count.
    """
    ours = [base for base in cls.__mro__ if base.__module__.startswith("spotweld")]
    others = [base for base in cls.__mro__ if base not in ours]
    for name in dict.fromkeys(name for base in ours for name in vars(base) if name[0] != "_"):
        member = getattr(cls, name)
        is_method = isinstance(member, property) or inspect.isroutine(member)
        is_new = name == "forward" or not any(hasattr(base, name) for base in others)
        if is_method and is_new and (name in vars(cls) or member.__doc__):
            yield name


def kind_of(item: object) -> str:
    """The prefix of a heading. It gives `Report` and `report` different anchors."""
    return "module " if inspect.ismodule(item) else "class " if inspect.isclass(item) else ""


def entry(name: str, item: Any, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} {kind_of(item)}`{name}`"
    if callable(item):
        yield signature(name, item)
    yield markdown(docstring(name, item))
    if inspect.isclass(item):
        for member in members(item):
            yield from entry(f"{name}.{member}", getattr(item, member), level + 1)


def page(module: ModuleType, homes: dict[int, str]) -> str:
    """Adds to `homes`, which maps the id of each documented object to its link."""
    text = docstring(module.__name__, module)
    file = file_of(module.__name__)
    entries: list[str] = []
    elsewhere = []
    items = {name: getattr(module, name) for name in module.__all__}
    for name in sorted(items, key=lambda name: _KIND_ORDER.index(kind_of(items[name]))):
        item = items[name]
        if inspect.ismodule(item) and module.__name__ == "spotweld":
            continue  # The index lists these.
        if id(item) in homes:
            elsewhere.append(f"[`{name}`]({homes[id(item)]})")
        elif callable(item) or inspect.ismodule(item):
            homes[id(item)] = f"{file}#{kind_of(item)}{name}".lower().replace(" ", "-")
            entries += entry(name, item)
        elif f"\n    {name}: " in text:
            homes[id(item)] = file
        else:
            raise ValueError(f"{module.__name__}'s docstring must describe its constant {name}")
    summary, _, details = markdown(text).partition("\n\n")
    blocks = [_NOTICE, f"# `{module.__name__}`", summary]
    blocks += [index()] if module.__name__ == "spotweld" else []
    blocks += [details, *entries]
    if elsewhere:
        blocks += ["## Also exported here", ",\n".join(elsewhere)]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"


def index() -> str:
    rows = [
        f"| [`{name}`]({file_of(name)}) | {docstring(name, import_module(name)).splitlines()[0]} |"
        for name in MODULES[:-1]
    ]
    return "\n".join(["| Module | Contents |", "|---|---|", *rows])


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    homes: dict[int, str] = {}
    return {file_of(name): page(import_module(name), homes) for name in MODULES}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
