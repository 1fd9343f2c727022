"""What rmsnorm, layernorm and their add forms promise beyond the table in operators.py."""

import pytest
import torch
import torch.nn.functional as F

import spotweld
from arguments import map_inputs, results
from checks import check_layernorm, check_rmsnorm
from helpers import DTYPES, assert_same_bits, offset, short_name
from row_operators import ROW_OPERATORS
from spotweld import NVFP4, layernorm, reference, rmsnorm

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
NAMES = ["rmsnorm", "layernorm", "add_rmsnorm", "add_layernorm", "modulated_layernorm"]


def test_the_references_are_pytorchs_functions():
    x, residual, (weight, bias, _) = torch.randn(3, 3, 40, dtype=torch.float64)
    r = x + residual
    expected = F.rms_norm(r, [40], 1 + weight, 1e-6), F.layer_norm(r, [40], weight, bias)
    torch.testing.assert_close(
        reference.add_rmsnorm(x, residual, weight, weight_offset=1), (r, expected[0])
    )
    torch.testing.assert_close(reference.add_layernorm(x, residual, weight, bias), (r, expected[1]))
    torch.testing.assert_close(reference.layernorm(r, weight, bias), expected[1])


@pytest.mark.parametrize("op", [op for op in ROW_OPERATORS if op.name in NAMES], ids=repr)
@every_dtype
@pytest.mark.parametrize("width", [65536, 131080, 262144, 300000])
@pytest.mark.one_cpu_backend
def test_rows_that_need_a_cluster(op, dtype, width, device):
    arguments = op.make((2, width), dtype, device)
    arguments["x"][1] += 5  # So that LayerNorm needs its second pass.
    expected = op(arguments)
    op.check(expected, **arguments)
    assert_same_bits(op(map_inputs(arguments, offset, only="x")), expected)
    apart = spotweld.quantize(results(expected)[-1], NVFP4)
    fused = op(arguments | {"quant": NVFP4, "quant_global_scale": apart.global_scale})
    assert_same_bits(results(fused)[-1], apart)
    assert_same_bits(op(arguments, op.in_place(arguments)), expected)


@every_dtype
@pytest.mark.parametrize("width", [24, 128, 768, 1001, 4096])
def test_any_mean_beside_any_other(dtype, width, device):
    """Rows that share a warp or a block differ in whether they need LayerNorm's second pass."""
    means = torch.tensor([0, 100, 0.9, 0, 1.1, -0.99, 1e3, 0, 0, 3], device=device)
    x = (torch.randn(10, width, device=device) + means[:, None]).to(dtype)
    weight = torch.randn(width, device=device)
    y = layernorm(x, weight)
    check_layernorm(y, x, weight=weight)
    assert_same_bits(torch.stack([layernorm(row, weight) for row in x]), y)
    assert_same_bits(layernorm(offset(x), weight), y)


def test_a_mean_whose_square_overflows(device):
    x = torch.tensor([2.0**70 + 2.0**50, 2.0**70 - 2.0**50], device=device).repeat(32)
    assert layernorm(x, torch.ones_like(x)).tolist() == pytest.approx([1, -1] * 32)


@every_dtype
def test_no_bias_is_a_zero_bias(dtype, device):
    x, weight = torch.randn(2, 3584, device=device).to(dtype)
    assert_same_bits(layernorm(x, weight), layernorm(x, weight, torch.zeros_like(weight)))


def test_a_weight_of_minus_zero_keeps_its_sign(device):
    x = torch.tensor([1.0, -1.0], device=device).repeat(4)
    for layout in (torch.clone, offset):
        assert_same_bits(layernorm(layout(x), torch.full_like(x, -0.0)), x * -0.0)


def test_gemmas_offset_is_added_in_fp32(device):
    x = torch.randn(4, 512, device=device).bfloat16()
    weight = torch.full_like(x[0], 2**-9)  # 1 + this rounds to 1 in bfloat16.
    y = rmsnorm(x, weight, weight_offset=1)
    check_rmsnorm(y, x, weight, weight_offset=1)
    assert not torch.equal(y, rmsnorm(x, 1 + weight))


def test_zero_rows_and_the_largest_float16(device):
    x = torch.tensor([[0.0] * 4096, [65504.0] * 4096], dtype=torch.float16, device=device)
    assert torch.equal(rmsnorm(x, torch.ones_like(x[0])), x.sign())


def test_heads_of_a_packed_projection_in_place(device):
    packed = torch.randn(4, 6144, device=device).bfloat16()
    weight = torch.randn(128, device=device).bfloat16()
    heads = packed[:, :4096].view(4, 32, 128)
    expected = torch.cat([rmsnorm(heads.contiguous(), weight).flatten(1), packed[:, 4096:]], 1)
    rmsnorm(heads, weight, out=heads)
    assert_same_bits(packed, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rmsnorm(x, None), "rmsnorm: weight must be a tensor, got NoneType"),
        (lambda x: rmsnorm(x, x[0, 1:]), r"rmsnorm: weight shape must be \[8\], got \[7\]"),
        (lambda x: rmsnorm(x, x[0], weight_offset=1e60), "rmsnorm: weight_offset must be finite"),
        (lambda x: spotweld.add_rmsnorm(x, None, x[0]), "add_rmsnorm: residual must be a tensor"),
        (lambda x: spotweld.add_layernorm(x, x, x[0], out=x), "add_layernorm: out must be a pair"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(torch.ones(2, 8))
