"""Where Spotweld's matmuls are measured to be at least as fast as PyTorch's.

docs/models.md gives the rules, and docs/performance.md the measurements behind them.
"""

from functools import cache

import torch
from torch import Tensor
from torch.compiler import is_compiling

from spotweld._core import native
from spotweld._core.dispatch import constant_when_compiled

HALVES = (torch.bfloat16, torch.float16)

_SKINNY_ROWS = 16
_NARROW = 1536
"""Up to this N, a matmul has too few tiles to fill a Hopper."""
_LONG = 1536
"""From this K on, the CPU's kernel spends little of its time on finishing sums."""

_has_wgmma = cache(native.export("has_wgmma"))
_cpu_backend = native.export("cpu_backend")


@constant_when_compiled
def has_wgmma(gpu: int) -> bool:
    """Whether it is a Hopper, the build is for it, and the tuned path is on."""
    return bool(_has_wgmma(gpu))


def is_on_hopper(x: Tensor) -> bool:
    """Whether it is a 16-bit tensor on such a GPU."""
    return x.is_cuda and x.dtype in HALVES and has_wgmma(x.device.index)


@constant_when_compiled
def _cpu_kernels() -> str:
    return str(_cpu_backend())


def _kernels_of(x: Tensor) -> str:
    """The matmuls that we would run where it is: "wgmma", "portable", or a back end of the CPU."""
    if x.is_cuda:
        return "wgmma" if has_wgmma(x.device.index) else "portable"
    return _cpu_kernels() if x.is_cpu else "none"


def is_faster(
    kernels: str, dtype: torch.dtype, rows: int | None, n: int, k: int, has_epilogue: bool
) -> bool:
    """Whether to take our matmul. `rows` is None in a graph that is compiled for any number."""
    if kernels != "wgmma":
        return rows is not None and rows in _rows_won_on_a_cpu(kernels, dtype, k)
    if dtype not in HALVES:
        return False
    if rows is not None and rows <= _SKINNY_ROWS:
        return True
    if n % 8 != 0 or k % 8 != 0:  # The copy engine needs rows that start at multiples of 16 bytes.
        return False
    if has_epilogue:  # It saves PyTorch a launch, which costs more than cuBLAS ever gains.
        return True
    return rows is not None and (rows <= 64 or (n > _NARROW and not 256 < rows < 4096))


def _rows_won_on_a_cpu(kernels: str, dtype: torch.dtype, k: int) -> range:
    if kernels not in ("avx2", "avx512") or dtype not in (torch.float32, *HALVES):
        return range(0)
    is_long = k >= _LONG
    if dtype == torch.float32:
        return range(2, (_SKINNY_ROWS if is_long else 4) + 1)
    least = 1 if is_long and dtype == torch.bfloat16 else 2
    # Beside AVX-512, PyTorch may have BF16 instructions or AMX, and we use neither.
    most = _SKINNY_ROWS if kernels == "avx2" else 8 if is_long else 4
    return range(least, most + 1)


def suits_kernel(x: Tensor, weight: Tensor, has_epilogue: bool = False) -> bool:
    """Whether `linear` does what `F.linear` would, and is at least as fast."""
    compiling = is_compiling()
    # Of the subclasses, only the pending result of a collective is known to be an ordinary tensor.
    if type(x) is not Tensor and not compiling and not hasattr(x, "trigger_wait"):
        return False
    if (dtype := x.dtype) != weight.dtype or x.device != weight.device or weight.stride(1) != 1:
        return False
    n, k = weight.shape
    rows: int | None = x.numel() // (k or 1)
    if compiling:  # A rule that asked about a dynamic size would compile the model again for each.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        rows = rows if has_static_value(rows) else None  # type: ignore[arg-type]
    if not is_faster(_kernels_of(x), dtype, rows, n, k, has_epilogue):
        return False
    return not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def describe_matmul(weight: Tensor) -> tuple[bool, str]:
    """Whether a plain layer ever takes our matmul where its weight is, and the rule in words."""
    if weight.is_meta:
        return True, "It is offloaded, and takes the faster matmul of the device that runs it"
    kernels, dtype = _kernels_of(weight), str(weight.dtype).removeprefix("torch.")
    if kernels == "wgmma" and weight.dtype in HALVES:
        return True, "Spotweld's matmul, or PyTorch's at the sizes where that is faster"
    if rows := _rows_won_on_a_cpu(kernels, weight.dtype, weight.shape[1]):
        return True, f"Spotweld's matmul for {rows[0]} to {rows[-1]} rows, or else PyTorch's"
    return False, f"PyTorch's matmul, as Spotweld's is not tuned for {dtype} on {weight.device}"


def fp8_slowdown(weight: Tensor) -> str | None:
    """A sentence that says so, if FP8 makes a model slower where the weight is."""
    if weight.is_meta or _kernels_of(weight) == "wgmma":
        return None
    return f"On {weight.device} it only saves memory, as FP8 matmuls are fast on Hopper alone"
