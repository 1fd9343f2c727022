"""docs/benchmarks.json, the page and chart made from it, and the script that updates them."""

import json
import re
import runpy
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spotweld.bench.families import FAMILIES
from spotweld.bench.families.generate import suite as generate
from spotweld.bench.harness.case import PEERS, READ, Options, Result
from spotweld.bench.report import saved
from spotweld.bench.report.speedups import speedups

ROOT = Path(__file__).resolve().parents[3]
script = SimpleNamespace(**runpy.run_path(ROOT / "scripts/update_benchmarks.py"))

NORMS, CASE = "Norms on the GPU, µs", "rmsnorm, 16384 x 4096"
ALL_PEERS = {
    "spotweld": 50.123456789,
    "eager": 400,
    "torch.compile": 300,
    "flashinfer": 200,
    "vllm": 250,
}


def text_of(docs, name):
    return (docs / name).read_text(encoding="utf-8")


def data_of(docs):
    return json.loads(text_of(docs, "benchmarks.json"))


def stale_files(docs):
    data, page = data_of(docs), text_of(docs, "performance.md")
    readme = text_of(docs.parent, "README.md")
    digest = speedups(*saved.read(docs / "benchmarks.json")).digest()
    is_current = {
        "benchmarks.json": text_of(docs, "benchmarks.json") == script.data_text(data),
        "performance.md": bool(script.GENERATED.search(page))
        and page == script.page_text(page, data),
        "README.md": bool(script.GENERATED.search(readme))
        and readme == script.readme_text(readme, data),
        "speedups.svg": digest in text_of(docs, "speedups.svg"),
    }
    return [name for name, current in is_current.items() if not current]


@pytest.fixture
def docs(tmp_path):
    docs = tmp_path / "docs"
    docs.mkdir()
    for name in ("benchmarks.json", "performance.md", "speedups.svg", "../README.md"):
        shutil.copy(script.DOCS / name, docs / name)
    return docs


def write_run(folder, rows, **machine):
    path = folder / "run.json"
    machine = data_of(folder)["machine"] | {"spotweld": "9.0.0", **machine}
    results = [{"table": t, "case": c, **asdict(Result(values))} for t, c, values in rows]
    path.write_text(json.dumps({"version": 1, "machine": machine, "results": results}))
    return path


def test_the_page_and_the_chart_are_those_of_the_data():
    assert stale_files(script.DOCS) == [], "run: python scripts/update_benchmarks.py"


def test_an_edited_time_makes_the_page_and_the_chart_stale(docs):
    data = data_of(docs)
    script.by_name(data["results"])[NORMS, CASE]["values"]["spotweld"] += 1
    (docs / "benchmarks.json").write_text(script.data_text(data), encoding="utf-8")
    assert stale_files(docs) == ["performance.md", "speedups.svg"]


def test_every_published_row_is_a_case_of_the_benchmark(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    options = Options(PEERS, torch.device("cuda:0"))
    cases = {(case.table, case.name) for family in FAMILIES.values() for case in family(options)}
    on_page = {(table, case) for table, labels in script.PAGE_ROWS.items() for case in labels}
    on_page |= {(table, case) for (table, _), rows in script.README_ROWS.items() for case in rows}
    assert {*on_page, *script.by_name(data_of(script.DOCS)["results"])} - cases == set()
    for summary in script.SUMMARIES:
        assert any(table.startswith(summary.tables) for table, _ in cases), summary.label


def test_a_run_replaces_its_rows_and_adds_new_ones_to_their_table(docs):
    before = data_of(docs)["results"]
    script.update(docs, [write_run(docs, [(NORMS, CASE, ALL_PEERS), (NORMS, "new", ALL_PEERS)])])

    data = data_of(docs)
    replaced, added = [row for row in data["results"] if row not in before]
    assert len(data["results"]) == len(before) + 1
    assert before[data["results"].index(replaced)]["case"] == CASE
    assert [row for row in data["results"] if row["table"] == NORMS][-1] == added
    assert data["results"][data["results"].index(added) - 1]["table"] == NORMS
    assert replaced["values"]["spotweld"] == 50.123
    assert data["machines"][replaced["machine"]]["spotweld"] == "9.0.0"
    page = text_of(docs, "performance.md")
    assert "| 50.1 µs | 200.0 µs | FlashInfer | 3.99x |" in page
    assert " and 9.0.0.\n" in page
    assert stale_files(docs) == []


@pytest.mark.parametrize(
    ("case", "values", "machine", "reason"),
    [
        (CASE, {"spotweld": 1, "eager": 2}, {}, "no time for torch.compile, flashinfer and vllm."),
        ("new", {"spotweld": 1, "eager": 2}, {}, "no time for torch.compile."),
        (CASE, ALL_PEERS, {"cuda:0": "A100, sm_80, portable back end"}, "measured on A100"),
    ],
)
def test_a_row_that_would_mislead_needs_force(docs, capsys, case, values, machine, reason):
    data, run = data_of(docs), write_run(docs, [(NORMS, case, values)], **machine)
    assert script.merged(data, run, force=False) == data
    assert reason in capsys.readouterr().out
    forced = script.by_name(script.merged(data, run, force=True)["results"])
    assert forced[NORMS, case]["values"]["eager"] == values["eager"]


def test_attention_is_summed_up_over_the_faster_peer_and_needs_both(docs, capsys):
    table, data = "Attention, BF16 prefill on the GPU, µs", data_of(docs)
    rows = [
        (table, "cuDNN wins", {"spotweld": 2, "eager": 1, "flash_attn_3": 9}),
        (table, "FlashAttention-3 wins", {"spotweld": 1, "eager": 9, "flash_attn_3": 8}),
        (table, "alone with cuDNN", {"spotweld": 1, "eager": 9}),
    ]
    records = script.merged(data | {"results": []}, write_run(docs, rows), force=False)["results"]
    assert "alone with cuDNN, as it has no time for flash_attn_3." in capsys.readouterr().out
    prefill, *others = (script.summary_row(summary, records) for summary in script.SUMMARIES)
    assert prefill.endswith("| 2.00x | 0.50x |")
    assert all("not measured" in row for row in others)


def test_a_run_of_generate_becomes_the_readmes_first_table(docs):
    def values(row):
        other = {generate.FIRST_CALL: generate.LATER, generate.SAMPLED: generate.GREEDY}
        if row.table in other:
            return {"spotweld": 500, other[row.table]: 200}
        read = {READ: 4} if (row.table, row.work.batch) == (generate.DECODING, 1) else {}
        vllm = {} if row.table == generate.ON_CPU else {"vllm": 6}
        return {"spotweld": 5, "eager": 20, **vllm, **read}

    rows = [(row.table, row.name, values(row)) for row in generate.ROWS]
    script.update(docs, [write_run(docs, rows, cpu="Some CPU, 16 threads")])
    readme = text_of(docs.parent, "README.md")
    _, _, *table = re.search(r"(^\|.*\n)+", readme, re.MULTILINE)[0].splitlines()
    assert len(table) == len(generate.ROWS)
    assert table[0] == "| A step of Qwen3-8B at batch 1 | 5.00 ms | vLLM, 6.00 ms | 1.20x |"
    assert "| The first call | 500.0 ms | later call, 200.0 ms | +0.30 s |" in table
    assert table[-1].endswith("| transformers, 20.0 ms | 4.00x |")
    assert "H100 80GB HBM3 and Some CPU.\n" in readme
    assert "80% in BF16 and 80% in FP8.\n" in readme
    assert stale_files(docs) == []


def test_the_readme_has_no_row_that_was_not_measured_beside_vllm(docs, capsys):
    row = next(row for row in generate.ROWS if row.table == generate.DECODING)
    empty = data_of(docs) | {"results": []}
    run = write_run(docs, [(row.table, row.name, {"spotweld": 5, "eager": 20})])
    assert script.merged(empty, run, force=False)["results"] == []
    assert "it has no time for vllm." in capsys.readouterr().out
    readme = script.readme_text(text_of(docs.parent, "README.md"), script.merged(empty, run, True))
    assert script.GENERATED.search(readme)[0] == ""


def test_printed_tables_are_not_merged(docs):
    (docs / "run.md").write_text("### Norms, ms\n| Case | spotweld |\n|---|--:|\n| wide | 1 |\n")
    with pytest.raises(ValueError, match="must be a file that `spotweld bench --json` wrote"):
        script.update(docs, [docs / "run.md"])
