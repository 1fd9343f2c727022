"""What the activations promise beyond the table in operators.py."""

import pytest
import torch
import torch.nn.functional as F

from checks import check_geglu, check_gelu, check_swiglu
from helpers import DTYPES, assert_same_bits, offset, short_name
from spotweld import MXFP8, geglu, gelu, quantize, reference, swiglu

every_form = pytest.mark.parametrize("form", ["none", "tanh"])


def finite_inputs(dtype, device):
    """Every finite value of a 16-bit dtype. For float32, the extremes and a dense middle."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    x = codes.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    if dtype == torch.float32:
        x = torch.cat([x, torch.linspace(-100, 20, 200_000, device=device)])
    return x[x.isfinite()]


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_every_finite_input(dtype, device):
    x = finite_inputs(dtype, device)
    for form in ("none", "tanh"):
        check_gelu(gelu(x, form), x, approximate=form)
    gated = torch.cat([x, torch.full_like(x, -0.75)])
    check_swiglu(swiglu(gated), gated)
    check_geglu(geglu(gated), gated)


@every_form
def test_the_references_are_pytorchs_functions(form):
    x = torch.linspace(-6, 6, 100, dtype=torch.float64)
    torch.testing.assert_close(reference.gelu(x, form), F.gelu(x, approximate=form))
    torch.testing.assert_close(reference.swiglu(x), F.silu(x[:50]) * x[50:])
    torch.testing.assert_close(
        reference.geglu(x, 0, form), F.gelu(x[:50], approximate=form) * x[50:]
    )


@every_form
def test_infinity_and_nan_pass_through(form, device):
    y = gelu(torch.tensor([torch.inf, torch.nan], device=device), form)
    assert y[0] == torch.inf
    assert y[1].isnan()


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, -3])
def test_halves_along_any_dim(dim, device):
    x = torch.randn(4, 6, 48, device=device).bfloat16()
    check_swiglu(swiglu(x, dim), x, dim=dim)
    check_geglu(geglu(x, dim, "tanh"), x, dim=dim, approximate="tanh")
    assert_same_bits(swiglu(x, dim, quant=MXFP8), quantize(swiglu(x, dim), MXFP8))


def test_a_large_batch_has_the_bits_of_a_small_one(gpu):
    x = torch.randn(2500, 2 * 7176, device=gpu).bfloat16()
    for function in (gelu, swiglu):
        y = function(x)
        assert_same_bits(y[-3:], function(x[-3:]))
        assert_same_bits(y, function(offset(x)))
        assert_same_bits(function(x, quant=MXFP8), quantize(y, MXFP8))


def test_gelu_of_a_scalar(device):
    x = torch.tensor(0.5, device=device)
    check_gelu(gelu(x), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: swiglu(x), r"swiglu: x shape must be even along dim -1, got \[4, 7\]"),
        (lambda x: geglu(x, 1), r"geglu: x shape must be even along dim 1, got \[4, 7\]"),
        (lambda x: swiglu(x, 2), "swiglu: dim must be from -2 to 1, got 2"),
        (lambda x: swiglu(x, None), "swiglu: dim must be an integer, got NoneType"),
        (lambda x: swiglu(x[0, 0]), "swiglu: x rank must be at least 1, got 0"),
        (lambda x: swiglu(x, 0, out=x[:2]), "swiglu: out memory must be apart from x"),
        (lambda x: gelu(x, "erf"), "gelu: approximate must be 'none' or 'tanh', got 'erf'"),
        (lambda x: geglu(x, 0, True), "geglu: approximate must be 'none' or 'tanh', got True"),
    ],
)
def test_errors_name_the_cause(call, message):
    for device in ["cpu"] if "memory" in message else ["cpu", "meta"]:
        with pytest.raises(ValueError, match=f"^{message}"):
            call(torch.ones(4, 7, device=device))


def test_a_numpy_integer_is_a_dim():
    x = torch.randn(4, 6)
    assert_same_bits(swiglu(x, torch.tensor(0).numpy()[()]), swiglu(x, 0))
