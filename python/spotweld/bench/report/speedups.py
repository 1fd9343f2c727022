"""What the chart of speed-ups shows: which cases count, and the row that each is in."""

import hashlib
import json
import re
from dataclasses import dataclass

from spotweld.bench.harness.case import OURS, PEERS, VLLM
from spotweld.bench.report.tables import Record, listed

_ROWS = {
    r"(Decoding|Prefill) through generate": "Language models through generate",
    r"Forward pass.*, BF16$": "Whole models, random weights",
    r"Forward pass.*, FP8( with FP8 attention)?$": "FP8 models, over stock BF16",
    r"Attention, BF16 prefill": "Attention, prefill",
    r"Attention, FP8 prefill": "Attention, FP8 prefill",
    r"Attention, paged decode": "Attention, paged decode",
    r"Sampling": "Sampling",
    r"(FP8 with )?1 to \d+ rows": "Row operators, 1 to 64 rows",
    r"Norms": "Norms",
    r"DiT norms": "DiT norms",
    r"Softmax": "Softmax",
    r"Activations": "Activations",
    r"RoPE": "RoPE and QK norm",
    r"FP8": "FP8 quantization",
    r"The latent cache": "Latent cache",
    r"DSA block": "DSA block",
    r"DSA top-k": "DSA top-k selection",
    r"linear, 1 to 16 rows": "linear, 1 to 16 rows",
    r"linear on random": "linear, random shapes",
    r"(gated_)?linear": "linear, more rows",
    r"scaled_mm in blocks on random": "FP8 matmuls, random shapes",
    r"(grouped_)?scaled_mm": "FP8 matmuls",
    r"Host cost": "Host time of an eager call",
}
"""The chart's rows, by a pattern for the start of "table: case". The first match counts, and a
table that matches none gets a row of its own."""

PEER_NAMES = {
    "eager": "eager PyTorch",
    "torch.compile": "torch.compile",
    "flashinfer": "FlashInfer",
    "deep_gemm": "DeepGEMM",
    "flash_attn_3": "FlashAttention-3",
    VLLM: "vLLM",
}
_TIME = re.compile(r", (µs|ms)\b[^,]*$")
_PLACE = re.compile(r" on the [CG]PU$")
_OMISSIONS = _CPU, _PORTABLE, _NO_PEER, _NO_TIME = (
    "on the CPU",
    "forced onto the portable path",
    "with no peer",
    "that measure memory",
)


@dataclass(frozen=True)
class Speedups:
    title: str
    rows: dict[str, list[float]]
    notes: list[str]
    """The lines under the chart, which name the peers and count the cases left out."""

    def digest(self) -> str:
        """Hashes what is drawn. Unlike the picture, the hash is the same with any matplotlib."""
        rows = [[name, [f"{value:.4f}" for value in row]] for name, row in self.rows.items()]
        return hashlib.sha256(json.dumps([self.title, rows, self.notes]).encode()).hexdigest()


def is_on_cpu(record: Record) -> bool:
    return " on the CPU" in record["table"]


def processor(machine: dict[str, str], records: list[Record]) -> str:
    """Returns the name of the GPU if any case ran there, or else the name of the CPU."""
    gpu = machine.get("cuda:0", machine.get("gpu"))
    if all(map(is_on_cpu, records)):
        return machine.get("cpu", "a CPU").split(", ")[0]
    if gpu is None:
        return "an unnamed device"
    return gpu.split(", ")[0] + ", portable back end" * ("portable" in gpu)


def _omission(record: Record, peers: tuple[str, ...]) -> str | None:
    values = record["values"]
    if not _TIME.search(record["table"]):
        return _NO_TIME
    if "portable path" in record["table"]:
        return _PORTABLE
    return None if values[OURS] and any(values.get(peer) for peer in peers) else _NO_PEER


def _row(record: Record) -> str:
    name = f"{record['table']}: {record['case']}"
    own = _PLACE.sub("", _TIME.sub("", record["table"]))
    return next((row for start, row in _ROWS.items() if re.match(start, name)), own)


def speedups(
    machine: dict[str, str], records: list[Record], peers: tuple[str, ...] = PEERS
) -> Speedups:
    """A chart shows one processor, so CPU cases are shown only if no GPU case is."""
    omissions = [_omission(record, peers) for record in records]
    if any(not why and not is_on_cpu(r) for r, why in zip(records, omissions, strict=True)):
        omissions = [
            _CPU if is_on_cpu(r) else why for r, why in zip(records, omissions, strict=True)
        ]
    shown = [record for record, why in zip(records, omissions, strict=True) if not why]

    rows: dict[str, list[float]] = {row: [] for row in _ROWS.values()}
    for record in shown:
        values = record["values"]
        best = min(values[peer] for peer in peers if values.get(peer))
        rows.setdefault(_row(record), []).append(best / values[OURS])

    ran = [peer for peer in PEERS if peer in peers and any(peer in r["values"] for r in shown)]
    counts = [f"{omissions.count(why)} {why}" for why in _OMISSIONS if why in omissions]
    notes = [f"Peers: {listed([PEER_NAMES[peer] for peer in ran])}."] if ran else []
    notes += [f"Cases left out: {listed(counts)}."] if counts else []
    title = f"Speed-up over the best peer, on {processor(machine, shown or records)}"
    return Speedups(title, {name: row for name, row in rows.items() if row}, notes)
