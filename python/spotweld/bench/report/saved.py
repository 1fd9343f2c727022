"""Reads a saved report: what `--json` wrote, or Markdown with the tables that were printed."""

import json
import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from spotweld.bench.harness.case import COPY, OURS, PEERS
from spotweld.bench.report.tables import Record

_CHARTED = (OURS, COPY, *PEERS)
_MACHINE_LINE = re.compile(r"^(?:\| *)?(cpu|gpu|cuda:\d+)(?::| *\|) *([^|\n]+)", re.I | re.M)
"""A line that names a device, either as the command prints it or as a row of a table."""


def _tables(text: str) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields the heading above each table, and the table's cells."""
    title = ""
    for is_table, lines in groupby(text.splitlines(), key=lambda line: line.startswith("|")):
        if is_table:
            yield title, [[c.strip() for c in line.strip()[1:-1].split("|")] for line in lines]
        else:
            headings = [line.lstrip("#").strip() for line in lines if line.startswith("#")]
            title = headings[-1] if headings else title


def _from_markdown(text: str) -> tuple[dict[str, str], list[Record]]:
    records = []
    for title, (header, *rows) in _tables(text):
        if header[0] != "Case" or OURS not in header:
            continue
        for row in rows[1:]:  # The first row is the rule under the header.
            if len(row) != len(header):
                raise ValueError(f"{title}: {row[0]} has {len(row)} cells, not {len(header)}")
            cells = zip(header, row, strict=True)
            values = {name: cell for name, cell in cells if name in _CHARTED and cell}
            records.append({"table": title, "case": row[0], "values": values})
    return {key.lower(): value.strip() for key, value in _MACHINE_LINE.findall(text)}, records


def _from_json(text: str) -> tuple[dict[str, str], list[Record]]:
    content = json.loads(text)
    if content["version"] != 1:
        raise ValueError(f"its version must be 1, got {content['version']}")
    return {key: str(value) for key, value in content["machine"].items()}, content["results"]


def _checked(record: Record) -> Record:
    table, case = str(record["table"]), str(record["case"])
    try:
        values = {name: float(value) for name, value in record["values"].items()}
    except ValueError as error:
        raise ValueError(f"{table}: {case}: {error}") from None
    if OURS not in values or not all(0 <= value < math.inf for value in values.values()):
        raise ValueError(f"{table}: {case} needs measurements, one of them of {OURS}, got {values}")
    return record | {"table": table, "case": case, "values": values}


def read(path: Path) -> tuple[dict[str, str], list[Record]]:
    """Returns the machine and the cases. Those from Markdown have only a table, case and values."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        machine, results = (_from_json if text.lstrip().startswith("{") else _from_markdown)(text)
        records = [_checked(record) for record in results]
    except (OSError, ValueError) as error:
        raise ValueError(f"bench: cannot read {path}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"bench: {path} is not what --json writes: {error!r}") from None
    if not records:
        raise ValueError(f"bench: {path} holds no results of spotweld bench")
    return machine, records
