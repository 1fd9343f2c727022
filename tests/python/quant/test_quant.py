"""MXFP8 and NVFP4: known bytes, layouts, edge values, and the Quantized container."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from helpers import assert_same_bits, raw
from spotweld import MXFP8, NVFP4, Quantized, Scheme, dequantize, quantize, reference

every_scheme = pytest.mark.parametrize("scheme", [MXFP8, NVFP4], ids=["mxfp8", "nvfp4"])


def block(values, scheme, device, dtype=torch.bfloat16, **options):
    """The codes, scale byte and decoded values of one block. The global scale defaults to 1."""
    if scheme == NVFP4:
        options.setdefault("global_scale", torch.ones(1, device=device))
    q = quantize(torch.tensor(values, dtype=dtype, device=device), scheme, **options)
    return raw(q.data).tolist(), int(raw(q.scale).flatten()[0]), dequantize(q).cpu()


def scales_of(q):
    return {"scale": q.scale, "global_scale": q.global_scale}


def test_known_nvfp4_block(device):
    values = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, -6]
    codes, scale, _ = block(values, NVFP4, device)
    assert (bytes(codes)[::-1].hex(), scale) == ("feeccaa8" + "76543210", 0x38)


@pytest.mark.parametrize(
    ("maximum", "code", "scale"), [(448, 0x7E, 127), (450, 0x76, 128), (1, 0x78, 119)]
)
def test_mxfp8_scales_round_up(maximum, code, scale, device):
    assert block([maximum], MXFP8, device)[:2] == ([code], scale)


@every_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiny_values_and_zeros_never_become_nan(scheme, dtype, device):
    for values in ([2e-36, 0, 9e-40], [0, 0, 0]):
        _, scale, decoded = block(values, scheme, device, dtype)
        assert scale == 0
        assert decoded[1] == 0
        assert (decoded - torch.tensor(values)).abs().max() <= (2e-37 if scheme == MXFP8 else 3e-36)


def test_zeros_under_their_own_infinite_global_scale(device):
    g = 2688 / torch.zeros(1, device=device)
    codes, scale, decoded = block([0, -0.0], NVFP4, device, global_scale=g)
    assert (codes, scale, decoded.tolist()) == ([0x80], 0, [0, 0])


def test_nan_shows_in_its_mxfp8_code_and_its_nvfp4_scale(device):
    assert block([1, torch.nan], MXFP8, device)[:2] == ([0x78, 0x7F], 119)
    assert block([1, torch.nan], NVFP4, device)[1] == 0x7F


@every_scheme
def test_a_static_scale_does_not_hide_nan(scheme, device):
    x = torch.randn(3, 64, device=device)
    static = scales_of(quantize(x, scheme))
    x[1, 25] = torch.nan
    q = quantize(x, scheme, **static)
    assert_same_bits(q, reference.quantize(x, scheme, **static))
    assert dequantize(q)[1, 25].isnan()
    assert dequantize(q).isnan().sum() == (16 if scheme == NVFP4 else 1)


def test_infinity_makes_its_scale_nan(device):
    assert block([1, -torch.inf], MXFP8, device)[1] == 0xFF
    assert block([1, -torch.inf], NVFP4, device)[1] == 0x7F


def test_nvfp4_saturates(device):
    assert block([1e9, -1e9], NVFP4, device)[2].tolist() == [2688, -2688]


@pytest.mark.parametrize(("scheme", "width"), [(NVFP4, 80), (MXFP8, 160), (NVFP4, 3072)])
@pytest.mark.parametrize("rows", [1, 43, 128, 129])
def test_scale_layout_and_zeroed_padding(scheme, width, rows, device):
    x = torch.randn(2, rows, width) * 2.0 ** torch.randint(-3, 4, (2, rows, width))
    out = Quantized.empty(x.shape, scheme, device)
    raw(out.scale).fill_(0xFF)
    quantize(x.to(device), scheme, out=out)

    # Quantized as rows of one block, each scale is found without the layout under test.
    alone = quantize(x.reshape(-1, 1, scheme.block[1]), scheme).scale
    scales = raw(alone).flatten(1)[:, 0].view(2, rows, -1)
    b, t, c = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    down, across = -(-rows // 128), -(-scales.shape[2] // 4)
    byte = ((b * down + t // 128) * across + c // 4) * 512 + t % 32 * 16 + t % 128 // 32 * 4 + c % 4
    expected = torch.zeros(2 * down * across * 512, dtype=torch.uint8)
    expected[byte] = scales
    assert_same_bits(raw(out.scale), expected.view(2, down, across, 32, 4, 4))


@every_scheme
def test_a_static_scale_is_used_and_copied(scheme, device):
    x = torch.randn(2, 130, 100, device=device)
    static = scales_of(quantize(x / 8, scheme))
    q = quantize(x, scheme, **static)
    assert_same_bits(q, reference.quantize(x, scheme, **static))
    assert q.scale.data_ptr() != static["scale"].data_ptr()
    assert dequantize(q).abs().max() < x.abs().max() / 2  # The rest saturated.


def test_out_remembers_the_global_scale(default_device):
    x = torch.randn(4, 64, device=default_device)
    g = 2688 / x.abs().max()
    out = quantize(x, NVFP4, global_scale=g, out=Quantized.empty(x.shape, NVFP4, x.device))
    assert out.global_scale is g
    assert_same_bits(quantize(x / 2, NVFP4, out=out), quantize(x / 2, NVFP4, global_scale=g))


@every_scheme
@pytest.mark.parametrize("width", [64, 33])
def test_quantized_is_a_value(scheme, width, default_device):
    g = torch.tensor([3.0], device=default_device) if scheme == NVFP4 else None
    q = quantize(torch.randn(2, 3, width, device=default_device), scheme, global_scale=g)
    file = io.BytesIO()
    torch.save({"q": q}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["q"]
    for other in (loaded, copy.deepcopy(q), pytree.tree_map(lambda t: t, q), q.to("cpu")):
        assert (other.shape, other.scheme) == ((2, 3, width), scheme)
        assert other.scale_layout == "swizzled"
        assert_same_bits(dequantize(other), dequantize(q))


def test_a_stored_version_1_file_opens_whole():
    stored = torch.load(Path(__file__).parents[1] / "data" / "quantized_v1.pt", weights_only=True)
    for name, scheme in (("mxfp8", MXFP8), ("nvfp4", NVFP4)):
        q = stored[name]
        assert_same_bits(q, quantize(stored["x"], scheme, global_scale=q.global_scale))
        assert_same_bits(dequantize(q), stored[f"{name} values"])


def test_a_scheme_is_its_fields():
    assert quantize(torch.ones(4), Scheme(MXFP8.dtype, [1, 32], MXFP8.scale_dtype)).scheme == MXFP8


X = torch.ones(2, 64)
Q = quantize(X, NVFP4, global_scale=torch.ones(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, Scheme(torch.int8, (1, 8), torch.float32)), "must be MXFP8 or NVFP4"),
        (lambda: quantize(X, MXFP8, global_scale=X[0, 0]), "global_scale must be absent"),
        (lambda: quantize(X, NVFP4, global_scale=2.0), "global_scale must be a tensor, got float"),
        (lambda: quantize(X, MXFP8, out=Q), "out.scheme must be"),
        (lambda: quantize(X[:, :63], NVFP4, out=Q), r"out shape must be \[2, 63\], got \[2, 64\]"),
        (
            lambda: quantize(X, NVFP4, scale=X[0], out=Q),
            "scale dtype must be float8_e4m3fn or uint8",
        ),
        (
            lambda: quantize(X, NVFP4, scale=Q.scale[0], out=Q),
            r"scale shape must be \[1, 1, 32, 4, 4\]",
        ),
        (lambda: quantize(X, NVFP4, scale=Q.scale.mT, out=Q), "scale strides must be contiguous"),
        (lambda: quantize(X[0, 0], NVFP4), "x rank must be at least 1"),
        (lambda: dequantize(Q, torch.int8), "dtype must be float32, float16 or bfloat16"),
        (
            lambda: dequantize(Quantized(Q.data, Q.scale[0], NVFP4, Q.global_scale)),
            "q.scale shape must be",
        ),
        (lambda: dequantize(Quantized(Q.data, Q.scale, MXFP8)), "q.data dtype must be"),
        (lambda: Quantized(Q.data, Q.scale, NVFP4, width=62), "width must be that of data"),
        (lambda: Quantized(Q.data, None, NVFP4), "scale must be a tensor"),
        (lambda: Q.to(torch.float16), "device must be a device"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
