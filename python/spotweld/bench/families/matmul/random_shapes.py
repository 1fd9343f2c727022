"""The matmuls beside cuBLAS on random shapes, as a prompt may have any length.

M is log-uniform from 1 to 8192, and N and K are widths that real models have. A case is named
M x N x K. Block FP8 is compared with cuBLAS's kernel for one scale a tensor, which is its fastest.
"""

import random
from collections.abc import Iterator
from functools import partial

from spotweld.bench.families.matmul.linear import Matmul
from spotweld.bench.families.matmul.scaled_mm import Dense, has_fp8
from spotweld.bench.harness.case import Case, Options

BF16_TABLE = "linear on random shapes on the GPU, µs"
FP8_TABLE = "scaled_mm in blocks on random shapes on the GPU, µs"

_COUNT = 200
_SEED = 3141
"""The cost model was not fitted to the shapes of this seed."""
_HIDDEN = [1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192]
_PROJECTED = [*_HIDDEN, 6144, 8960, 9728, 12288, 14336, 18944]


def _shapes() -> Iterator[tuple[int, int, int]]:
    """A layer either reads the hidden state or writes it."""
    generator = random.Random(_SEED)
    for _ in range(_COUNT):
        m = round(2 ** generator.uniform(0, 13))
        hidden, other = generator.choice(_HIDDEN), generator.choice(_PROJECTED)
        yield (m, other, hidden) if generator.random() < 0.5 else (m, hidden, other)


def cases(options: Options) -> Iterator[Case]:
    if options.gpu is None:
        return
    peers, shapes = tuple({"eager"} & {*options.peers}), dict.fromkeys(_shapes())
    for matmul in (Matmul(*shape, beside_read=False) for shape in shapes):
        yield Case(BF16_TABLE, str(matmul), partial(matmul.run, peers, options.gpu))
    for dense in (Dense(*shape) for shape in shapes if has_fp8(options.gpu)):
        yield Case(FP8_TABLE, str(dense), partial(dense.run, peers, options.gpu))
