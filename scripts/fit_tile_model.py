"""Fits the cost model of the Hopper matmul to measured times, and picks its candidates.

    cmake -B build/sweep -DSPOTWELD_TESTS=ON
    cmake --build build/sweep --target spotweld_tile_sweep
    build/sweep/tests/cpp/spotweld_tile_sweep SECONDS SEED > sweep.csv
    python scripts/fit_tile_model.py sweep.csv

The sweep needs an idle Hopper GPU, and a minute is enough. This script prints the weights for
src/gemm/schedule/cost_model.hpp, and the candidates for tiles.hpp beside it. The regret is how much
longer the model's choices take than the fastest tilings measured, noise included.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

SERIAL = 5
"""The number of `kSerial`, the last of the resources."""
LEAST_GAIN = 0.00012
"""A candidate must lower the mean regret by this much."""
NOISE = 0.015
"""The relative error of a measured time."""
STEPS = 600

Row = dict[str, str]


@dataclass(frozen=True)
class Sweep:
    """The measured tilings of one kind of operand. Each tensor has a row for each tiling."""

    terms: Tensor
    resources: Tensor
    """A row for each term instead, with a 1 in the column of its resource."""
    cycles: Tensor
    problems: Tensor

    @staticmethod
    def of(rows: list[Row], columns: list[str]) -> "Sweep":
        numbers: dict[str, int] = {}
        resources = torch.tensor([int(column.partition(":")[0]) for column in columns])
        return Sweep(
            torch.tensor([[float(row[column]) for column in columns] for row in rows]).double(),
            torch.nn.functional.one_hot(resources, SERIAL + 1).double(),
            torch.tensor([float(row["cycles"]) for row in rows]).double(),
            torch.tensor([numbers.setdefault(row["problem"], len(numbers)) for row in rows]),
        )

    def by_problem(self, values: Tensor, reduction: str) -> Tensor:
        result = values.new_zeros(int(self.problems.max()) + 1)
        return result.scatter_reduce(0, self.problems, values, reduction, include_self=False)

    def estimates(self, weights: Tensor) -> Tensor:
        busy = self.terms @ (weights[:, None] * self.resources)
        return busy[:, :SERIAL].pow(4).sum(1).pow(0.25) + busy[:, SERIAL]

    def regrets(self, estimates: Tensor) -> Tensor:
        """For each problem, the log of the chosen tiling's time over the best one's."""
        is_chosen = estimates == self.by_problem(estimates, "amin")[self.problems]
        chosen = self.by_problem(self.cycles.where(is_chosen, torch.inf), "amin")
        return (chosen / self.by_problem(self.cycles, "amin")).log()


def fit(sweep: Sweep) -> Tensor:
    """Minimizes the expected regret of a noisy choice, and the errors among the fast tilings."""
    slowdowns = (sweep.cycles / sweep.by_problem(sweep.cycles, "amin")[sweep.problems]).log()
    importance = (-6 * slowdowns).exp()

    def shares(values: Tensor) -> Tensor:
        return values / sweep.by_problem(values, "sum")[sweep.problems]

    # The weights are squares, which keeps them from turning negative.
    roots = torch.full((sweep.terms.shape[1],), 0.5, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([roots], lr=0.04)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        logs = sweep.estimates(roots**2).log()
        leads = sweep.by_problem(logs.detach(), "amin")[sweep.problems] - logs
        regret = sweep.by_problem(shares((leads / NOISE).exp()) * slowdowns, "sum").mean()
        # An error that all the tilings of a problem share hardly matters.
        errors = logs - sweep.cycles.log()
        common = sweep.by_problem(errors * shares(importance), "sum")[sweep.problems]
        squares = (importance * ((errors - common) ** 2 + 0.05 * errors**2)).mean()
        (regret + 30 * squares).backward()
        optimizer.step()
        schedule.step()
    return (roots.detach() ** 2 * sweep.terms.any(0)).round(decimals=2)


def pick(sweep: Sweep, estimates: Tensor, candidates: list[str]) -> tuple[list[str], Tensor]:
    """Adds the candidate that helps most, one at a time. Returns them, and their regrets."""
    names = sorted(set(candidates))
    numbers = torch.tensor([names.index(name) for name in candidates])

    def regrets(picked: list[int]) -> Tensor:
        allowed = torch.isin(numbers, torch.tensor(picked))
        # A problem that was measured with none of them counts as a bad choice.
        is_covered = sweep.by_problem(allowed.int(), "amax").bool()
        return sweep.regrets(estimates.where(allowed, torch.inf)).where(is_covered, 0.3)

    picked: list[int] = []
    regret = torch.inf
    while True:
        less, best = min((regrets([*picked, i]).mean().item(), i) for i in range(len(names)))
        if regret - less < LEAST_GAIN:
            return sorted(names[i] for i in picked), regrets(picked)
        picked, regret = [*picked, best], less


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("sweep", type=Path, help="the output of spotweld_tile_sweep")
    with parser.parse_args().sweep.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    columns = [column for column in rows[0] if ":" in column]
    weights = []
    for lists in ("kCandidates", "kGatedCandidates"), ("kScaledCandidates",):
        weights.append(fit(Sweep.of([row for row in rows if row["list"] in lists], columns)))
        for name in lists:
            own = [row for row in rows if row["list"] == name]
            sweep, candidates = Sweep.of(own, columns), [row["candidate"] for row in own]
            picked, regrets = pick(sweep, sweep.estimates(weights[-1]), candidates)
            print(f"{name}: a mean regret of {regrets.mean():.1%} in {len(regrets)} problems")
            print(*(f"    {candidate}," for candidate in picked), sep="\n")
    print("Weights")
    for column, half, scaled in zip(columns, *weights, strict=True):
        print(f"    {column.partition(':')[2]}: {{{half:g}, {scaled:g}}}")


if __name__ == "__main__":
    main()
