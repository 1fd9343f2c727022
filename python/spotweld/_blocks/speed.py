"""Chooses between Spotweld's kernels and PyTorch's, by rules that are fitted to benchmarks."""

from functools import cache

import torch
from torch import Tensor
from torch.compiler import is_compiling

from spotweld._core import native
from spotweld._core.dispatch import constant_when_compiled

HALF_DTYPES = (torch.bfloat16, torch.float16)

_SKINNY_ROWS = 16
_TILE_ROWS = 128
_NARROW_N = 1536
"""Up to this N, cuBLAS is faster on many rows."""
_LONG_K = 1536
"""From this K on, the CPU kernel's final reduction is a small share of its time."""

_has_wgmma = cache(native.export("has_wgmma"))
_has_amx = native.export("has_amx")
_cpu_backend = native.export("cpu_backend")


def kernels_of(x: Tensor) -> str:
    """The kernels for the device of `x`: "wgmma", "portable", a CPU back end, or "none"."""
    if x.is_cuda:
        return gpu_kernels(x.device.index)
    return _cpu_kernels() if x.is_cpu else "none"


@constant_when_compiled
def gpu_kernels(gpu: int) -> str:
    """The WGMMA kernels need a Hopper GPU, a build for it, and the tuned back end."""
    return "wgmma" if _has_wgmma(gpu) else "portable"


@constant_when_compiled
def _cpu_kernels() -> str:
    return str(_cpu_backend())


@constant_when_compiled
def has_amx() -> bool:
    return bool(_has_amx())


def is_faster(
    kernels: str, dtype: torch.dtype, rows: int | None, n: int, k: int, has_epilogue: bool
) -> bool:
    """Whether to take our matmul. `rows` is None in a graph that is compiled for any number."""
    if kernels != "wgmma":
        return rows is not None and rows in _faster_cpu_rows(kernels, dtype, k)
    if dtype not in HALF_DTYPES:
        return False
    if rows is not None and rows <= _SKINNY_ROWS:
        return True
    if n % 8 != 0 or k % 8 != 0:  # TMA needs rows that start at multiples of 16 bytes.
        return False
    if has_epilogue:  # PyTorch needs one more launch, which costs more than cuBLAS ever gains.
        return True
    return rows is not None and (rows <= 256 or (rows >= 4096 and n > _NARROW_N))


def _faster_cpu_rows(kernels: str, dtype: torch.dtype, k: int) -> range:
    if kernels not in ("avx2", "avx512") or dtype not in (torch.float32, *HALF_DTYPES):
        return range(0)
    is_long = k >= _LONG_K
    if dtype == torch.float32:
        return range(2, (_SKINNY_ROWS if is_long else 4) + 1)
    if dtype == torch.bfloat16:
        return range(1, _SKINNY_ROWS + 1)
    # On a CPU with AVX-512, PyTorch may use FP16 instructions or AMX. We use neither for float16.
    most = _SKINNY_ROWS if kernels == "avx2" else 8 if is_long else 4
    return range(2, most + 1)


def suits_kernel(x: Tensor, weight: Tensor, has_epilogue: bool = False) -> bool:
    """Whether `linear` does what `F.linear` would, and is at least as fast."""
    compiling = is_compiling()
    # The only subclass known to hold plain values is a collective's pending result.
    if type(x) is not Tensor and not compiling and not hasattr(x, "trigger_wait"):
        return False
    if (dtype := x.dtype) != weight.dtype or x.device != weight.device or weight.stride(1) != 1:
        return False
    n, k = weight.shape
    rows: int | None = x.numel() // (k or 1)
    if compiling:  # Branching on a dynamic size would recompile the model as the size changes.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        rows = rows if has_static_value(rows) else None  # type: ignore[arg-type]
    if not is_faster(kernels_of(x), dtype, rows, n, k, has_epilogue):
        return False
    return not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def suits_gated_kernel(x: Tensor) -> bool:
    """Whether a gated matmul may be one kernel, which needs more than one tile of rows."""
    return x.numel() > _TILE_ROWS * x.shape[-1] and kernels_of(x) == "wgmma"


def describe_matmul(weight: Tensor) -> tuple[bool, str]:
    """Whether a plain layer with this weight ever takes our matmul, and the rule in words."""
    if weight.is_meta:
        return True, "It is offloaded, and takes the faster matmul of the device that runs it"
    kernels, dtype = kernels_of(weight), str(weight.dtype).removeprefix("torch.")
    if kernels == "wgmma" and weight.dtype in HALF_DTYPES:
        return True, "Spotweld's matmul, or PyTorch's at the sizes where that is faster"
    if rows := _faster_cpu_rows(kernels, weight.dtype, weight.shape[1]):
        return True, f"Spotweld's matmul for {rows[0]} to {rows[-1]} rows, or else PyTorch's"
    return False, f"PyTorch's matmul, as Spotweld's is not tuned for {dtype} on {weight.device}"


def is_attention_faster(kernels: str, dtype: torch.dtype, head_dim: int, is_decoding: bool) -> bool:
    """Whether to take our attention. `is_decoding` means that each sequence has one query."""
    if kernels in ("wgmma", "portable"):
        is_tuned = dtype in HALF_DTYPES and head_dim % 8 == 0 and head_dim <= 256
        return is_tuned and (is_decoding or kernels == "wgmma")
    if kernels not in ("avx2", "avx512") or dtype not in (torch.float32, *HALF_DTYPES):
        return False
    if kernels == "avx512" and dtype == torch.bfloat16 and not is_decoding and not has_amx():
        return False  # PyTorch may use the BF16 instructions of AVX-512, and we do not.
    return head_dim <= 512


def fp8_slowdown(weight: Tensor) -> str | None:
    """A warning if FP8 is slower than 16 bits on the weight's device, and otherwise None."""
    if weight.is_meta or kernels_of(weight) == "wgmma":
        return None
    return f"On {weight.device} it only saves memory, as FP8 matmuls are fast on Hopper alone"
