"""Draws charts. matplotlib is optional, so it is imported only when a chart is drawn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING

from spotweld.bench.harness.case import COPY, OURS, PEERS
from spotweld.bench.report.speedups import Speedups
from spotweld.bench.report.tables import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIN, _LOSS, _INK, _GREY, _GRID = "#2171b5", "#e6550d", "#1f2328", "#59636e", "#e4e7eb"
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@contextmanager
def _figure(path: Path, width: float, height: float, description: str) -> Iterator["Figure"]:
    """Yields a figure, and then saves it. It is opaque, for dark pages, and reproducible as SVG."""
    from matplotlib import rc_context, style
    from matplotlib.figure import Figure

    with style.context("default"), rc_context():
        style.use(
            {
                "figure.constrained_layout.h_pad": 0.06,
                "figure.constrained_layout.w_pad": 0.14,  # A viewer's font may be wider.
                "font.size": 9,
                "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
                "svg.fonttype": "none",
                "svg.hashsalt": OURS,
                "text.parse_math": False,
            }
        )
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        metadata = {"Date": None, "Description": description} if path.suffix == ".svg" else None
        figure.savefig(path, dpi=130, metadata=metadata)


def _log_axis(axes: "Axes", values: list[float]) -> None:
    low, high = min([0.8, *values]) / 1.1, max([2.0, *values]) * 1.1
    powers = range(math.floor(math.log2(low)), math.ceil(math.log2(high)) + 1)
    ticks = [2.0**power for power in powers] + [0.75, 1.5, 3] * (high / low < 50)
    axes.set_xscale("log")
    axes.set_xticks(sorted(ticks), [f"{tick:.4g}x" for tick in sorted(ticks)])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.grid(axis="x", color=_GRID)
    axes.axvline(1, color=_INK, linewidth=0.9)


def draw_speedups(chart: Speedups, path: Path) -> None:
    """Draws a row for each family, with a dot for each case."""
    rows = list(chart.rows.values())
    places = range(len(rows))
    means = [geometric_mean(row) for row in rows]
    # Multiples of the golden ratio spread equal cases evenly over a row's height.
    dots = [
        (value, place + 0.56 * ((0.5 + index * _GOLDEN_RATIO) % 1 - 0.5))
        for place, row in enumerate(rows)
        for index, value in enumerate(row)
    ]
    with _figure(path, 8.6, 1.25 + 0.185 * max(len(rows), 2), chart.digest()) as figure:
        axes = figure.subplots()
        _log_axis(axes, [value for value, _ in dots])
        for label, color, wins in ("as fast or faster", _WIN, True), ("slower", _LOSS, False):
            x, y = ([dot[axis] for dot in dots if (dot[0] >= 1) == wins] for axis in (0, 1))
            label = f"{label} ({len(x)})"
            axes.plot(x, y, "o", color=color, alpha=0.7, markersize=3.6, mew=0, label=label)
        axes.plot(means, places, "|", color=_INK, markersize=11, mew=2, label="geometric mean")

        axes.set_yticks(places, list(chart.rows))
        axes.set_ylim(max(len(rows), 1) - 0.4, -0.6)
        right = axes.secondary_yaxis("right")
        right.set_ticks(places, [f"{mean:.2f}x" for mean in means], fontweight="bold")
        for each in axes, right:
            each.tick_params(length=0, labelcolor=_INK)
            each.spines[:].set_visible(False)
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=3,
            frameon=False,
            borderpad=0,
            borderaxespad=0.3,
            handletextpad=0,
            labelcolor=_GREY,
        )
        figure.suptitle(chart.title, x=0.016, ha="left", color=_INK, size=11, weight="bold")
        figure.supxlabel("\n".join(chart.notes), x=0.016, ha="left", color=_GREY, size=8)


def draw_copy_rates(records: list[Record], title: str, peers: tuple[str, ...], path: Path) -> None:
    """Draws each memory-bound case as a share of the copy rate, with a mark for every peer."""
    rows = [record for record in records if COPY in record["values"]]
    places = range(len(rows))

    def shares(name: str) -> list[float]:
        return [100 * r["values"][COPY] / (r["values"].get(name) or math.nan) for r in rows]

    with _figure(path, 10, 1.8 + 0.28 * len(rows), title) as figure:
        axes = figure.subplots()
        axes.barh(places, shares(OURS), color="#9ecae1", label=OURS)
        colors = "#636363", "#e6550d", "#31a354", "#756bb1", "#8c564b", "#e377c2"
        for peer, marker, color in zip(PEERS, "oDs^vP", colors, strict=True):
            if peer in peers and any(peer in row["values"] for row in rows):
                axes.plot(shares(peer), places, marker, color=color, markersize=5, label=peer)
        axes.axvline(100, color="black", linewidth=0.8)
        axes.set_yticks(places, [row["case"] + " (CPU)" * ("CPU" in row["table"]) for row in rows])
        axes.set(title=title, xlabel="% of the copy rate", ylim=(len(rows) - 0.4, -0.6))
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
