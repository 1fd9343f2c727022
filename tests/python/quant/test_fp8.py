"""The FP8 schemes: the scale formula, the codes, the layouts, and edge values."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from arguments import blank_like
from helpers import DTYPES, LAYOUTS, assert_same_bits, raw, short_name
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    NVFP4,
    Quantized,
    Scheme,
    dequantize,
    quantize,
    reference,
    to_e4m3fnuz,
)

E4M3, FNUZ, E5M2 = CODE_DTYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
SCALE_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu]
PRESETS = [FP8_TENSOR, FP8_ROW, FP8_GROUP, FP8_BLOCK]

every_preset = pytest.mark.parametrize("scheme", PRESETS, ids=["tensor", "row", "group", "block"])
every_code = pytest.mark.parametrize("code", CODE_DTYPES, ids=short_name)
every_scale = pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=short_name)

sizes = st.sampled_from([0, 1, 3, 8, 16, 32, 48, 64, 100, 128, 256, 512, 1024])
schemes = st.builds(
    Scheme,
    dtype=st.sampled_from(CODE_DTYPES),
    block=st.tuples(st.just(1) | sizes, sizes),
    scale_dtype=st.sampled_from(SCALE_DTYPES),
    power_of_two=st.booleans(),
    upper_bound=st.sampled_from([torch.inf, 1.3]),
    amax_floor=st.sampled_from([1e-10, 0, 1e-4]),
    scale_floor=st.sampled_from([0, 1 / (512 * 448)]),
    reciprocal=st.booleans(),
    scale_layout=st.sampled_from(["tma", "row_major", "column_major"]),
)
shapes = st.tuples(
    st.sampled_from([(), (1,), (5,), (130,), (2, 3), (2, 129), (2, 2, 17)]),
    st.integers(1, 300) | st.integers(1, 40).map(lambda count: 32 * count),
).map(lambda parts: (*parts[0], parts[1]))


def varied(shape, dtype=torch.float32):
    """Rows of different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-6, 6, (*shape[:-1], 1))).to(dtype)


def scale_values(q):
    return q.scale.cpu().double()


def assert_as_reference(x, scheme, device, scale=None):
    """The reference runs on the CPU, so every device is held to the same bytes."""
    q = quantize(x.to(device), scheme, scale=None if scale is None else scale.to(device))
    assert_same_bits(q, reference.quantize(x, scheme, scale=scale))
    return q


@given(scheme=schemes, shape=shapes, dtype=st.sampled_from(DTYPES))
def test_any_scheme(scheme, shape, dtype, device):
    x = varied(shape, dtype)
    q = assert_as_reference(x, scheme, device)
    assert q.scale_layout == scheme.scale_layout
    assert_same_bits(dequantize(q, dtype), reference.dequantize(q).float().to(dtype))
    assert_as_reference(x, scheme, device, reference.quantize(x / 3, scheme).scale)


@given(scheme=schemes, shape=shapes, layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2))
def test_any_strides(scheme, shape, layouts, device):
    x = varied(shape, torch.bfloat16).to(device)
    expected = quantize(x, scheme)
    q = quantize(layouts[0](x), scheme, out=blank_like(expected, layouts[1]))
    assert_same_bits(q, expected)
    assert_same_bits(dequantize(q), dequantize(expected))
    assert_same_bits(quantize(x, scheme, scale=q.scale), expected)


@every_preset
@pytest.mark.parametrize(
    "shape", [(576, 7168), (3, 200000), (20000, 64), (100000,), (1000001,)], ids=str
)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16], ids=short_name)
def test_large_tensors(scheme, shape, scale_dtype, device):
    scheme = replace(scheme, scale_dtype=scale_dtype)
    assert_as_reference(varied(shape, torch.bfloat16), scheme, device)


@every_code
@pytest.mark.parametrize("reciprocal", [False, True])
def test_every_bfloat16_under_odd_scales(code, reciprocal, device):
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).expand(24, -1)
    scale = torch.randn(24, 1) * 2.0 ** torch.randint(-120, 120, (24, 1))
    scale[:8, 0] = torch.tensor([0, torch.inf, torch.nan, 1e-39, 2.0**-128, 3e-39, 1, 3])
    assert_as_reference(x, replace(FP8_ROW, dtype=code, reciprocal=reciprocal), device, scale)


@every_code
def test_division_is_exact_beside_every_rounding_boundary(code, device):
    values = torch.arange(127, dtype=torch.uint8).view(code).double().nan_to_num(0, 0)
    scale = 1 + torch.rand(2048, 1)
    x = ((values[1:] + values[:-1]) / 2 * scale).float()
    x = torch.cat([(raw(x) + step).view(torch.float32) for step in (-2, -1, 0, 1)], -1)
    assert_as_reference(x, replace(FP8_ROW, dtype=code), device, scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
def test_16_bit_values_divide_exactly_by_any_scale(dtype, device):
    """The hardest scales are one step from a short significand."""
    short = torch.tensor([1, 1.125, 1.5, 1.875, 2, 2**-60, 2**60, 2**-100, 2**100])
    scale = (raw(short)[:, None] + torch.tensor([-1, 0, 1]).int()).view(torch.float32).view(-1, 1)
    scale = scale.repeat(2, 1)  # Enough rows for a GPU thread to take several packs.
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x.masked_fill(x.isnan(), 0).expand(len(scale), -1)
    expected = (x.float() / scale).clamp(-448, 448).to(E4M3)
    assert_same_bits(quantize(x.to(device), FP8_ROW, scale=scale.to(device)).data, expected)


def test_dividing_and_multiplying_by_the_reciprocal_differ(device):
    x = torch.tensor([1.078125, 0.0252685546875], dtype=torch.bfloat16, device=device)
    codes = [quantize(x, replace(FP8_ROW, reciprocal=r)).data.cpu().float() for r in (False, True)]
    assert [code.tolist() for code in codes] == [[448, 10], [448, 11]]


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=short_name)
@pytest.mark.parametrize(
    ("maximum", "scale", "code"), [(1, 2**-8, 256), (448, 1, 448), (450, 2, 224)]
)
def test_powers_of_two_round_up(maximum, scale, code, scale_dtype, device):
    scheme = replace(FP8_GROUP, scale_dtype=scale_dtype, power_of_two=True)
    q = quantize(torch.full((128,), float(maximum), device=device), scheme)
    assert (scale_values(q).tolist(), q.data.cpu().float().tolist()) == ([scale], [code] * 128)


@pytest.mark.parametrize(
    ("fields", "scale"),
    [
        ({}, 2.23e-13),
        ({"power_of_two": True}, 2**-33),
        ({"amax_floor": 0}, 0),
        ({"amax_floor": 1e-4}, 2.23e-7),
        ({"amax_floor": 1e-4, "power_of_two": True}, 2**-22),
        ({"scale_floor": 1 / (512 * 448)}, 4.36e-6),
    ],
)
def test_the_floors_of_other_libraries(fields, scale, device):
    q = quantize(torch.zeros(128, device=device), replace(FP8_GROUP, **fields))
    assert q.scale.item() == pytest.approx(scale, rel=2e-3, abs=0)


@every_preset
@every_code
@every_scale
@pytest.mark.parametrize("floor", [1e-10, 0])
def test_zeros_and_tiny_values_never_become_nan(scheme, code, scale_dtype, floor, device):
    scheme = replace(scheme, dtype=code, scale_dtype=scale_dtype, amax_floor=floor)
    for size in (0, 1e-44, 9e-40, 2e-36, 1e-9):
        x = torch.zeros(130, 256)
        x[::2, ::2] = size
        q = assert_as_reference(x, scheme, device)
        assert scale_values(q).isfinite().all()
        assert ((dequantize(q).cpu() - x).abs() <= x).all()


@every_preset
@every_code
def test_nan_shows_in_its_own_code_alone(scheme, code, device):
    x = varied((130, 256), torch.bfloat16)
    x[7, 9] = x[129] = 0
    clean = quantize(x.to(device), replace(scheme, dtype=code))
    x[7, 9] = x[129] = torch.nan
    q = assert_as_reference(x, clean.scheme, device)
    assert_same_bits(q.scale, clean.scale)
    assert torch.equal(dequantize(q).cpu().isnan(), x.isnan())
    assert torch.equal((raw(q.data) != raw(clean.data)).cpu(), x.isnan())


@every_preset
@every_scale
@pytest.mark.parametrize("bound", [torch.inf, 2])
def test_an_infinity_makes_its_scale_not_finite(scheme, scale_dtype, bound, device):
    x = torch.randn(130, 256)
    x[129, 255] = -torch.inf
    q = assert_as_reference(x, replace(scheme, scale_dtype=scale_dtype, upper_bound=bound), device)
    assert (~scale_values(q).isfinite()).sum() == 1
    assert not scale_values(q)[-1, -1].isfinite()
    assert not dequantize(q)[129, 255].isfinite()


@every_code
def test_finite_values_saturate(code, device):
    x = torch.tensor([3e38, -3e38, 1e6, 0], device=device)
    largest = torch.finfo(code).max
    scheme = replace(FP8_TENSOR, dtype=code)
    static = quantize(x, scheme, scale=torch.tensor(1e-3, device=device))
    bounded = quantize(x, replace(scheme, upper_bound=largest))
    assert bounded.scale.item() == 1
    for q in (static, bounded):
        assert q.data.cpu().float().tolist() == [largest, -largest, largest, 0]
    narrow = quantize(x, replace(scheme, scale_dtype=torch.float16))
    assert dequantize(narrow)[0].item() == 65504 * largest


@every_preset
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 64)], ids=str)
def test_a_scale_of_no_values_is_that_of_zeros(scheme, shape, device):
    assert_as_reference(torch.zeros(shape), scheme, device)


@every_preset
def test_a_static_scale_may_be_the_one_in_out(scheme, device):
    x = varied((130, 256)).to(device)
    q = quantize(x / 2, scheme)
    expected = quantize(x, scheme, scale=q.scale)
    assert_same_bits(quantize(x, scheme, scale=q.scale, out=q), expected)


@pytest.mark.parametrize("scheme", [FP8_TENSOR, NVFP4], ids=["tensor", "nvfp4"])
def test_a_graph_finds_a_smaller_maximum_on_replay(scheme, gpu):
    x = torch.randn(2048, 4096, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = quantize(x, scheme)
    for factor in (100, 1e-4, 3):
        x *= factor
        graph.replay()
        assert_same_bits(q, reference.quantize(x, scheme))


@every_preset
@every_scale
def test_to_e4m3fnuz_keeps_every_value(scheme, scale_dtype, device):
    q = quantize(varied((2, 130, 256)).to(device), replace(scheme, scale_dtype=scale_dtype))
    raw(q.data)[0, 0] = torch.arange(256)
    expected = dequantize(q)
    converted = to_e4m3fnuz(q)
    widened = scale_dtype == torch.float16
    kept = replace(q.scheme, dtype=FNUZ)
    assert converted.scheme == (replace(kept, scale_dtype=torch.float32) if widened else kept)
    assert torch.equal(scale_values(converted), 2 * scale_values(q))
    mended = [0x80 if byte & 0x7F == 0x7F else 0 if byte == 0x80 else byte for byte in range(256)]
    assert raw(converted.data)[0, 0].tolist() == mended
    torch.testing.assert_close(dequantize(converted), expected, rtol=0, atol=0, equal_nan=True)
    for layout in LAYOUTS:
        assert_same_bits(to_e4m3fnuz(q, out=blank_like(converted, layout)), converted)
    words = Quantized(q.data.view(torch.int32), q.scale, q.scheme)
    assert_same_bits(to_e4m3fnuz(words), converted)
    in_place = Quantized(q.data.view(FNUZ), q.scale.float() if widened else q.scale, kept)
    assert_same_bits(to_e4m3fnuz(q, out=in_place), converted)


@every_preset
@every_scale
def test_to_e4m3fnuz_keeps_the_values_under_the_largest_scales(scheme, scale_dtype, device):
    q = quantize(varied((2, 130, 300)), replace(scheme, scale_dtype=scale_dtype))
    raw(q.data).copy_(torch.randint(256, q.shape))
    largest = torch.tensor(torch.finfo(scale_dtype).max).to(scale_dtype)
    raw(q.scale).view(-1)[::3] = raw(largest)
    q = q.to(device)
    expected = dequantize(q)
    scale = q.scale.float() if scale_dtype == torch.float16 else q.scale
    in_place = Quantized(q.data.view(FNUZ), scale, replace(scheme, dtype=FNUZ))
    for out in (None, in_place):
        values = dequantize(to_e4m3fnuz(q, out=out))
        torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


def test_to_e4m3fnuz_writes_no_float16_scales():
    q = quantize(varied((2, 256)), replace(FP8_ROW, scale_dtype=torch.float16))
    in_place = Quantized(q.data.view(FNUZ), q.scale, replace(q.scheme, dtype=FNUZ))
    with pytest.raises(ValueError, match=r"out\.scheme must be .* and float32 scales"):
        to_e4m3fnuz(q, out=in_place)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_float16_scale_does_not_round_to_zero(power_of_two, device):
    x = 1e-6 * torch.randn(4, 256, device=device)
    scheme = replace(FP8_GROUP, scale_dtype=torch.float16, power_of_two=power_of_two)
    assert (dequantize(quantize(x, scheme)) - x).norm() < 0.04 * x.norm()


def test_to_e4m3fnuz_compiles(default_device):
    q = quantize(varied((130, 256)).to(default_device), FP8_BLOCK)
    assert_same_bits(torch.compile(to_e4m3fnuz, fullgraph=True)(q), to_e4m3fnuz(q))
