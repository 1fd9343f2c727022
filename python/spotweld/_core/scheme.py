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
    """How values are stored. Any scheme but `MXFP8` and `NVFP4` is an FP8 one.

    Vary a preset with `dataclasses.replace(FP8_GROUP, block=(1, 64))`. With F the largest code, an
    FP8 block's dynamic scale is `max(max(min(amax, upper_bound), amax_floor) / F, scale_floor)`.

    Attributes:
        dtype: Of the codes. For FP8: float8_e4m3fn, float8_e4m3fnuz or float8_e5m2.
        block: The rows and columns that share one scale. 0 is the whole axis, and `(0, 0)` the
            whole tensor.
        scale_dtype: For FP8: float32, bfloat16, float16 or float8_e8m0fnu.
        power_of_two: Rounds dynamic scales up to one. float8_e8m0fnu scales always are.
        scale_floor: For powers of two, 0 stands for 1e-10.
        reciprocal: Codes come from `x * (1 / scale)` and not `x / scale`.
        scale_layout: The strides of new scales: "row_major", "column_major" or "tma". With None
            they are contiguous, except that groups on a GPU get "tma", which suits its matmuls.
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
