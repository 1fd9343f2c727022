"""`gated_scaled_mm`, whose one kernel must give the bits of the two that it replaces.

A shape is (M, N, K), where the weight has 2N rows.
"""

import pytest
import torch

from checks import check_gated_scaled_mm
from helpers import (
    DTYPES,
    assert_nothing_written_around,
    assert_same_bits,
    framed,
    launches_of,
    short_name,
)
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    gated_scaled_mm,
    quantize,
    reference,
)
from spotweld._blocks.speed import kernels_of

SCHEMES = {"blocks": (FP8_GROUP, FP8_BLOCK), "rows": (FP8_ROW,) * 2, "tensors": (FP8_TENSOR,) * 2}
SHAPES = [(1, 128, 128), (5, 37, 75), (131, 192, 144), (3, 8, 0), (3, 0, 8)]
FUSED_SHAPES = [
    (4096, 4096, 512),
    (1020, 12288, 272),
    (2000, 4224, 2064),
    (500, 4096, 512),
    (256, 8192, 512),
]
"""On an H100, the last two take one wave, with a cluster and without."""


def operands(m, n, k, device, schemes=SCHEMES["blocks"]):
    """The rows differ in size, so that a scale of the wrong row or block shows."""
    x = torch.randn(m, k, device=device) * torch.rand(m, 1, device=device)
    weight = torch.randn(2 * n, k, device=device) * torch.linspace(1, 4, 2 * n).to(x)[:, None]
    return quantize(x, schemes[0]), quantize(weight / max(k, 1) ** 0.5, schemes[1])


@pytest.mark.parametrize("quant", [None, FP8_GROUP, FP8_TENSOR], ids=["plain", "groups", "tensor"])
@pytest.mark.parametrize("schemes", SCHEMES)
def test_it_gives_the_bits_of_two_operators(device, schemes, quant):
    for shape in SHAPES + FUSED_SHAPES * (device.type == "cuda"):
        a, b = operands(*shape, device, SCHEMES[schemes])
        check_gated_scaled_mm(gated_scaled_mm(a, b, quant=quant), a, b, quant=quant)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_it_takes_every_activation_and_dtype(default_device, dtype, activation):
    is_large = default_device.type == "cuda"
    a, b = operands(*(FUSED_SHAPES[0] if is_large else SHAPES[1]), default_device)
    for quant in None, FP8_GROUP:
        options = {"activation": activation, "out_dtype": dtype, "quant": quant}
        check_gated_scaled_mm(gated_scaled_mm(a, b, **options), a, b, **options)


def test_it_is_close_to_the_reference(default_device):
    a, b = operands(9, 24, 40, default_device)
    result = gated_scaled_mm(a, b, out=torch.empty(9, 24, device=default_device))
    torch.testing.assert_close(result, reference.gated_scaled_mm(a, b).float())


@pytest.mark.parametrize("quant", [None, FP8_GROUP], ids=["plain", "groups"])
@pytest.mark.parametrize("shape", FUSED_SHAPES, ids=str)
def test_a_large_matmul_is_one_launch_on_hopper(gpu, shape, quant):
    a, b = operands(*shape, gpu)
    gated_scaled_mm(a, b, quant=quant)
    launches = launches_of(lambda: gated_scaled_mm(a, b, quant=quant))
    assert len(launches) == (1 if kernels_of(a.data) == "wgmma" else 2)


@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_it_writes_only_a_strided_output(device, aligned):
    for shape in SHAPES[:3] + FUSED_SHAPES[1:] * (device.type == "cuda"):
        a, b = operands(*shape, device)
        expected = gated_scaled_mm(a, b)
        out = framed(torch.full_like(expected, torch.nan), aligned)
        assert_same_bits(gated_scaled_mm(a, b, out=out), expected)
        assert_nothing_written_around(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": quantize(torch.ones(7, 8), FP8_ROW)}, r"b shape must be \[2N, 8\], got \[7, 8\]"),
        ({"out": torch.ones(3, 6)}, r"out shape must be \[3, 3\], got \[3, 6\]"),
        ({"activation": None}, "activation must be 'gelu', 'gelu_tanh' or 'silu', got None"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    a, b = operands(3, 3, 8, "cpu")
    with pytest.raises(ValueError, match=f"^gated_scaled_mm: {message}"):
        gated_scaled_mm(**{"a": a, "b": b} | change)
