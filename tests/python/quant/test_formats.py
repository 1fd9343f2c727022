"""The kernels' number conversions, exhaustively, against PyTorch's own casts."""

import pytest
import torch

import spotweld
from helpers import DTYPES, assert_same_bits, raw, short_name
from spotweld import MXFP8, NVFP4, Quantized, reference

HALVES = [torch.bfloat16, torch.float16]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def around_every_tie(values):
    """Floats at, just below and just above each value and each midpoint of two neighbours."""
    finite = values[values.isfinite()].double().unique()
    points = torch.cat([finite, (finite[1:] + finite[:-1]) / 2]).float()
    infinity = torch.tensor(torch.inf)
    return torch.cat([points, points.nextafter(infinity), points.nextafter(-infinity)])


def assert_same_values(actual, expected):
    """The same bits, but for which NaN it is."""
    actual = actual.cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual[~expected.isnan()], expected[~expected.isnan()])


def encode(values, scheme, device):
    """The codes of `values` under a scale of 1."""
    one = torch.ones(1, -(-len(values) // scheme.block[1])).to(scheme.scale_dtype)
    scale = reference.swizzle_scales(one).to(device)
    g = torch.ones(1, device=device) if scheme == NVFP4 else None
    return raw(spotweld.quantize(values.to(device), scheme, scale=scale, global_scale=g).data).cpu()


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_every_half_survives_a_load_and_a_store(dtype, device):
    values = every_value(dtype).to(device)
    minus_zero = torch.full_like(values, -0.0)
    copied = spotweld.gated_residual(values, minus_zero, torch.ones_like(values))
    assert_same_values(copied, values.cpu())


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_rounding_to_a_half(dtype, device):
    extremes = torch.tensor([65519.99, 65520, 1e5, 3.4e38, torch.inf, -torch.inf, torch.nan])
    values = torch.cat([around_every_tie(every_value(dtype)), extremes])
    ones = torch.ones(len(values), dtype=dtype, device=device)
    rounded = spotweld.gated_residual(ones, ones * -0.0, values.to(device))
    assert_same_values(rounded, values.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_rounding_to_e4m3(dtype, device):
    codes = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    values = around_every_tie(codes.float()) if dtype == torch.float32 else every_value(dtype)
    expected = raw(values.float().clamp(-448, 448).to(torch.float8_e4m3fn))
    assert_same_bits(encode(values, MXFP8, device), expected.masked_fill(values.isnan(), 0x7F))


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_rounding_to_e2m1(dtype, device):
    """PyTorch has no cast, so this takes the nearest value, looking at the even codes first."""
    table = torch.tensor(E2M1)
    ties = around_every_tie(torch.cat([table, -table]))[:-1]
    values = ties if dtype == torch.float32 else every_value(dtype)
    values = values[~values.isnan()]  # A NaN takes its whole block with it.
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    distance = (values.double().abs().clamp(max=6).unsqueeze(1) - table[even_first]).abs()
    codes = even_first[distance.argmin(1)] + 8 * values.signbit()
    expected = (codes[0::2] + 16 * codes[1::2]).to(torch.uint8)
    assert_same_bits(encode(values, NVFP4, device), expected)


@pytest.mark.parametrize("scheme", [MXFP8, NVFP4], ids=["mxfp8", "nvfp4"])
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_decoding_every_code_under_every_scale(scheme, dtype, device):
    every_byte = torch.arange(256).to(torch.uint8)
    if scheme == MXFP8:
        values, g = every_byte.view(scheme.dtype).float(), None
    else:
        table = torch.cat([torch.tensor(E2M1), -torch.tensor(E2M1)])
        values = table[torch.stack([every_byte % 16, every_byte // 16], 1).flatten().long()]
        g = torch.tensor(41.3)
    scales = every_byte.unsqueeze(1).repeat(1, len(values) // scheme.block[1])
    q = Quantized(every_byte.repeat(256, 1), reference.swizzle_scales(scales), scheme, g)
    expected = values * every_byte.view(scheme.scale_dtype).float().unsqueeze(1)
    expected = expected if g is None else expected / g.expand_as(expected).contiguous()
    assert_same_values(spotweld.dequantize(q.to(device), dtype), expected.to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
@pytest.mark.parametrize(
    ("scheme", "global_scale"),
    [(MXFP8, None), (NVFP4, None), (NVFP4, 1.0), (NVFP4, 0.013), (NVFP4, 517.0)],
)
def test_every_block_maximum(scheme, global_scale, dtype, device):
    fractions = torch.linspace(-1, 1, scheme.block[1])
    x = (every_value(dtype).float().unsqueeze(1) * fractions).to(dtype).view(256, -1)
    g = None if global_scale is None else torch.tensor([global_scale])
    q = spotweld.quantize(x.to(device), scheme, global_scale=g if g is None else g.to(device))
    assert_same_bits(q, reference.quantize(x, scheme, global_scale=g))
