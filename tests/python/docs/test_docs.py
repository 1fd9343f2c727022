"""The manual: its code samples, links and length, and the reference made from the docstrings."""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

import pytest

from spotweld.__main__ import main as spotweld_command

ROOT = Path(__file__).resolve().parents[3]
MANUAL = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
REFERENCE = sorted(f"docs/reference/{path.name}" for path in ROOT.glob("docs/reference/*.md"))
WORD_BUDGET = 8600
SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIXES = {"c": ".c", "cpp": ".cpp", "rust": ".rs"}

generator = runpy.run_path(str(ROOT / "scripts/reference.py"))


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_in(page):
    """Yields the language, the first line's number and the code of each fenced block."""
    text = text_of(page)
    for block in re.finditer(r"^ *```(.*)\n((?s:.*?))^ *```", text, re.MULTILINE):
        yield block[1], text.count("\n", 0, block.start(2)) + 1, block[2]


def samples(*languages):
    return [
        pytest.param(language, code, id=f"{page}:{line}")
        for page in MANUAL
        for language, line, code in blocks_in(page)
        if language in languages
    ]


@pytest.mark.parametrize("page", MANUAL)
def test_every_block_is_in_a_language_that_is_checked(page):
    """`text` is for formulas, diagrams and printed output."""
    assert {language for language, _, _ in blocks_in(page)} <= {"python", "sh", "text", *SUFFIXES}


def require_small_llm():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(SMALL_LLM, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip(f"{SMALL_LLM} is not cached, and the Hugging Face Hub cannot be reached")


def use_a_tiny_wan(monkeypatch, folder):
    """Makes `WanPipeline` load a tiny random model under any name, and make a tiny video."""
    from diffusers import WanPipeline

    from saved_models import save_wan

    save_wan(folder, "5B")
    load, call = WanPipeline.from_pretrained, WanPipeline.__call__
    tiny = {"width": 48, "height": 32, "num_frames": 5, "num_inference_steps": 2}
    monkeypatch.setattr(WanPipeline, "from_pretrained", lambda _, **rest: load(folder, **rest))
    monkeypatch.setattr(WanPipeline, "__call__", lambda *args, **rest: call(*args, **rest | tiny))


def pages_with_python():
    for page in MANUAL:
        if code := "".join(code for language, _, code in blocks_in(page) if language == "python"):
            uses_models = re.search("transformers|diffusers", code)
            yield pytest.param(page, code, id=page, marks=[pytest.mark.models] * bool(uses_models))


@pytest.mark.usefixtures("_registrations_end_with_the_test")
@pytest.mark.parametrize(("page", "all_code"), list(pages_with_python()))
def test_the_python_samples_run(page, all_code, monkeypatch, tmp_path):
    """A page's samples run in order and share their variables, as they would for a reader."""
    monkeypatch.chdir(tmp_path)
    if SMALL_LLM in all_code:
        require_small_llm()
    if "WanPipeline" in all_code:
        use_a_tiny_wan(monkeypatch, tmp_path / "wan")
    namespace = {"__name__": "sample"}
    for language, line, code in blocks_in(page):
        if language == "python":
            # The padding makes a traceback show the page's line numbers.
            exec(compile("\n" * (line - 1) + code, ROOT / page, "exec"), namespace)


def test_the_install_check_finds_its_sample_in_the_readme():
    sample = runpy.run_path(str(ROOT / "scripts/check_install.py"))["operator_example"]()
    assert re.findall("import .*", sample) == ["import torch, spotweld"]


@pytest.mark.parametrize(("language", "code"), samples(*SUFFIXES))
def test_a_compiled_sample_is_an_excerpt_of_an_example(language, code):
    """The C++ tests build and run the examples."""

    def unindented(text):
        return "\n" + re.sub(r"^ +", "", text, flags=re.MULTILINE)

    examples = (ROOT / "examples").rglob(f"*{SUFFIXES[language]}")
    assert any(unindented(code) in unindented(path.read_text()) for path in examples)


class Parsed(BaseException):
    """Stops a slow program once it has accepted its arguments."""


def run_until_parsed(monkeypatch, arguments, program):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **keywords):
        parse(*args, **keywords)
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):  # noqa: PT012
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", arguments)
        program()


def check_command(words, monkeypatch):
    """Runs a command as far as is cheap. For a build, it checks the names and files instead."""
    project = tomllib.loads(text_of("pyproject.toml"))
    while "=" in words[0]:
        variable = words.pop(0).partition("=")[0]
        assert variable in text_of("pyproject.toml") + text_of("examples/rust/build.rs")
    match words:
        case ["spotweld", "info"]:
            assert spotweld_command(["info"]) == 0
        case ["spotweld", *_]:
            run_until_parsed(monkeypatch, words, spotweld_command)
        case ["python", script, *_]:
            path = str(ROOT / script)
            run_until_parsed(monkeypatch, words[1:], lambda: runpy.run_path(path, None, "__main__"))
        case ["pip", "install", package, *others]:
            folder, *extras = re.findall(r"[^][,]+", package)
            assert folder == "."
            assert set(extras) <= set(project["project"]["optional-dependencies"])
            assert all(f"\n{name}==" in f"\n{text_of('requirements-dev.txt')}" for name in others)
        case ["make", target]:
            assert re.search(rf"^{target}:", text_of("Makefile"), re.MULTILINE)
        case ["cmake", "-S", folder, *_]:
            assert (ROOT / folder / "CMakeLists.txt").is_file()
        case ["cmake", "--build" | "--install", folder, *_]:
            assert any(f"-B {folder}" in text_of(page) for page in MANUAL)
        case ["torchrun", *_, file] | ["cargo", "run", "--manifest-path", file]:
            assert (ROOT / file).is_file()
        case _:
            pytest.fail(f"No check covers this command: {shlex.join(words)}")


@pytest.mark.parametrize(("language", "code"), samples("sh"))
def test_the_shell_samples_work(language, code, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for command in re.split(r"\n|&&", code.replace("\\\n", "")):
        if words := shlex.split(command, comments=True):
            check_command(words, monkeypatch)


def prose_of(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors_in(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, *REFERENCE, "CONTRIBUTING.md", "CHANGELOG.md"])
def test_relative_links_resolve(page):
    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors_in(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", text_of("README.md"), re.MULTILINE)
    assert sorted(listed) == sorted([*MANUAL[1:], "docs/reference/README.md"])


def test_the_manual_is_within_its_word_budget():
    """Words are counted as `wc -w` counts them. Detail belongs in a docstring."""
    words = {page: len(text_of(page).split()) for page in MANUAL}
    assert sum(words.values()) <= WORD_BUDGET, words


def test_the_reference_is_current():
    written = {Path(page).name: text_of(page) for page in REFERENCE}
    assert written == generator["pages"](), "run: python scripts/reference.py"


def public_modules():
    """Yields the modules that have an `__all__` and no leading underscore in their path."""
    for path in (ROOT / "python").rglob("*.py"):
        parts = path.relative_to(ROOT / "python").with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name and "\n__all__ = " in path.read_text(encoding="utf-8"):
            yield import_module(name)


def test_the_reference_has_every_public_name():
    def exported(modules):
        items = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
        return {name: item for name, item in items.items() if not isinstance(item, ModuleType)}

    documented = set(map(id, exported(map(import_module, generator["MODULES"])).values()))
    public = exported(public_modules())
    assert [name for name, item in public.items() if id(item) not in documented] == []


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (lambda: None, "bare is public, and has no docstring"),
        (7, "must describe its constant bare"),
    ],
)
def test_a_public_name_needs_a_docstring(item, message):
    module = ModuleType("spotweld.toy", "A toy.")
    module.__all__, module.bare = ["bare"], item
    with pytest.raises(ValueError, match=message):
        generator["page"](module, {})
