"""Shows a run's results as Markdown tables."""

from statistics import geometric_mean
from typing import Any

from spotweld.bench.harness.case import COPY, OURS, PEERS, READ

Record = dict[str, Any]
"""One case, as `--json` stores it: "table", "case", and the fields of `Result`."""

_LIMITS = {COPY: "Of copy rate", READ: "Of read rate"}


def _speedup(record: Record) -> float | None:
    """Returns the speed-up over the best peer, unless the case has ratio columns of its own."""
    if record["speedups_over"] or record["shares_of"]:
        return None
    values = record["values"]
    peers = [value for name, value in values.items() if name in PEERS]
    return min(peers) / values[OURS] if peers else None


def _factor(speedup: float) -> str:
    return f"{speedup:.3f}x" if speedup < 1.1 else f"{speedup:.2f}x"


def rounded(value: float) -> str:
    """Shows two decimals below 10, one below 1000, and none from there on."""
    return f"{value:.{(value < 10) + (value < 1000)}f}"


def _cells(record: Record) -> dict[str, str]:
    values = record["values"]
    cells = {"Case": record["case"]}
    if record["bytes_moved"] is not None:
        cells["MB"] = f"{record['bytes_moved'] / 1e6:.0f}"
    for name in sorted(values, key=lambda name: (name != OURS, name not in _LIMITS)):
        cells[name] = rounded(values[name])
    if record["flops"] is not None:
        rate = record["flops"] / values[OURS] / 1e6
        cells["TFLOPS"] = f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"
    for limit, column in _LIMITS.items():
        if limit in values:
            cells[column] = f"{values[limit] / values[OURS]:.1%}"
    if (speedup := _speedup(record)) is not None:
        cells["Speed-up"] = _factor(speedup)
    for name in record["speedups_over"]:
        cells[f"Speed-up over {name}"] = _factor(values[name] / values[OURS])
    for name in record["shares_of"]:
        cells[f"Of {name}"] = f"{values[OURS] / values[name]:.1%}"
    return cells


def summary(record: Record) -> str:
    """Shows the cells of a case on one line, and its notes under it."""
    cells = [f"{column}: {cell}" for column, cell in _cells(record).items() if column != "Case"]
    return "\n".join(f"    {line}" for line in [", ".join(cells), *record["notes"]])


def _table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    columns.sort(key=lambda column: (column.startswith("Speed-up"), column in _LIMITS.values()))
    widths = [
        max(3, len(column), *(len(row.get(column, "")) for row in rows)) for column in columns
    ]

    def line(cells: list[str]) -> str:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        return "| " + " | ".join([cells[0].ljust(widths[0]), *padded[1:]]) + " |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    body = [[row.get(column, "") for column in columns] for row in rows]
    return "\n".join(map(line, [columns, rule, *body]))


def _notes(rows: list[Record]) -> list[str]:
    """A note that all of several cases have stands once."""
    shared = [note for note in rows[0]["notes"] if all(note in row["notes"] for row in rows)]
    shared = shared if len(rows) > 1 else []
    own = [f"{row['case']}: {note}" for row in rows for note in row["notes"] if note not in shared]
    return [f"Every case: {note}" for note in shared] + own


def tables(records: list[Record]) -> str:
    sections = []
    for title in dict.fromkeys(record["table"] for record in records):
        rows = [record for record in records if record["table"] == title]
        notes = "".join(f"\n- {note}" for note in _notes(rows))
        speedups = [speedup for row in rows if (speedup := _speedup(row)) is not None]
        if len(speedups) > 1:
            notes = f"\nGeometric mean of the speed-ups: {geometric_mean(speedups):.2f}x.\n{notes}"
        sections.append(f"### {title}\n\n{_table([_cells(row) for row in rows])}\n{notes}".rstrip())
    return "\n\n".join(sections)


def listed(words: list[str]) -> str:
    """Joins the words as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
