"""Runs the benchmarks that the command line asks for."""

import argparse
import json
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from spotweld import _native
from spotweld._info import describe
from spotweld.bench import (
    _activation,
    _dit,
    _dsa,
    _linear,
    _models,
    _norm,
    _quant,
    _report,
    _rope,
    _sampling,
    _scaled_mm,
    _softmax,
)
from spotweld.bench._case import PEERS, Options

_FAMILIES = {
    "norm": _norm.cases,
    "softmax": _softmax.cases,
    "activation": _activation.cases,
    "rope": _rope.cases,
    "sampling": _sampling.cases,
    "dit": _dit.cases,
    "quant": _quant.cases,
    "linear": _linear.cases,
    "scaled_mm": _scaled_mm.cases,
    "dsa": _dsa.cases,
    "models": _models.cases,  # Last, as its final model stays in memory.
}
_OPTIONAL = {
    "flashinfer": "flashinfer-python",
    "deep_gemm": "sgl-deep-gemm",
    "diffusers": "diffusers",
    "transformers": "transformers",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", nargs="?", choices=_FAMILIES, help="default: all of them")
    parser.add_argument(
        "--filter", default="", metavar="TEXT", help="only cases with TEXT in their name or table"
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart (.png, .svg, .pdf)")


def _show_progress(done: int, total: int, label: str) -> None:
    line = f"[{'#' * (20 * done // total):<20}] {done}/{total} {label}"
    if sys.stderr.isatty():
        clipped = line[: shutil.get_terminal_size().columns - 1] if done < total else ""
        print(f"\r\033[K{clipped}", end="", file=sys.stderr, flush=True)
    elif done < total:
        print(line, file=sys.stderr, flush=True)


def _options(peers: tuple[str, ...]) -> tuple[Options, list[str]]:
    """What can be run here, and a line for each thing that cannot."""
    if not torch.cuda.is_available():
        return Options(peers, None), ["the GPU cases, as there is no GPU"]
    if not _native.BUILD["cuda_version"]:
        return Options(peers, None), ["the GPU cases, as this build is CPU-only"]
    missing = [module for module in _OPTIONAL if find_spec(module) is None]
    gpu = torch.device("cuda", torch.cuda.current_device())
    skipped = [f"whatever needs {module} (pip install {_OPTIONAL[module]})" for module in missing]
    return Options(tuple(peer for peer in peers if peer not in missing), gpu), skipped


def _machine() -> dict[str, str]:
    machine = describe()
    for package in _OPTIONAL.values():
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    return machine


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Fails now for what would otherwise fail after minutes of measuring."""
    for path in (arguments.json, arguments.plot):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"bench: {path} must be a file in a folder that exists")
    if arguments.plot is not None:
        if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"bench: --plot must end in .png, .svg or .pdf, got {arguments.plot}")
        if find_spec("matplotlib") is None:
            raise ValueError("bench: --plot needs matplotlib (pip install matplotlib)")


def run(arguments: argparse.Namespace) -> None:
    _check_destinations(arguments)
    options, skipped = _options(tuple(arguments.peers))
    cases = [
        case
        for family in ([arguments.family] if arguments.family else _FAMILIES)
        for case in _FAMILIES[family](options)
        if arguments.filter in f"{case.table}: {case.name}"
    ]
    if not cases and arguments.filter:
        raise ValueError(f"bench: no case that can run here has {arguments.filter!r} in its name")

    records = []
    for done, case in enumerate(cases):
        _show_progress(done, len(cases), f"{case.table}: {case.name}")
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                records.append({"table": case.table, "case": case.name, **asdict(case.run())})
        except torch.OutOfMemoryError:
            skipped.append(f"{case.table}: {case.name}, as it does not fit in this GPU's memory")
        torch.cuda.empty_cache()
    if cases:
        _show_progress(len(cases), len(cases), "")

    machine = _machine()
    print("\n".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n")
    print(_report.tables(records))
    for line in skipped:
        print(f"\nSkipped {line}.")
    if arguments.json is not None:
        content = {"version": 1, "machine": machine, "results": records, "skipped": skipped}
        arguments.json.write_text(json.dumps(content, indent=1) + "\n")
    if arguments.plot is not None:
        title = "CPU" if options.gpu is None else torch.cuda.get_device_name(options.gpu)
        _report.plot(records, title, arguments.plot)
