"""`gated_linear`, whose one kernel must give the bits of the two that it replaces.

A shape is (M, N, K), where the weight has 2N rows.
"""

import pytest
import torch

from checks import check_gated_linear
from helpers import (
    DTYPES,
    assert_nothing_written_around,
    assert_same_bits,
    framed,
    launches_of,
    short_name,
)
from spotweld import gated_linear, reference
from spotweld._blocks.speed import kernels_of

ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]
SHAPES = [(1, 32, 128), (5, 37, 75), (131, 40, 72), (3, 8, 0), (3, 0, 8)]
FUSED_SHAPES = [
    (4096, 12288, 512),
    (1335, 9728, 264),
    (257, 12288, 1024),
    (3000, 1001, 64),
    (20000, 24, 136),
    (4000, 4168, 2056),
    (2000, 1001, 4096),
    (256, 12280, 4096),
]
"""On an H100, these take both gated tiles, with outputs that TMA can and cannot store."""


def operands(m, n, k, dtype, device):
    x, weight = torch.randn(m, k, device=device), torch.randn(2 * n, k, device=device)
    return x.to(dtype), (weight / max(k, 1) ** 0.5).to(dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_it_gives_the_bits_of_two_operators(device, dtype, activation):
    for shape in SHAPES + FUSED_SHAPES * (device.type == "cuda"):
        x, weight = operands(*shape, dtype, device)
        check_gated_linear(gated_linear(x, weight, activation=activation), x, weight, activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_is_close_to_the_reference(default_device, activation):
    x, weight = operands(9, 24, 40, torch.float32, default_device)
    expected = reference.gated_linear(x, weight, activation=activation).float()
    torch.testing.assert_close(gated_linear(x, weight, activation=activation), expected)


@pytest.mark.parametrize("shape", FUSED_SHAPES, ids=str)
def test_a_large_matmul_is_one_launch_on_hopper(gpu, shape):
    x, weight = operands(*shape, torch.bfloat16, gpu)
    gated_linear(x, weight)
    launches = launches_of(lambda: gated_linear(x[None], weight))
    assert len(launches) == (1 if kernels_of(x) == "wgmma" else 2)


@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_it_writes_only_a_strided_output(device, aligned):
    for shape in SHAPES[:3] + FUSED_SHAPES[1:] * (device.type == "cuda"):
        x, weight = operands(*shape, torch.bfloat16, device)
        expected = gated_linear(x, weight)
        out = framed(torch.full_like(expected, torch.nan), aligned)
        assert_same_bits(gated_linear(x, weight, out=out), expected)
        assert_nothing_written_around(out)


def test_rows_need_not_be_evenly_spaced(gpu):
    x, weight = operands(4 * 1000, 1024, 64, torch.bfloat16, gpu)
    x = x.view(4, 1000, 64)[:, :900]
    check_gated_linear(gated_linear(x, weight), x, weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(7, 8)}, r"weight shape must be \[2N, 8\] for x of shape \[3, 8\]"),
        ({"weight": torch.ones(6, 8).half()}, "weight dtype must be float32, got float16"),
        ({"out": torch.ones(3, 6)}, r"out shape must be \[3, 3\], got \[3, 6\]"),
        ({"activation": None}, "activation must be 'gelu', 'gelu_tanh' or 'silu', got None"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(ValueError, match=f"^gated_linear: {message}"):
        gated_linear(**{"x": torch.ones(3, 8), "weight": torch.ones(6, 8)} | change)
