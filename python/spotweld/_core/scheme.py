"""Quantization schemes, and the text in which the native code takes one."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import inf
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn

import torch

SCALE_LAYOUTS = ("tma", "row_major", "column_major")
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
FLOAT_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SCALE_DTYPES = (*FLOAT_SCALE_DTYPES, torch.float8_e8m0fnu)
PLAIN = None
"""In place of the text, for a tensor that is not quantized."""

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_DTYPE_NUMBERS = {  # The values of spotweld::DType.
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e8m0fnu: 4,
    torch.float4_e2m1fn_x2: 5,
    torch.float8_e4m3fnuz: 10,
    torch.float8_e5m2: 11,
}
_SWIZZLED = (
    (torch.float8_e4m3fn, (1, 32), torch.float8_e8m0fnu),
    (torch.float4_e2m1fn_x2, (1, 16), torch.float8_e4m3fn),
)


@dataclass(frozen=True)
class Scheme:
    """The format of a quantized tensor. Every scheme but `MXFP8` and `NVFP4` is an FP8 scheme.

    To vary a preset, write `dataclasses.replace(FP8_GROUP, block=(1, 64))`.

    **FP8.** Let `amax` be the largest magnitude in a block, and `F` the largest code: 448 for
    float8_e4m3fn, 240 for float8_e4m3fnuz and 57344 for float8_e5m2. Each step below is one
    correctly rounded FP32 operation:

        scale = max(max(min(amax, upper_bound), amax_floor) / F, scale_floor)
        scale is rounded up to a power of two if asked, and then converted to scale_dtype
        code = x / scale, clamped to ±F and rounded to nearest, ties to even

    - A NaN gets a NaN code. `amax` skips it, so no other value changes.
    - An infinity makes a dynamic scale non-finite, so its block decodes to NaN. Under a static
      scale it saturates.
    - A scale that is too large for `scale_dtype` saturates. If a scale is 0, or its reciprocal
      overflows, the codes are zeros. A float16 scale is at least 2^-24 unless `amax_floor` is 0.

    These settings reproduce other libraries' formulas:

    | Quantizer | Settings |
    |---|---|
    | vLLM and SGLang, per group | The defaults, with `power_of_two=True` for UE8M0 |
    | vLLM, per token | `amax_floor=0, scale_floor=1 / (512 * 448)` |
    | vLLM per tensor, SGLang per token | `amax_floor=0, reciprocal=True` |
    | DeepGEMM | `amax_floor=1e-4, reciprocal=True` |

    **MXFP8.** The scale is the smallest power of two that is at least `amax / 448` and 2^-127, and
    the code is `e4m3(x / scale)`. The OCP specification rounds the scale down instead, which lets
    values saturate. A NaN gets the code 0x7F, and `amax` skips it. An infinity makes a dynamic
    scale NaN (0xFF). For E8M0 scales of 32 values under the FP8 rules, give the scheme a
    `scale_layout`.

    **NVFP4.** With the global scale `G`, the scale is `e4m3(G * (amax * (1 / 6)))` and the code is
    `e2m1(x * (1 / (scale * (1 / G))))`. A NaN makes its block's scale NaN (0x7F), even a static
    one. An infinity does the same to a dynamic scale.

    In both formats, conversions round to nearest even and saturate. A block of zeros has a scale
    byte of 0 and zero codes, as does an NVFP4 block whose scale rounds to 0.

    Attributes:
        dtype: The dtype of the codes.
        block: The number of rows and columns that share a scale. 0 means the whole axis, and
            `(0, 0)` the whole tensor, including its batch dimensions.
        scale_dtype: For FP8, one of float32, bfloat16, float16 and float8_e8m0fnu.
        power_of_two: Rounds dynamic scales up to a power of two, as float8_e8m0fnu always does.
        upper_bound: Caps `amax`, so that larger values saturate.
        amax_floor: The smallest `amax` that is used.
        scale_floor: The smallest scale. For power-of-two scales, 0 means 1e-10.
        reciprocal: Computes codes as `x * (1 / scale)`, which changes about one code in 2000.
        scale_layout: The memory layout of new scales: "row_major", "column_major" or "tma". See
            `Quantized.scale_layout`. With None they are contiguous, except that groups within a
            row, as in `FP8_GROUP`, get "tma" on a GPU.
    """

    __module__ = "spotweld.quant"  # Pickles name the public module.

    dtype: torch.dtype
    block: tuple[int, int]
    scale_dtype: torch.dtype
    power_of_two: bool = False
    upper_bound: float = inf
    amax_floor: float = 1e-10
    scale_floor: float = 0.0
    reciprocal: bool = False
    scale_layout: str | None = None

    # Each instance works these out once. The text is empty for a scheme that no operator takes.
    _swizzled: ClassVar[bool]
    _text: ClassVar[str]

    def __post_init__(self) -> None:
        # NumPy's numbers become Python's, as `torch.load` would refuse them.
        object.__setattr__(self, "block", _as_block(self.block))
        for name in ("upper_bound", "amax_floor", "scale_floor"):
            object.__setattr__(self, name, _as_float(name, getattr(self, name)))
        for name in ("power_of_two", "reciprocal"):
            object.__setattr__(self, name, _as_bool(name, getattr(self, name)))
        for name in ("dtype", "scale_dtype"):
            if not isinstance(dtype := getattr(self, name), torch.dtype):
                _refuse(name, "a torch.dtype", dtype)
        if not (self.scale_layout is None or isinstance(self.scale_layout, str)):
            _refuse("scale_layout", "None or a string", self.scale_layout)
        rule = (self.power_of_two, self.upper_bound, self.amax_floor, self.scale_floor)
        usual = (*rule, self.reciprocal, self.scale_layout) == (False, inf, 1e-10, 0, False, None)
        swizzled = usual and (self.dtype, self.block, self.scale_dtype) in _SWIZZLED
        object.__setattr__(self, "_swizzled", swizzled)
        object.__setattr__(self, "_text", _text_of(self) if swizzled or not _fault(self) else "")

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves off the last fields that have their defaults, which older releases may lack."""
        named = list(fields(self))
        while getattr(self, named[-1].name) == named[-1].default:
            named.pop()
        return Scheme, tuple(getattr(self, field.name) for field in named)


def _refuse(name: str, wanted: str, got: object) -> NoReturn:
    raise ValueError(f"Scheme: {name} must be {wanted}, got {got!r}")


def _as_block(block: Any) -> tuple[int, int]:
    is_list = isinstance(block, (tuple, Sequence)) or getattr(block, "ndim", None) == 1
    sizes = list(block) if is_list else []
    if len(sizes) != 2 or not all(isinstance(size, (int, Integral)) for size in sizes):
        _refuse("block", "two integers, (rows, columns)", block)
    return int(sizes[0]), int(sizes[1])


def _as_float(name: str, number: object) -> float:
    if not isinstance(number, (float, Real)):
        _refuse(name, "a number", number)
    return float(number)


def _as_bool(name: str, flag: object) -> bool:
    if getattr(flag, "ndim", 0) != 0 or flag not in (False, True):
        _refuse(name, "True or False", flag)
    return bool(flag)


def _fault(scheme: Scheme) -> tuple[str, str] | None:
    """The first field that is wrong for FP8, and what it must be."""
    if scheme.dtype not in FP8_DTYPES:
        return "dtype", "float8_e4m3fn, float8_e4m3fnuz or float8_e5m2"
    if min(scheme.block) < 0 or max(scheme.block) >= 2**63:
        return "block", "two integers of at least 0"
    if scheme.scale_dtype not in SCALE_DTYPES:
        return "scale_dtype", "float32, bfloat16, float16 or float8_e8m0fnu"
    if not scheme.upper_bound > 0:
        return "upper_bound", "a number above 0"
    for name, floor in (("amax_floor", scheme.amax_floor), ("scale_floor", scheme.scale_floor)):
        if not 0 <= floor <= _LARGEST_FLOAT:
            return name, "a finite number of at least 0"
    if scheme.scale_layout not in (None, *SCALE_LAYOUTS):
        return "scale_layout", "'tma', 'row_major' or 'column_major'"
    return None


def _text_of(scheme: Scheme) -> str:
    """As ffi::SchemeText has it. The flag tells FP8 with E8M0 scales of 32 values from MXFP8."""
    exponents = scheme.scale_dtype == torch.float8_e8m0fnu and not scheme._swizzled
    members = (
        _DTYPE_NUMBERS[scheme.dtype],
        *scheme.block,
        _DTYPE_NUMBERS[scheme.scale_dtype],
        int(scheme.power_of_two or exponents),
        scheme.upper_bound,
        scheme.amax_floor,
        scheme.scale_floor,
        int(scheme.reciprocal),
    )
    return "".join([f"{member} " for member in members])


def scheme_text(operator: str, name: str, scheme: object) -> str:
    """Raises ValueError unless the operators take `scheme`."""
    if not isinstance(scheme, Scheme):
        raise ValueError(f"{operator}: {name} must be a Scheme, got {scheme}")
    if not scheme._text:
        field, wanted = _fault(scheme) or ("", "")
        raise ValueError(
            f"{operator}: {name} must be MXFP8 or NVFP4, or FP8 with a {field} that is {wanted}, "
            f"got {getattr(scheme, field)}"
        )
    return scheme._text


def values_per_byte(scheme: Scheme) -> int:
    return 2 if scheme.dtype == torch.float4_e2m1fn_x2 else 1


FP8_TENSOR = Scheme(torch.float8_e4m3fn, (0, 0), torch.float32)
FP8_ROW = Scheme(torch.float8_e4m3fn, (1, 0), torch.float32)
FP8_GROUP = Scheme(torch.float8_e4m3fn, (1, 128), torch.float32)
FP8_BLOCK = Scheme(torch.float8_e4m3fn, (128, 128), torch.float32)
MXFP8 = Scheme(*_SWIZZLED[0])
NVFP4 = Scheme(*_SWIZZLED[1])

PRESETS = {
    FP8_TENSOR: "FP8_TENSOR",
    FP8_ROW: "FP8_ROW",
    FP8_GROUP: "FP8_GROUP",
    FP8_BLOCK: "FP8_BLOCK",
    MXFP8: "MXFP8",
    NVFP4: "NVFP4",
}
