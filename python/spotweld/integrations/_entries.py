"""What `report` returns, and its table."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Literal

State = Literal["fused", "quantized", "partly fused", "left alone"]

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_REASON_WIDTH = 64


@dataclass(frozen=True)
class Entry:
    """What a `Report` says about one module.

    Attributes:
        state: "fused" if the module runs on Spotweld's operators, "quantized" if it is an FP8
            linear layer, "partly fused" if something such as a hook or an adapter prevents one of
            its fusions, and "left alone" if it runs its original code.
        reason: Why it is in that state, or which kernel it runs. This may be empty.
        warns: Whether `accelerate` logs a warning about it, because it is slower than you would
            expect.
    """

    __module__ = "spotweld.integrations"

    state: State
    reason: str = ""
    warns: bool = False


class Report(Mapping[str, Entry]):
    """Maps each module's dotted name to its `Entry`, and prints as a table.

    A module that contains nothing that Spotweld can fuse, such as a VAE, has a single entry.

    Attributes:
        generate: Which loop a language model's `generate` runs, or None if no such model is fused.
            Its state is "fused" for Spotweld's loop, and "left alone" if the model needs
            transformers'. It is "partly fused" if only the latest call did, or had no CUDA graph.
    """

    __module__ = "spotweld.integrations"

    generate: Entry | None = None

    def __init__(self, entries: Mapping[str, Entry], generate: Entry | None = None) -> None:
        self._entries = dict(entries)
        self.generate = generate

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def names(self, state: State) -> list[str]:
        """Returns the names of the modules that are in this state."""
        return [name for name, entry in self.items() if entry.state == state]

    def warnings(self) -> list[str]:
        """Returns the warnings that `accelerate` would log."""
        counts = Counter(entry for entry in self.values() if entry.warns)
        return [
            f"{entry.reason} (modules {entry.state}: {count})" for entry, count in counts.items()
        ]

    def __repr__(self) -> str:
        rows = [("Modules", "State", "Why, or how")]
        loop = [] if self.generate is None else [("generate()", self.generate)]
        for entry, run in groupby([*self._grouped(), *loop], key=lambda row: row[1]):
            lines = textwrap.wrap(entry.reason, _REASON_WIDTH)
            names = _with_siblings_joined([name or "(the model)" for name, _ in run])
            states = [entry.state] * (1 if lines else len(names))  # A reason spans its rows.
            rows += zip_longest(names, states, lines, fillvalue="")
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        return "\n".join(f"{a:{widths[0]}}  {b:{widths[1]}}  {c}".rstrip() for a, b, c in rows)

    def _grouped(self) -> Iterator[tuple[str, Entry]]:
        """Joins equal entries whose names differ only in their first index."""
        groups: dict[tuple[str, str, Entry], list[int]] = defaultdict(list)
        for name, entry in self.items():
            if index := _INDEX.search(name):
                groups[name[: index.start()], name[index.end() :], entry].append(int(index[0]))
            else:
                groups[name, "", entry] = []
        for (before, after, entry), indices in groups.items():
            yield before + _ranges(indices) + after, entry


def _ranges(indices: Sequence[int]) -> str:
    """Formats indices as in "{0-3,7}"."""
    runs = [[i for _, i in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(indices) > 1 else text


def _with_siblings_joined(names: Sequence[str]) -> list[str]:
    """Joins consecutive names that have the same parent, as in "mlp.{gate_proj,up_proj}"."""
    joined = []
    for parent, run in groupby(names, key=lambda name: name[: name.rfind(".") + 1]):
        ends = [name.removeprefix(parent) for name in run]
        joined.append(parent + (f"{{{','.join(ends)}}}" if len(ends) > 1 else ends[0]))
    return joined
