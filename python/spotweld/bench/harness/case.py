"""A benchmark case, its result, and the names that results use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Function = Callable[..., Any]

OURS = "spotweld"
OURS_IN_BF16 = f"{OURS} BF16"
"""What an FP8 case is compared with, besides its peers."""
VLLM = "vllm"
PEERS = ("eager", "torch.compile", "flashinfer", "deep_gemm", "flash_attn_3", VLLM)
"""What a user would run in place of Spotweld. A speed-up is over the fastest of these."""
COPY = "copy"
READ = "read only"
"""`COPY` and `READ` name the memory's limits, which are timed like peers but are not peers."""

HOST_TABLE = "Host cost of an eager call, µs"
MEMORY_TABLE = "Peak memory of a call, MB"
SMALL_ROWS = 64
"""Up to this many rows, latency limits an operator and bandwidth does not."""


@dataclass
class Result:
    values: dict[str, float]
    """The measurement of each implementation, in the unit of the case's table. Less is better."""
    bytes_moved: int | None = None
    notes: list[str] = field(default_factory=list)
    flops: int | None = None
    """The floating-point operations of a call, if it is compute-bound."""
    speedups_over: list[str] = field(default_factory=list)
    """Implementations that each get a speed-up column, in place of the one over the best peer."""
    shares_of: list[str] = field(default_factory=list)
    """Implementations that each get a column with Spotweld's value as a share of theirs."""


@dataclass(frozen=True)
class Case:
    table: str
    """The title of the table that holds the case. It ends with the unit."""
    name: str
    run: Callable[[], Result]


@dataclass(frozen=True)
class Options:
    peers: tuple[str, ...]
    """The peers that were asked for and are installed."""
    gpu: torch.device | None
    filters: tuple[str, ...] = ()
    """What `--filter` gave. The command applies it, so only work that cases share needs it."""
    skipped: list[str] = field(default_factory=list)
    """A family adds the cases that it leaves out, and why. Each follows the word "Skipped"."""


def is_picked(filters: Sequence[str], table: str, case: str) -> bool:
    return not filters or any(text in f"{table}: {case}" for text in filters)
