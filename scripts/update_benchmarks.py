"""Merges runs of `spotweld bench --json` into docs/benchmarks.json, and then regenerates
docs/speedups.svg, the tables in docs/performance.md and the README's first table. With no runs it
only regenerates them.

The data file has the format of `--json`, with one row to a line. It holds rows from many runs, so
each row's "machine" names an entry of "machines", which has the versions that it was measured with.
The file's own "machine" names the hardware that the chart's title gives.
"""

import argparse
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from spotweld.bench.families.attention.suite import UNPAGED
from spotweld.bench.families.generate import suite as generate
from spotweld.bench.harness.case import OURS, OURS_IN_BF16, PEERS, READ, VLLM
from spotweld.bench.report import saved
from spotweld.bench.report.charts import draw_speedups
from spotweld.bench.report.speedups import PEER_NAMES, is_on_cpu, processor, speedups
from spotweld.bench.report.tables import Record, listed, rounded

Data = dict[str, Any]

DOCS = Path(__file__).resolve().parents[1] / "docs"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)

PAGE_ROWS = {
    "Forward pass of a model, ms": {
        "Wan 2.2 5B, 27280 tokens from text, BF16": "Wan 2.2 5B, one step",
        "Qwen3-8B, prefill of 8192 tokens, BF16": "Qwen3-8B, 8192-token prefill",
        "Qwen3-8B, prefill of 8192 tokens, FP8": "Qwen3-8B, 8192-token prefill, FP8",
    },
    "Attention, BF16 prefill on the GPU, µs": {
        "1 x 27280, 24/24 x 128": "Wan's attention, 27280 tokens",
    },
    "DSA block, one step on the GPU, µs": {
        "step, batch 16, 32k context": "Sparse attention (DSA) layer, batch 16, 32k context",
    },
    "1 to 64 rows on the GPU, µs": {"rmsnorm, 64 x 4096": "RMSNorm, 64x4096"},
    "Norms on the GPU, µs": {"rmsnorm, 16384 x 4096": "RMSNorm, 16384x4096"},
    "FP8 on the GPU, µs": {
        "add_rmsnorm, per group, 16384 x 4096": "Add and RMSNorm into FP8, 16384x4096",
    },
    "DiT norms on the GPU, µs": {
        "gate scale/shift, 27280 x 3072": "Modulated LayerNorm, 27280x3072",
    },
    "RoPE on the GPU, µs": {
        "qk_norm_rope, per head, 16384 x (40 + 8) x 128": "QK norm and RoPE, 16384 tokens",
    },
    "Activations on the GPU, µs": {"swiglu, 8192 x 14336": "SwiGLU, 8192x14336"},
    "Sampling on the GPU, µs": {
        "both, 64 x 151936, bfloat16, peaked": "Top-k and top-p sampling, 64x151936",
    },
    "linear, 1 to 16 rows of Llama 3.1 8B on the GPU, µs": {
        "1 x 4096 x 14336": "Matmul, 1x4096x14336",
    },
    "linear, 32 to 512 rows of GLM-5.3-Flash on the GPU, µs": {
        "512 x 512 x 4096": "Matmul, 512x512x4096",
    },
    "linear, 4096 rows on the GPU, µs": {"4096 x 4096 x 4096": "Matmul, 4096x4096x4096"},
    "scaled_mm in blocks on the GPU, µs": {
        "16 x 7168 x 7168": "FP8 matmul, 16x7168x7168",
        "4096 x 7168 x 16384": "FP8 matmul, 4096x7168x16384",
    },
}
"""The labels of the page's rows, by table and case."""


@dataclass(frozen=True)
class Summary:
    """A row of the page's attention table, which sums up many cases."""

    label: str
    tables: str
    """The start of the titles of the tables that hold the cases."""
    baselines: tuple[str, ...]
    """A case's speed-up is over the fastest of these."""
    least_bytes: int = 0

    def covers(self, record: Record) -> bool:
        is_large = (record.get("bytes_moved") or 0) >= self.least_bytes
        return is_large and str(record["table"]).startswith(self.tables)


FA3 = "flash_attn_3"
SUMMARIES = [
    Summary(
        "Prefill, over FlashAttention-3 and cuDNN", "Attention, BF16 prefill on", (FA3, "eager")
    ),
    Summary("FP8 prefill, over Spotweld's BF16", "Attention, FP8 prefill on", (OURS_IN_BF16,)),
    Summary("Paged decode, over FlashAttention-3", "Attention, paged decode from a BF16", (FA3,)),
    Summary("The same from an FP8 cache", "Attention, paged decode from an FP8", (FA3,)),
    Summary(
        "Decoding 250 MB or more, over only reading it",
        "Attention, paged decode",
        (READ,),
        least_bytes=250 * 10**6,
    ),
    Summary("Paged prefill, over unpaged", "Attention, paged prefill from a BF16", (UNPAGED,)),
    Summary("The same from an FP8 cache", "Attention, paged prefill from an FP8", (UNPAGED,)),
    Summary("Portable kernels, over FlashAttention-2", "Attention, portable path", ("eager",)),
    Summary("CPU prefill, over PyTorch", "Attention, prefill on the CPU", ("eager",)),
    Summary("CPU decode, over PyTorch", "Attention, decode on the CPU", ("eager",)),
]


README_ROWS = {
    (generate.DECODING, VLLM): {
        "Qwen3-8B, batch 1, context 1024, BF16": "A step of Qwen3-8B at batch 1",
        "Qwen3-8B, batch 1, context 1024, FP8": "The same in FP8",
        "Qwen3-8B, batch 16, context 1024, BF16": "A step at batch 16",
        "Qwen3-8B, batch 16, context 8192, BF16": "The same after 8192 tokens",
    },
    (generate.PREFILL, VLLM): {"Qwen3-8B, batch 1, context 4096, BF16": "A 4096-token prompt"},
    (generate.SAMPLED, generate.GREEDY): {
        "Qwen3-8B, batch 1, context 1024, BF16": "A step with top-p and a penalty",
    },
    (generate.FIRST_CALL, generate.LATER): {
        "Qwen3-8B, a loaded model": "The first call",
        "Qwen3-8B, a new batch size": "A new batch size",
    },
    (generate.ON_CPU, "eager"): {
        "SmolLM2-135M, batch 1, context 64, BF16": "A step of SmolLM2-135M on the CPU",
        "SmolLM2-135M, batch 16, context 64, BF16": "The same at batch 16",
    },
}
"""The labels of the README's rows, by table and what they are compared with, and then by case."""


def by_name(records: list[Record]) -> dict[tuple[str, str], Record]:
    return {(record["table"], record["case"]): record for record in records}


def objection(data: Data, machine: dict[str, str], new: Record) -> str | None:
    """Says why publishing a new row would mislead, if it would."""
    measured, published = processor(machine, [new]), processor(data["machine"], [new])
    if not is_on_cpu(new) and measured != published:
        return f"it was measured on {measured}, and the data on {published}"
    # Without its strongest peer, a row's speed-up would grow for no reason. So a row must have the
    # peers of the row it replaces, or else the peers that the whole of its table has. It must also
    # have whatever the pages say it is compared with.
    table = [old for old in data["results"] if old["table"] == new["table"]]
    alike = [old for old in table if old["case"] == new["case"]] or table
    expected = [peer for peer in PEERS if alike and all(peer in old["values"] for old in alike)]
    expected += [name for summary in SUMMARIES if summary.covers(new) for name in summary.baselines]
    expected += [baseline for title, baseline in README_ROWS if title == new["table"]]
    missing = [name for name in dict.fromkeys(expected) if name not in new["values"]]
    return f"it has no time for {listed(missing)}" if missing else None


def merged(data: Data, run: Path, force: bool) -> Data:
    machine, records = saved.read(run)
    if OURS not in machine:
        raise ValueError(f"{run} must be a file that `spotweld bench --json` wrote")
    key = f"{machine[OURS]}-{hashlib.sha256(json.dumps(machine).encode()).hexdigest()[:6]}"

    accepted = []
    for record in records:
        if not force and (reason := objection(data, machine, record)):
            print(f"Left out {record['table']}: {record['case']}, as {reason}.")
        else:
            values = {name: float(f"{value:.5g}") for name, value in record["values"].items()}
            accepted.append(record | {"values": values, "machine": key})
    print(f"Merged {len(accepted)} of the {len(records)} rows in {run}.")

    rows = list(by_name(data["results"] + accepted).values())
    tables = list(dict.fromkeys(row["table"] for row in rows))
    rows.sort(key=lambda row: tables.index(row["table"]))
    used = {row["machine"] for row in rows}
    machines = {name: m for name, m in (data["machines"] | {key: machine}).items() if name in used}
    return data | {"machines": machines, "results": rows}


def data_text(data: Data) -> str:
    header = json.dumps({key: value for key, value in data.items() if key != "results"}, indent=1)
    rows = ",\n".join(f"  {json.dumps(row, ensure_ascii=False)}" for row in data["results"])
    return header.removesuffix("\n}") + f',\n "results": [\n{rows}\n ]\n}}\n'


def page_row(label: str, record: Record | None) -> str:
    if record is None:
        return f"| {label} | not measured | | | |"
    values, unit = record["values"], record["table"].rpartition(", ")[2].split()[0]
    peer = min((peer for peer in PEERS if peer in values), key=values.get)
    times = [f"{rounded(values[name])} {unit}" for name in (OURS, peer)]
    speedup = f"{values[peer] / values[OURS]:.2f}x"
    return f"| {' | '.join([label, *times, PEER_NAMES[peer], speedup])} |"


def summary_row(summary: Summary, records: list[Record]) -> str:
    ratios = [
        min(values[name] for name in summary.baselines) / values[OURS]
        for values in (record["values"] for record in records if summary.covers(record))
        if all(name in values for name in summary.baselines)
    ]
    if not ratios:
        return f"| {summary.label} | not measured | |"
    return f"| {summary.label} | {geometric_mean(ratios):.2f}x | {min(ratios):.2f}x |"


def page_text(page: str, data: Data) -> str:
    """Returns the page with its two generated parts up to date."""
    records = by_name(data["results"])
    rows = {
        label: records.get((table, case))
        for table, labels in PAGE_ROWS.items()
        for case, label in labels.items()
    }
    shown = [record for record in rows.values() if record is not None]

    def versions(package: str) -> str:
        return listed(sorted({data["machines"][record["machine"]][package] for record in shown}))

    results = [
        "| Case | Spotweld | Best peer | Which | Speed-up |",
        "|---|--:|--:|---|--:|",
        *(page_row(label, record) for label, record in rows.items()),
        "",
        f"Measured on {processor(data['machine'], shown)} with Spotweld {versions(OURS)}.",
    ]
    attention = [
        "| Speed-up | Geometric mean | Least |",
        "|---|--:|--:|",
        *(summary_row(summary, data["results"]) for summary in SUMMARIES),
    ]
    parts = iter([results, attention])
    return GENERATED.sub(lambda _: "\n".join(next(parts)) + "\n", page)


def readme_row(label: str, baseline: str, record: Record) -> str:
    ours, other = record["values"][OURS], record["values"][baseline]
    if baseline == generate.LATER:
        result = f"{(ours - other) / 1e3:+.2f} s"
    else:
        result = f"{other / ours:.2f}x"
    name = (PEER_NAMES | {"eager": "transformers"}).get(baseline, baseline)
    return f"| {label} | {rounded(ours)} ms | {name}, {rounded(other)} ms | {result} |"


def readme_text(readme: str, data: Data) -> str:
    """Returns the README with a row for each case that has been measured, or with no table."""
    records = by_name(data["results"])
    rows = [
        (label, baseline, record)
        for (table, baseline), labels in README_ROWS.items()
        for case, label in labels.items()
        if (record := records.get((table, case))) and baseline in record["values"]
    ]
    if not rows:
        return GENERATED.sub("", readme)
    shown = [record for _, _, record in rows]
    processors = dict.fromkeys(processor(data["machines"][r["machine"]], [r]) for r in shown)
    lines = [
        "| Through `generate` | Spotweld | Compared with | Speed-up |",
        "|---|--:|---|--:|",
        *(readme_row(*row) for row in rows),
        "",
        f"[Measured](docs/performance.md#method) on {listed(list(processors))}.",
    ]
    if rates := [
        f"{r['values'][READ] / r['values'][OURS]:.0%} in {r['case'].split()[-1]}"
        for r in shown
        if READ in r["values"]
    ]:
        lines.append(f"Of the GPU's top read rate, a step at batch 1 reaches {listed(rates)}.")
    return GENERATED.sub(lambda _: "\n".join(lines) + "\n", readme)


def update(docs: Path, runs: list[Path], force: bool = False) -> None:
    data_file, page_file = docs / "benchmarks.json", docs / "performance.md"
    readme_file = docs.parent / "README.md"
    data = json.loads(data_file.read_text(encoding="utf-8"))
    for run in runs:
        data = merged(data, run, force)
    page = page_text(page_file.read_text(encoding="utf-8"), data)
    readme = readme_text(readme_file.read_text(encoding="utf-8"), data)
    draw_speedups(speedups(data["machine"], data["results"]), docs / "speedups.svg")
    data_file.write_text(data_text(data), encoding="utf-8")
    page_file.write_text(page, encoding="utf-8")
    readme_file.write_text(readme, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN.json")
    parser.add_argument(
        "--force",
        action="store_true",
        help="also merge rows that lack a peer or ran on another GPU",
    )
    arguments = parser.parse_args()
    try:
        update(DOCS, arguments.runs, arguments.force)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
