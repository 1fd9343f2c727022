"""FP8 tensors as users hold them: layouts, checkpoints, files, PyTorch's matmul, and errors."""

import copy
import io
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import spotweld
from helpers import assert_same_bits, raw
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    Quantized,
    Scheme,
    dequantize,
    quantize,
    reference,
    to_e4m3fnuz,
)


@pytest.mark.parametrize(
    ("scheme", "shape", "strides"),
    [
        (replace(FP8_GROUP, scale_layout="tma"), (2, 130, 3), (130, 1, 260)),
        (
            replace(FP8_GROUP, scale_dtype=torch.bfloat16, scale_layout="tma"),
            (2, 130, 3),
            (130, 1, 264),
        ),
        (replace(FP8_GROUP, scale_layout="row_major"), (2, 130, 3), (390, 3, 1)),
        (replace(FP8_GROUP, scale_layout="column_major"), (2, 130, 3), (390, 1, 130)),
        (replace(MXFP8, scale_layout="row_major"), (2, 130, 10), (1300, 10, 1)),
        (replace(FP8_BLOCK, scale_layout="tma"), (2, 2, 3), (8, 4, 1)),
        (FP8_ROW, (2, 130, 1), (130, 1, 260)),
        (FP8_TENSOR, (1, 1, 1), (1, 1, 1)),
    ],
)
def test_layouts(scheme, shape, strides, default_device):
    q = quantize(torch.randn(2, 130, 300, device=default_device), scheme)
    assert (q.scale.shape, q.scale.stride()) == (shape, strides)
    assert q.to("meta").scale.stride() == q.to("cpu").scale.stride() == strides
    assert q.scale_layout == (scheme.scale_layout or "tma")


def test_new_scales_are_contiguous_but_for_groups_on_a_gpu(default_device):
    x = torch.randn(2, 130, 300)
    for scheme in (FP8_TENSOR, FP8_ROW, FP8_GROUP, FP8_BLOCK):
        made, moved = quantize(x.to(default_device), scheme), quantize(x, scheme).to(default_device)
        assert made.scale.stride() == moved.scale.stride()
        assert made.to("cpu").scale.is_contiguous()
        if scheme == FP8_GROUP and default_device.type == "cuda":
            assert made.scale.stride() == (130, 1, 260)
        else:
            assert made.scale.is_contiguous()


def test_the_layout_of_wrapped_scales_comes_from_their_strides():
    data, scale = torch.zeros(6, 384, dtype=torch.uint8), torch.ones(6, 6)
    for strided, name in [
        (scale[:, :3].contiguous(), "row_major"),
        (scale[:3].T, "column_major"),
        (scale[:, ::2], "strided"),
    ]:
        assert Quantized(data, strided, FP8_GROUP).scale_layout == name


@pytest.mark.parametrize(
    ("scheme", "scale_shape", "scale_dtype"),
    [
        pytest.param(FP8_BLOCK, (5, 3), torch.float32, id="DeepSeek-V3"),
        pytest.param(FP8_BLOCK, (5, 3), torch.bfloat16, id="Qwen3"),
        pytest.param(FP8_ROW, (576, 1), torch.bfloat16, id="compressed-tensors per channel"),
        pytest.param(FP8_TENSOR, (), torch.float16, id="compressed-tensors per tensor"),
    ],
)
def test_a_checkpoint_is_wrapped_without_a_copy(scheme, scale_shape, scale_dtype, device):
    weight = (100 * torch.randn(576, 384, device=device)).clamp(-448, 448).to(scheme.dtype)
    scale = torch.rand(scale_shape, device=device).to(scale_dtype)
    q = Quantized(weight, scale, scheme)
    assert q.data is weight
    assert q.scale is scale
    assert q.scheme == replace(scheme, scale_dtype=scale_dtype)
    if scheme == FP8_BLOCK:
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:576]
    assert_same_bits(dequantize(q), weight.float() * scale.float())


def test_the_compiler_wraps_a_checkpoint():
    def values(weight, scale):
        return dequantize(Quantized(weight, scale, FP8_BLOCK))

    parts = torch.randn(130, 128).to(FP8_BLOCK.dtype), torch.rand(2, 1).bfloat16()
    assert_same_bits(torch.compile(values, fullgraph=True)(*parts), values(*parts))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("left", "right"),
    [(FP8_TENSOR, FP8_TENSOR), (FP8_ROW, FP8_ROW), (FP8_GROUP, FP8_BLOCK), (FP8_GROUP, FP8_GROUP)],
    ids=["tensor", "row", "group by block", "group by group"],
)
@pytest.mark.parametrize(("m", "n", "k"), [(256, 512, 1024), (132, 384, 1536)])
def test_the_parts_go_into_scaled_mm(left, right, m, n, k):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("PyTorch has all of these on Hopper alone")
    x, weight = (torch.randn(rows, k, device="cuda") for rows in (m, n))
    a, b = quantize(x * torch.rand(m, 1, device="cuda"), left), quantize(weight, right)
    product = torch._scaled_mm(a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
    exact = reference.dequantize(a) @ reference.dequantize(b).T
    assert (product - exact).norm() < 2**-8 * exact.norm()


def stored_schemes():
    odd = Scheme(torch.float8_e5m2, (4, 48), torch.float16, True, 2.0, 0, 1e-3, True, "row_major")
    return {
        "tensor": FP8_TENSOR,
        "row": FP8_ROW,
        "group": FP8_GROUP,
        "block": FP8_BLOCK,
        "odd": odd,
    }


@pytest.mark.parametrize("name", stored_schemes())
def test_saving_and_copying_keep_the_scheme_and_the_layout(name):
    q = quantize(torch.randn(130, 300), stored_schemes()[name])
    file = io.BytesIO()
    torch.save(q, file)
    for other in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(q)):
        assert (other.scheme, other.scale.stride()) == (q.scheme, q.scale.stride())
        assert_same_bits(other, q)
    assert Scheme(**asdict(q.scheme)) == q.scheme


def test_a_stored_file_opens_whole():
    stored = torch.load(Path(__file__).parents[1] / "data" / "fp8_v1.pt", weights_only=True)
    for name, scheme in stored_schemes().items():
        assert stored[name].scheme == scheme
        assert_same_bits(stored[name], quantize(stored["x"], scheme))


def test_a_scheme_pickles_as_few_plain_fields_as_it_can():
    assert MXFP8.__reduce__() == (Scheme, (MXFP8.dtype, (1, 32), MXFP8.scale_dtype))
    scheme = replace(
        FP8_ROW, block=np.array([1, 0]), power_of_two=np.True_, upper_bound=np.float32(3)
    )
    _, (_, block, _, *rule) = scheme.__reduce__()
    assert [type(field) for field in (*block, *rule)] == [int, int, bool, float]


def test_batched_parts_flatten_to_those_of_one_matrix():
    x = torch.randn(3, 5, 256)
    q, flat = quantize(x, FP8_GROUP), quantize(x.view(15, 256), FP8_GROUP)
    assert q.scale.view(15, 2).stride() == flat.scale.stride()
    assert_same_bits((q.data.view(15, 256), q.scale.view(15, 2)), flat)


def test_repr():
    q = Quantized.empty((2, 3), FP8_ROW, "cpu")
    assert repr(q) == "Quantized(shape=[2, 3], scheme=FP8_ROW, device='cpu')"


@pytest.mark.parametrize(
    "scale",
    [
        torch.ones(3, 2),
        torch.ones(1),
        torch.ones(2, 3, dtype=torch.float64),
        torch.ones(2, 3, dtype=torch.int8),
        torch.ones(2, 3, device="meta"),
    ],
    ids=["transposed", "one", "float64", "int8", "meta"],
)
def test_a_wrong_scale_is_told_its_shape(scale, default_device):
    x = torch.ones(2, 300, device=default_device)
    scale = scale if scale.is_meta else scale.to(default_device)
    wrong = Quantized(x.to(FP8_GROUP.dtype), scale, FP8_GROUP)
    for call in (
        lambda: quantize(x, FP8_GROUP, scale=scale),
        lambda: quantize(x, FP8_GROUP, out=wrong),
        lambda: spotweld.gelu(x, quant=FP8_GROUP, quant_scale=scale),
        lambda: dequantize(wrong),
        lambda: to_e4m3fnuz(wrong),
    ):
        with pytest.raises(ValueError, match=r"scale \w+ must be .*\[2, 3\], got"):
            call()


def test_a_wrong_out_is_found_before_the_first_of_two_steps():
    x, residual = torch.ones(2, 200, 8).unbind()
    good = Quantized.empty(x.shape, FP8_BLOCK, "cpu")
    for parts in [(raw(good.data).char(), good.scale), (good.data, good.scale[:1])]:
        out = (residual, Quantized(*parts, FP8_BLOCK))
        with pytest.raises(ValueError, match=r"add_rmsnorm: out\.(data|scale)"):
            spotweld.add_rmsnorm(x, residual, x[0], quant=FP8_BLOCK, out=out)
        assert (residual == 1).all()


X = torch.ones(2, 64)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("dtype", torch.float16),
        ("block", (1, -1)),
        ("scale_dtype", torch.float64),
        ("upper_bound", 0),
        ("upper_bound", torch.nan),
        ("amax_floor", -1),
        ("scale_floor", torch.inf),
        ("scale_layout", "diagonal"),
    ],
)
def test_a_wrong_field_is_named(field, value):
    with pytest.raises(ValueError, match=rf"quantize: scheme must be .* {field} that is .*, got"):
        quantize(X, replace(FP8_GROUP, **{field: value}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("block", value) for value in (128, None, "ab", (1,), (1, 2.5), {1, 2}, np.int64(1))],
        *[("dtype", value) for value in ("float8_e4m3fn", [], None)],
        ("scale_dtype", np.float32),
        ("power_of_two", "no"),
        ("reciprocal", np.ones(2)),
        ("upper_bound", None),
        ("amax_floor", "1e-4"),
        ("scale_floor", torch.ones(2)),
        ("scale_layout", ["tma"]),
    ],
    ids=str,
)
def test_a_field_of_the_wrong_type_is_named_at_once(field, value):
    with pytest.raises(ValueError, match=rf"^Scheme: {field} must be .*, got"):
        replace(FP8_GROUP, **{field: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, "fp8"), "scheme must be a Scheme"),
        (lambda: quantize(X, FP8_TENSOR, scale=0.5), r"tensor, with shape \[1, 1\], got float"),
        (lambda: quantize(X, FP8_ROW, global_scale=X[0, 0]), "global_scale must be absent"),
        (lambda: spotweld.gelu(X, quant=FP8_TENSOR, quant_global_scale=X[0, 0]), "must be absent"),
        (lambda: quantize(X, FP8_ROW, out=quantize(X, FP8_GROUP)), "out.scheme must be"),
        (lambda: to_e4m3fnuz(quantize(X, MXFP8)), "q must be FP8 with float8_e4m3fn codes"),
        (lambda: to_e4m3fnuz(to_e4m3fnuz(quantize(X, FP8_ROW))), "q must be FP8 with"),
        (lambda: to_e4m3fnuz(quantize(X, FP8_ROW), out=quantize(X, FP8_ROW)), "out.scheme must"),
        (
            lambda: to_e4m3fnuz(Quantized(X.to(FP8_ROW.dtype), X[:, :1], FP8_ROW, X[0, 0])),
            "q.global_scale must be absent",
        ),
        (lambda: to_e4m3fnuz(X), "q must be a Quantized"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
