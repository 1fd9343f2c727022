"""The README and the pages under docs/: their examples and links.

A page's `python` blocks run in order, in one namespace. Fence one that cannot run here as `py`.
"""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[3]
DOCS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", *DOCS]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples_in(page):
    """Each is padded to its place, so that a traceback has the page's line numbers."""
    text = text_of(page)
    blocks = re.finditer(r"```python\n(.*?)```", text, re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def links_in(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def marked(page):
    uses_models = re.search("transformers|diffusers", "".join(examples_in(page)))
    return pytest.param(page, marks=[pytest.mark.models] if uses_models else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples_in(page)])
def test_the_examples_run(page):
    namespace = {"__name__": "example"}
    for example in examples_in(page):
        exec(compile(example, ROOT / page, "exec"), namespace)


def test_the_first_example_is_short_and_needs_only_torch():
    first, *rest = filter(None, examples_in("README.md")[0].splitlines())
    assert first == "import torch, spotweld"
    assert len(rest) <= 4
    assert not any("import" in line for line in rest)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors_in(target))

    assert [link for link in links_in(page) if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", text_of("README.md"), re.MULTILINE)
    assert sorted(listed) == DOCS
