"""MAX's FP8 quantizers, against its rules written out in PyTorch on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from helpers import assert_same_bits, raw, short_name
from spotweld.compat import max as mx

E4M3, FNUZ, E8M0 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
both_codes = pytest.mark.parametrize("code", [E4M3, FNUZ], ids=short_name)


def blank(shape, dtype, device):
    tensor = torch.empty(shape, dtype=dtype, device=device)
    raw(tensor).fill_(-1)
    return tensor


def cast(values, code):
    largest = torch.finfo(code).max
    return values.clamp(-largest, largest).to(code)


def bounded_scales(amax, scale_dtype, code, bound):
    """The maximum, its bound and the division are all in the scales' type."""
    largest, bound = torch.tensor([torch.finfo(code).max, bound]).to(scale_dtype)
    return amax.to(scale_dtype).minimum(bound) / largest


def times_reciprocal(x, scales, code):
    return cast(x * (1 / scales.float()).nan_to_num(0, 0, 0), code)


def activations(*shape):
    """With a row of zeros, and one past the default bound."""
    x = 5 * torch.randn(shape)
    x[..., 1:2, :] *= 0
    x[..., 2:3, :] *= 1000
    return x


def group_maxima(x, size):
    return F.pad(x.abs(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)


@both_codes
def test_static(code, device):
    x = activations(5, 200)
    expected = times_reciprocal(x, torch.tensor(0.3), code)
    for scale, inverted in [(0.3, True), (0.3, False), (torch.tensor([0.3], device=device), True)]:
        out = blank(x.shape, code, device)
        mx.quantize_static_scaled_fp8(out, x.to(device), scale, inverted)
        assert_same_bits(out, expected)


@both_codes
@pytest.mark.parametrize("scale_dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("group_size", [-1, 128, 36])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["plain", "batched"])
def test_dynamic(code, scale_dtype, group_size, batch, device):
    x = activations(*batch, 5, 328)  # The last group is partial.
    size = 328 if group_size == -1 else group_size
    function = mx.batched_quantize_dynamic_scaled_fp8 if batch else mx.quantize_dynamic_scaled_fp8
    for bound in [(), (7.3,)]:
        s = bounded_scales(group_maxima(x, size), scale_dtype, code, *bound or [1200])
        out, scales = blank(x.shape, code, device), blank(s.mT.shape, scale_dtype, device)
        function(x.to(device), group_size, out, scales, *bound)
        codes = times_reciprocal(x, s.repeat_interleave(size, -1)[..., :328], code)
        assert_same_bits((out, scales), (codes, s.mT))


@pytest.mark.parametrize("group_size", [32, 128])
def test_dynamic_powers_of_two_ignore_the_bound(group_size, device):
    x = activations(5, 256)
    s = (group_maxima(x, group_size) / 448).clamp(min=1e-10).double().log2().ceil().exp2().float()
    out, scales = blank(x.shape, E4M3, device), blank(s.T.shape, E8M0, device)
    mx.quantize_dynamic_scaled_fp8(x.to(device), group_size, out, scales, 2.0)
    codes = cast(x / s.repeat_interleave(group_size, -1), E4M3)
    assert_same_bits((out, scales), (codes, s.T.to(E8M0)))
    assert (raw(scales)[:, 1] == 94).all()


def test_the_bound_saturates_an_infinity(device):
    out, scales = blank((1, 2), E4M3, device), blank((1, 1), torch.float32, device)
    x = torch.tensor([[torch.inf, 1]], device=device)
    mx.quantize_dynamic_scaled_fp8(x, -1, out, scales, 448.0)
    assert (out.cpu().float().tolist(), scales.item()) == ([[448, 1]], 1)


@pytest.mark.parametrize("scale_dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("rows", [1, 2, 300])
def test_one_dynamic_scale_fills_every_slot(rows, scale_dtype, device):
    x = activations(rows, 328)
    s = bounded_scales(x.abs().max(), scale_dtype, E4M3, 1200)
    out, scales = blank(x.shape, E4M3, device), blank((3, rows), scale_dtype, device)
    mx.quantize_tensor_dynamic_scaled_fp8(x.to(device), 128, out, scales)
    assert_same_bits((out, scales), (times_reciprocal(x, s, E4M3), s.expand(3, rows)))


def test_no_rows(device):
    x, out = torch.ones(0, 64, device=device), blank((0, 64), E4M3, device)
    for function in (mx.quantize_dynamic_scaled_fp8, mx.quantize_tensor_dynamic_scaled_fp8):
        assert function(x, 32, out, torch.ones(2, 0, device=device)) is None


@both_codes
def test_three_steps_make_a_tensor_scale(code, device):
    x = activations(300, 200)
    scale = torch.tensor([1e9], device=device)
    mx.zero_scale_global_kernel(scale)
    assert scale.item() == 0
    for part in x.to(device).chunk(2):
        mx.max_reduction_scale_kernel(scale, part, code)
    assert scale.item() == x.abs().max() / torch.finfo(code).max
    out = blank(x.shape, code, device)
    mx.quantize_static_scaled_fp8(out, x.to(device), scale)
    assert_same_bits(out, times_reciprocal(x, scale.cpu(), code))


def test_convert_halves_every_value(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(E4M3).view(8, 32)
    expected = codes.cpu().float() / 2
    for out in (blank(codes.shape, FNUZ, device), codes.view(FNUZ)):
        mx.convert_e4m3fn_to_e4m3fnuz(codes, out)
        torch.testing.assert_close(out.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def test_compiles(default_device):
    def steps(x):
        outs = [torch.empty_like(x, dtype=E4M3) for _ in range(3)]
        scales, one_scale, scale = x.new_empty(2, 5), x.new_empty(2, 5), x.new_empty(1)
        mx.quantize_dynamic_scaled_fp8(x, 32, outs[0], scales)
        mx.quantize_tensor_dynamic_scaled_fp8(x, 32, outs[1], one_scale)
        mx.zero_scale_global_kernel(scale)
        mx.max_reduction_scale_kernel(scale, x)
        mx.quantize_static_scaled_fp8(outs[2], x, scale)
        return outs, scales, one_scale, scale

    x = activations(5, 64).to(default_device)
    assert_same_bits(torch.compile(steps, fullgraph=True)(x), steps(x))


X, OUT, SCALES = torch.ones(5, 64), torch.ones(5, 64).to(E4M3), torch.ones(2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 32, OUT, SCALES.T), r"with shape \[2, 5\]"),
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 32, OUT, SCALES.int()), r"with shape \[2, 5\]"),
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 0, OUT, SCALES), "group_size must be -1 or"),
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 32, X, SCALES), "out dtype must be"),
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 32, OUT[1:], SCALES), r"out.* \[5, 64\]"),
        (lambda: mx.quantize_dynamic_scaled_fp8(X, 32, OUT, SCALES, -1.0), "scale_ub must be"),
        (lambda: mx.batched_quantize_dynamic_scaled_fp8(X, 32, OUT, SCALES), "rank must be 3"),
        (lambda: mx.quantize_static_scaled_fp8(X, X, 1.0), "out dtype must be"),
        (lambda: mx.quantize_static_scaled_fp8(OUT, X, SCALES), r"scale shape must be \[1, 1\]"),
        (lambda: mx.quantize_static_scaled_fp8(OUT, X, 1e39), "scale must be finite in float32"),
        (lambda: mx.zero_scale_global_kernel(SCALES), "scale shape must be"),
        (lambda: mx.max_reduction_scale_kernel(X[0, :1].half(), X), "scale dtype must be float32"),
        (lambda: mx.convert_e4m3fn_to_e4m3fnuz(OUT, OUT), "out dtype must be float8_e4m3fnuz"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
