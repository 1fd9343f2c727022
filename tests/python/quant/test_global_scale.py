"""NVFP4's global scale: derived from the values, or required where it cannot be."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

import spotweld
from helpers import DTYPES, LAYOUTS, assert_same_bits, raw, short_name
from row_operators import ROW_OPERATORS
from spotweld import FP8_ROW, NVFP4, Quantized, dequantize, quantize, reference


def assert_close_to(q, x):
    assert (dequantize(q).double() - x.double()).norm() < 0.12 * x.double().norm()


@pytest.mark.parametrize("size", [1e-30, 1e-4, 1, 1e4, 1e37])
def test_values_of_any_size_survive(size, device):
    x = size * torch.randn(5, 256, device=device)
    q = quantize(x, NVFP4)
    assert q.global_scale.tolist() == (2688 / x.abs().max().double()).float().view(1).tolist()
    assert_same_bits(q, quantize(x, NVFP4, global_scale=q.global_scale))
    assert_close_to(q, x)


def test_the_largest_float_stays_finite(device):
    x = torch.full((16,), torch.finfo(torch.float32).max, device=device)
    torch.testing.assert_close(dequantize(quantize(x, NVFP4)), x, rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_the_maximum_is_found_wherever_it_lies(dtype, device):
    for shape in [(1,), (3, 7), (2, 130, 72), (2, 20001), (1100, 64)]:
        for place in (0, -1):
            x = torch.randn(shape, device=device).to(dtype)
            x.view(-1)[place] = -21
            for layout in (lambda tensor: tensor, *LAYOUTS):
                assert quantize(layout(x), NVFP4).global_scale.item() == 128
        assert_same_bits(quantize(x, NVFP4), reference.quantize(x, NVFP4))


@pytest.mark.parametrize("shape", [(2, 32), (0, 32), (2, 0)], ids=str)
def test_zeros_and_no_values_get_the_largest_global_scale(shape, device):
    x = torch.zeros(shape, device=device)
    q = quantize(x, NVFP4)
    assert q.global_scale.item() == 2.0**118
    assert_same_bits(q, reference.quantize(x, NVFP4))
    assert_same_bits(dequantize(q), x)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(value, device):
    x = torch.randn(3, 48, device=device)
    x[1, 20] = 0
    expected = dequantize(quantize(x, NVFP4))
    x[1, 20], expected[1, 16:32] = value, torch.nan
    torch.testing.assert_close(
        dequantize(quantize(x, NVFP4)), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "passed_on",
    [
        pytest.param(lambda q: q, id="itself"),
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(lambda q: pickle.loads(pickle.dumps(q)), id="pickle"),
        pytest.param(lambda q: pytree.tree_map(lambda part: part, q), id="pytree"),
    ],
)
def test_a_reused_out_derives_again_into_the_same_tensor(passed_on, default_device):
    x = torch.randn(4, 64, device=default_device)
    out = passed_on(quantize(x, NVFP4, out=Quantized.empty(x.shape, NVFP4, x.device)))
    tensor = out.global_scale
    for size in (1e4, 1e-4):
        assert_same_bits(quantize(size * x, NVFP4, out=out), quantize(size * x, NVFP4))
        assert out.global_scale is tensor


def test_a_global_scale_that_was_given_is_never_written():
    x = torch.randn(4, 64)
    assigned, passed_back = quantize(x, NVFP4), quantize(x, NVFP4)
    assigned.global_scale = assigned.global_scale.clone()
    quantize(x, NVFP4, global_scale=passed_back.global_scale, out=passed_back)
    expected = quantize(x / 2, NVFP4, global_scale=assigned.global_scale.clone())
    for out in (assigned, passed_back):
        assert_same_bits(quantize(x / 2, NVFP4, out=out), expected)


@pytest.mark.parametrize("compiles", ["neither", "deriving", "sharing", "both"])
def test_a_result_keeps_its_values_when_a_derived_scale_is_rewritten(compiles, default_device):
    def derive(x):
        return quantize(x, NVFP4)

    def share(x, scale):
        return quantize(x, NVFP4, global_scale=scale)

    def both(x):
        a = derive(x)
        return a, share(x / 2, a.global_scale)

    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    derive = compiled(derive) if compiles == "deriving" else derive
    share = compiled(share) if compiles == "sharing" else share
    x = torch.randn(4, 64, device=default_device)
    a, b = (compiled(both) if compiles == "both" else both)(x)
    quantize(10 * x, NVFP4, out=a)
    assert_close_to(a, 10 * x)
    assert_close_to(b, x / 2)


def test_a_reused_out_copies_a_derived_scale_into_the_same_tensor(default_device):
    x = torch.randn(4, 64, device=default_device)
    a = pytree.tree_map(torch.clone, quantize(x, NVFP4))
    b = spotweld.gelu(x, quant=NVFP4, quant_global_scale=a.global_scale)
    tensor, c = b.global_scale, quantize(x, NVFP4, global_scale=b.global_scale)
    quantize(10 * x, NVFP4, out=a)
    assert_close_to(b, spotweld.gelu(x))
    quantize(5 * x, NVFP4, global_scale=a.global_scale, out=b)
    assert b.global_scale is tensor
    assert_close_to(b, 5 * x)
    assert_close_to(c, x)


def test_a_refused_call_leaves_the_global_scale_alone():
    x = torch.randn(4, 64)
    out = quantize(x, NVFP4)
    before = out.global_scale.clone()
    out.data = raw(out.data).char()
    with pytest.raises(ValueError, match=r"quantize: out\.data dtype"):
        quantize(2 * x, NVFP4, out=out)
    assert_same_bits(out.global_scale, before)


def test_the_compiler_derives_it(default_device):
    x = torch.randn(4, 64, device=default_device)
    compiled = torch.compile(
        lambda x, out: quantize(x, NVFP4, out=out), fullgraph=True, backend="aot_eager"
    )
    out = compiled(x, None)
    assert_same_bits(out, quantize(x, NVFP4))
    assert_same_bits(compiled(1e4 * x, out), quantize(1e4 * x, NVFP4))


@pytest.mark.parametrize("op", [op for op in ROW_OPERATORS if op.takes_quant], ids=repr)
def test_a_fused_operator_requires_it(op):
    with pytest.raises(ValueError, match="quant_global_scale must be given for NVFP4"):
        op({**op.make((2, 64), torch.float32, "cpu"), "quant": NVFP4})


def test_so_do_a_matmul_a_static_scale_and_an_out_whose_own_was_derived():
    x = torch.randn(64, 64)
    a, q = quantize(x, FP8_ROW), quantize(x, NVFP4)
    for call in (
        lambda: spotweld.scaled_mm(a, a, quant=NVFP4),
        lambda: quantize(x, NVFP4, scale=q.scale),
        lambda: spotweld.gelu(x, quant=NVFP4, out=q),
    ):
        with pytest.raises(ValueError, match="global_scale must be given for NVFP4"):
            call()


def test_codes_are_not_read_without_it():
    x = torch.randn(4, 64)
    q, stack = quantize(x, NVFP4), quantize(x[None], NVFP4)
    bare, bare_stack = (Quantized(whole.data, whole.scale, NVFP4) for whole in (q, stack))
    routing = torch.tensor([0, 4]), torch.tensor([0])
    for argument, call in [
        ("dequantize: q", lambda: dequantize(bare)),
        ("scaled_mm: a", lambda: spotweld.scaled_mm(bare, q)),
        ("scaled_mm: b", lambda: spotweld.scaled_mm(quantize(x, FP8_ROW), bare)),
        ("grouped_scaled_mm: b", lambda: spotweld.grouped_scaled_mm(q, bare_stack, *routing)),
    ]:
        with pytest.raises(ValueError, match=rf"^{argument}\.global_scale must be given for NVFP4"):
            call()
