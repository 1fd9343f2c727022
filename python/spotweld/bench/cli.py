"""Runs the benchmarks that the command line asks for."""

import argparse
import json
import shutil
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from spotweld._core import native
from spotweld._core.info import describe
from spotweld.bench.families import FAMILIES
from spotweld.bench.harness.case import COPY, PEERS, VLLM, Case, Options, is_picked
from spotweld.bench.report import charts, saved
from spotweld.bench.report.speedups import processor, speedups
from spotweld.bench.report.tables import Record, listed, summary, tables

_OPTIONAL = {
    "flashinfer": ("flashinfer", "flashinfer-python"),
    "deep_gemm": ("deep_gemm", "sgl-deep-gemm"),
    "flash_attn_3": ("vllm", "vllm"),
    VLLM: ("vllm", "vllm"),
    "diffusers": ("diffusers", "diffusers"),
    "transformers": ("transformers", "transformers"),
}
"""The module that each optional peer or model library is imported from, and its PyPI package."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="default: all of them")
    parser.add_argument(
        "--filter",
        action="append",
        default=[],
        metavar="TEXT",
        help="only cases with TEXT in their name or table; repeat it to add more cases",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart (.png, .svg, .pdf)")
    parser.add_argument(
        "--chart",
        choices=("speed-up", "copy-rate"),
        help="what --plot draws; default: speed-up, unless no case has a peer",
    )
    parser.add_argument(
        "--from",
        dest="source",
        type=Path,
        metavar="FILE",
        help="measure nothing, and draw from this saved output or --json file",
    )


def _quoted(filters: list[str]) -> str:
    return " or ".join(map(repr, filters))


def _show_progress(done: int, total: int, label: str) -> None:
    line = f"[{'#' * (20 * done // total):<20}] {done}/{total} {label}"
    if sys.stderr.isatty():
        clipped = line[: shutil.get_terminal_size().columns - 1] if done < total else ""
        print(f"\r\033[K{clipped}", end="", file=sys.stderr, flush=True)
    elif done < total:
        print(line, file=sys.stderr, flush=True)


def _options(peers: tuple[str, ...]) -> tuple[Options, list[str]]:
    """Returns what can run here, and a line for each thing that cannot or was not asked for."""
    unasked = [peer for peer in PEERS if peer not in peers]
    skipped = [f"{listed(unasked)}, which --peers leaves out"] if unasked else []
    if torch.cuda.is_available() and native.BUILD["cuda_version"]:
        gpu = torch.device("cuda", torch.cuda.current_device())
        missing = {name: pip for name, (module, pip) in _OPTIONAL.items() if not find_spec(module)}
        skipped += [f"whatever needs {name} (pip install {pip})" for name, pip in missing.items()]
        return Options(tuple(peer for peer in peers if peer not in missing), gpu), skipped
    if gpu_peers := [peer for peer in peers if peer != "eager"]:
        skipped.append(f"{listed(gpu_peers)}, as the only peer on the CPU is eager")
    reason = "this build is CPU-only" if torch.cuda.is_available() else "there is no GPU"
    return Options(peers, None), [f"the GPU cases, as {reason}", *skipped]


def _machine() -> dict[str, str]:
    machine = describe()
    for _, package in _OPTIONAL.values():
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    return machine


def _check(arguments: argparse.Namespace) -> None:
    """Fails now for what would otherwise fail after minutes of measuring."""
    if arguments.plot is None and (arguments.source or arguments.chart):
        raise ValueError(f"bench: {'--from' if arguments.source else '--chart'} needs --plot FILE")
    if arguments.source and (arguments.family or arguments.json):
        raise ValueError("bench: --from takes no family and no --json; --filter picks its cases")
    for path in (arguments.json, arguments.plot):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"bench: {path} must be a file in a folder that exists")
    if arguments.plot is not None:
        if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"bench: --plot must end in .png, .svg or .pdf, got {arguments.plot}")
        if find_spec("matplotlib") is None:
            raise ValueError("bench: --plot needs matplotlib (pip install matplotlib)")


def _plot(arguments: argparse.Namespace, machine: dict[str, str], records: list[Record]) -> None:
    peers = tuple(arguments.peers)
    chart = speedups(machine, records, peers)
    only_rates = not chart.rows and any(COPY in record["values"] for record in records)
    if arguments.chart == "copy-rate" or (arguments.chart is None and only_rates):
        title = processor(machine, records)
        charts.draw_copy_rates(records, title, peers, arguments.plot)
    else:
        charts.draw_speedups(chart, arguments.plot)


def _redraw(arguments: argparse.Namespace) -> None:
    machine, every = saved.read(arguments.source)
    records = [r for r in every if is_picked(arguments.filter, r["table"], r["case"])]
    if not records:
        raise ValueError(
            f"bench: no case in {arguments.source} matches {_quoted(arguments.filter)}"
        )
    _plot(arguments, machine, records)


def _show_outcome(text: str) -> None:
    """Reports on a case at once, so a run that is cut short still leaves its results."""
    print("\n" * sys.stderr.isatty() + text, file=sys.stderr, flush=True)


def _measure(cases: list[Case]) -> tuple[list[Record], list[str], list[str]]:
    """Returns the results, and a line for each case that was skipped and each that failed."""
    records, skipped, failed = [], [], []
    for done, case in enumerate(cases):
        _show_progress(done, len(cases), f"{case.table}: {case.name}")
        try:
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            with torch.no_grad():
                records.append({"table": case.table, "case": case.name, **asdict(case.run())})
            _show_outcome(summary(records[-1]))
        except torch.OutOfMemoryError:
            skipped.append(f"{case.table}: {case.name}, as it does not fit in this GPU's memory")
        except AssertionError as error:
            failed.append(f"{case.table}: {case.name}: {error}")
            _show_outcome(f"    {error}")
        except Exception as error:  # The other cases may have taken minutes, and must be kept.
            failed.append(f"{case.table}: {case.name}: {error!r}")
            _show_outcome(traceback.format_exc())
    if cases:
        _show_progress(len(cases), len(cases), "")
    return records, skipped, failed


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    if arguments.source is not None:
        _redraw(arguments)
        return

    options, skipped = _options(tuple(arguments.peers))
    options = replace(options, filters=tuple(arguments.filter), skipped=skipped)
    names = [arguments.family] if arguments.family else FAMILIES
    families = {name: list(FAMILIES[name](options)) for name in names}
    if empty := [name for name in names if not families[name]]:
        skipped.append(f"all of {listed(empty)}, where no case can run on this machine")
    cases = [
        case
        for family in families.values()
        for case in family
        if is_picked(arguments.filter, case.table, case.name)
    ]
    if not cases and arguments.filter:
        error = f"bench: no case that can run here has {_quoted(arguments.filter)} in its name"
        raise ValueError("\n".join([error, *(f"Skipped {line}." for line in skipped)]))

    records, too_large, failed = _measure(cases)
    skipped += too_large
    machine = _machine()
    print("\n".join(f"{key}: {value}" for key, value in machine.items()), end="\n\n")
    print(tables(records) or "Nothing was measured.")
    for line in skipped:
        print(f"\nSkipped {line}.")
    if arguments.json is not None:
        content = {"version": 1, "machine": machine, "results": records, "skipped": skipped}
        arguments.json.write_text(json.dumps(content, indent=1) + "\n")
    if arguments.plot is not None:
        _plot(arguments, machine, records)
    if failed:
        raise ValueError("\n".join(["bench: these cases failed, and were not timed:", *failed]))
