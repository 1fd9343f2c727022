"""`spotweld bench --plot`, from saved reports."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from spotweld.__main__ import main
from spotweld.bench.harness.case import Result
from spotweld.bench.report import saved
from spotweld.bench.report.speedups import speedups
from spotweld.bench.report.tables import tables

MACHINE = {"cpu": "Xeon, 16 threads, avx2 back end", "cuda:0": "H100, sm_90, tuned back end"}


def record(table, case, values, **fields):
    return {"table": table, "case": case, **asdict(Result(values, **fields))}


RECORDS = [
    record("Norms on the GPU, µs", "wide", {"spotweld": 2, "copy": 1, "eager": 9, "flashinfer": 8}),
    record("Norms on the GPU, µs", "odd", {"spotweld": 4, "copy": 1, "eager": 2}),
    record("Norms on the GPU, µs", "alone", {"spotweld": 4, "copy": 1}),
    record("linear, portable path on the GPU, µs", "large", {"spotweld": 2, "eager": 1}),
    record("Peak memory of a model, MB", "Wan", {"spotweld": 1, "eager": 2}, shares_of=["eager"]),
    record(
        "Forward pass of a model, ms",
        "Qwen, FP8",
        {"spotweld": 2, "read only": 1, "eager": 6, "spotweld BF16": 3},
        speedups_over=["eager", "spotweld BF16"],
        notes=["a note"],
    ),
    record("Something new on the GPU, µs", "one", {"spotweld": 2, "torch.compile": 3}),
    record("Row operators on the CPU, µs", "narrow", {"spotweld": 1, "eager": 5}),
]
HEADER = "| Case | spotweld | eager |\n|---|--:|--:|\n"

both_formats = pytest.mark.parametrize("report", ["markdown", "json"], indirect=True)


@pytest.fixture
def report(request, tmp_path):
    lines = [f"{key}: {value}" for key, value in MACHINE.items()]
    texts = {
        "markdown": "\n".join([*lines, "", tables(RECORDS)]),
        "json": json.dumps({"version": 1, "machine": MACHINE, "results": RECORDS, "skipped": []}),
    }
    path = tmp_path / "report"
    path.write_text(texts[getattr(request, "param", "json")], encoding="utf-8")
    return path


def labels(report, *arguments):
    path = report.with_name("chart.svg")
    assert main(["bench", "--from", str(report), "--plot", str(path), *arguments]) == 0
    return {"".join(text.itertext()) for text in ElementTree.parse(path).findall(".//{*}text")}


@both_formats
def test_a_speedup_is_over_the_best_peer_and_the_rest_is_counted(report):
    chart = speedups(*saved.read(report))
    assert chart.title == "Speed-up over the best peer, on H100"
    assert chart.rows == {
        "FP8 models, over stock BF16": [3],
        "Norms": [4, 0.5],
        "Something new": [1.5],
    }
    assert chart.notes == [
        "Peers: eager PyTorch, torch.compile and FlashInfer.",
        "Cases left out: 1 on the CPU, 1 forced onto the portable path, 1 with no peer"
        " and 1 that measure memory.",
    ]
    assert chart == speedups(MACHINE, RECORDS)


def test_the_chart_shows_means_and_losses_and_prints_nothing(report, capsys):
    assert {"Norms", "1.41x", "as fast or faster (3)", "slower (1)"} <= labels(report)
    assert capsys.readouterr().out == ""


def test_filter_and_peers_pick_what_is_drawn(report):
    assert {"Speed-up over the best peer, on Xeon", "5.00x"} <= labels(report, "--filter", "CPU")
    assert "4.50x" in labels(report, "--filter", "wide", "--peers", "eager")


@both_formats
@pytest.mark.parametrize("arguments", [["--chart", "copy-rate"], ["--filter", "alone"]])
def test_copy_rates_are_drawn_on_request_or_for_want_of_a_peer(report, arguments):
    assert {"% of the copy rate", "alone", "H100"} <= labels(report, *arguments)


def test_an_svg_is_the_same_every_time_and_holds_its_digest(report):
    svgs = []
    for _ in range(2):
        labels(report)
        svgs.append(report.with_name("chart.svg").read_text(encoding="utf-8"))
    assert svgs[0] == svgs[1]
    assert speedups(MACHINE, RECORDS).digest() in svgs[0]
    slower = record("Norms on the GPU, µs", "odd", {"spotweld": 4.01, "eager": 2})
    assert speedups(MACHINE, [RECORDS[0], slower, *RECORDS[2:]]).digest() not in svgs[0]


@pytest.mark.parametrize(("suffix", "start"), [(".png", b"\x89PNG"), (".pdf", b"%PDF")])
def test_the_suffix_picks_the_format(report, suffix, start):
    path = report.with_suffix(suffix)
    assert main(["bench", "--from", str(report), "--plot", str(path)]) == 0
    assert path.read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("# Notes\n\n| a | b |\n|---|---|\n", "holds no results"),
        (f"### Norms, ms\n{HEADER}| wide | 1 |\n", "wide has 2 cells, not 3"),
        (f"### Norms, ms\n{HEADER}| wide | fast | 2 |\n", "wide: could not convert"),
        (f"### Norms, ms\n{HEADER}| wide | nan | 2 |\n", "wide needs measurements"),
        (f"### Norms, ms\n{HEADER}| wide | | 2 |\n", "wide needs measurements"),
        ('{"version": 1', "cannot read"),
        ('{"version": 2}', "version must be 1, got 2"),
        ('{"version": 1, "machine": {}, "results": [3]}', "is not what --json writes"),
    ],
)
def test_a_bad_report_gets_an_error_and_no_chart(text, message, tmp_path, capsys):
    report, chart = tmp_path / "report", tmp_path / "chart.svg"
    if text is not None:
        report.write_text(text)
    assert main(["bench", "--from", str(report), "--plot", str(chart)]) == 2
    assert message in capsys.readouterr().err
    assert not chart.exists()


def test_a_note_on_every_case_of_a_table_stands_once():
    rows = [
        record("Norms on the GPU, µs", case, {"spotweld": 1}, notes=["shared", *own])
        for case, own in [("wide", []), ("odd", ["own"])]
    ]
    assert tables(rows).endswith("\n- Every case: shared\n- odd: own")
