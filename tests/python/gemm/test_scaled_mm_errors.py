"""What `scaled_mm` refuses, and what it says."""

from dataclasses import replace

import pytest
import torch

from arguments import clone
from factors import (
    BF16,
    BLOCKS,
    E4M3,
    E5M2,
    with_epilogue,
    with_parts,
)
from helpers import (
    assert_same_bits,
)
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    reference,
    scaled_mm,
)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def zero_codes(*shape, scheme=FP8_GROUP):
    return reference.quantize(zeros(*shape), scheme)


def repeated_codes(rows, width):
    return Quantized(zeros(1, 1, dtype=E4M3).expand(rows, width), torch.ones(1), FP8_TENSOR)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": zeros(2, 8)}, "a must be a Quantized, got Tensor"),
        ({"b": None}, "b must be a Quantized, got NoneType"),
        (
            {"b": zero_codes(4, 9)},
            r"b shape must be \[N, 8\] for a of shape \[2, 8\], got \[4, 9\]",
        ),
        ({"b": zero_codes(8)}, r"b shape must be \[N, 8\] for a of .*, got \[8\]"),
        ({"b": zero_codes(1, 4, 8)}, r"b shape must be \[N, 8\] for a of .*, got \[1, 4, 8\]"),
        (
            {"a": zero_codes(2, 7, scheme=NVFP4), "b": zero_codes(4, 8, scheme=NVFP4)},
            r"b shape must be \[N, 7\] for a of shape \[2, 7\], got \[4, 8\]",
        ),
        (
            {"b": zero_codes(4, 8, scheme=replace(FP8_BLOCK, block=(64, 64)))},
            r"b.scheme.block must be 128 or 0 columns wide for a.* \[1, 128\], got \[64, 64\]",
        ),
        (
            {"a": zero_codes(2, 8, scheme=MXFP8), "b": zero_codes(4, 8, scheme=NVFP4)},
            r"b.scheme.block must be 32 or 0 columns wide for a.* \[1, 32\], got \[1, 16\]",
        ),
        (
            {"a": with_parts(zero_codes(2, 8), scale=lambda scale: scale[:1])},
            r"a.scale shape must be \[2, 1\], got \[1, 1\]",
        ),
        (
            {"b": with_parts(zero_codes(4, 8), scale=torch.Tensor.double)},
            "b.scale dtype must be .*, got float64",
        ),
        (
            {"b": with_parts(zero_codes(4, 8), lambda data: data.view(E5M2))},
            "b.data dtype must be float8_e4m3fn, uint8 or int32, got float8_e5m2",
        ),
        (
            {"a": Quantized(zeros(2, 8, dtype=E4M3), torch.ones(1), FP8_TENSOR, torch.ones(1))},
            "a.global_scale must be absent unless the scheme is NVFP4",
        ),
        ({"bias": zeros(8)}, r"bias shape must be \[4\], got \[8\]"),
        ({"bias": zeros(4, dtype=torch.int32)}, "bias dtype must be float32, .*, got int32"),
        ({"bias": [1.0]}, "bias must be a tensor, got list"),
        ({"residual": zeros(2, 1)}, r"residual shape must be \[2, 4\] or .*, got \[2, 1\]"),
        ({"residual": zeros(2, 4, dtype=E4M3)}, "residual dtype must be .*, got float8_e4m3fn"),
        ({"activation": "relu"}, "activation must be None, .*, got 'relu'"),
        ({"out_dtype": E4M3}, "out_dtype must be float32, float16 or bfloat16, got .*e4m3fn"),
        ({"out": zeros(4, 2)}, r"out shape must be \[2, 4\], got \[4, 2\]"),
        ({"out": zeros(2, 4, dtype=torch.int32)}, "out dtype must be float32, .*, got int32"),
        ({"out": [1.0]}, "out must be a tensor, got list"),
        ({"out": zero_codes(2, 4)}, "quant must be given with scales or a Quantized out"),
        ({"quant_scale": torch.ones(1)}, "quant must be given with scales or a Quantized out"),
        ({"quant": "fp8"}, "quant must be a Scheme, got fp8"),
        ({"quant": FP8_GROUP}, "out must be a Quantized, got Tensor"),
        ({"quant": FP8_GROUP, "out": zero_codes(2, 8)}, r"out shape must be \[2, 4\], got"),
        (
            {
                "quant": FP8_ROW,
                "out": zero_codes(2, 4, scheme=FP8_ROW),
                "quant_scale": torch.ones(3),
            },
            r"quant_scale shape must be \[2, 1\], got \[3\]",
        ),
    ],
)
def test_bad_arguments(change, message, default_device):
    arguments = {"a": zero_codes(2, 8), "b": zero_codes(4, 8), "out": zeros(2, 4) + 1} | change
    moved = {
        name: value.to(default_device) if isinstance(value, torch.Tensor | Quantized) else value
        for name, value in arguments.items()
    }
    before = clone(moved["out"])
    with pytest.raises(ValueError, match=f"^scaled_mm: {message}"):
        scaled_mm(**moved)
    if not isinstance(before, list):
        assert_same_bits(moved["out"], before)


@pytest.mark.parametrize(
    ("name", "shape"), [("M", (2**31, 0, 1)), ("N", (0, 2**31 - 2**16, 1)), ("K", (1, 1, 2**32))]
)
def test_extents_past_31_bits_are_refused(name, shape):
    m, n, k = shape
    with pytest.raises(ValueError, match=f"{name} must be below 2147418112, got {max(shape)}"):
        scaled_mm(repeated_codes(m, k), repeated_codes(n, k))


@pytest.mark.parametrize("there", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["b", "bias", "residual", "out"])
def test_mixed_devices(name, there):
    arguments = with_epilogue((2, 4, 8), BLOCKS, "cpu") | {"out": zeros(2, 4)}
    with pytest.raises(ValueError, match=rf"^scaled_mm: {name}(\.data)? device must be cpu"):
        scaled_mm(**arguments | {name: arguments[name].to(there)})


def test_outputs_that_overlap(default_device):
    arguments = with_epilogue((8, 8, 8), BLOCKS, default_device)
    a, b, residual = (arguments[name] for name in ("a", "b", "residual"))
    for change, message in [
        ({"out": residual.T}, "out memory must be the same as or apart from residual"),
        ({"out": residual, "bias": residual[0]}, "out memory must be apart from bias"),
        ({"out": residual[:1].clone().expand(8, 8)}, "out strides must be such that no"),
        ({"out": a, "quant": FP8_GROUP}, "out.data memory must be apart from a.data"),
        (
            {"out": Quantized(b.data, a.scale.clone(), FP8_ROW), "quant": FP8_ROW},
            "out.data memory must be apart from b.data",
        ),
        (
            {"out": with_parts(a, torch.clone), "quant": FP8_GROUP},
            "out.scale memory must be apart from a.scale",
        ),
    ]:
        with pytest.raises(ValueError, match=f"^scaled_mm: {message}"):
            scaled_mm(**arguments | change)
