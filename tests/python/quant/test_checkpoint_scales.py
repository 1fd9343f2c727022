"""Scales in the shapes and dtypes that checkpoints hold, and ours on their way into a file."""

import copy
import pickle
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from safetensors.torch import load_file, save_file

from checks import check_grouped_scaled_mm, check_scaled_mm
from factors import E4M3, E5M2, E8M0, FNUZ, normal
from helpers import LAYOUTS, assert_same_bits, raw
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    MXFP8,
    NVFP4,
    Quantized,
    Scheme,
    dequantize,
    grouped_scaled_mm,
    quantize,
    reference,
    scaled_mm,
)

PRESETS = {
    "tensor": FP8_TENSOR,
    "row": FP8_ROW,
    "group": FP8_GROUP,
    "block": FP8_BLOCK,
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
}
every_preset = pytest.mark.parametrize("scheme", PRESETS.values(), ids=PRESETS)
microscaled = pytest.mark.parametrize("scheme", [MXFP8, NVFP4], ids=["mxfp8", "nvfp4"])


def assert_operators_take(weight, a_scheme):
    """Both the matmul for a few rows and that for many."""
    for rows in (3, 40):
        a = normal((rows, weight.shape[-1]), a_scheme, weight.device)
        if len(weight.shape) == 2:
            check_scaled_mm(scaled_mm(a, weight), a, weight)
            continue
        offsets = torch.tensor([0, 1, 2, rows], device=weight.device)
        ids = torch.tensor([2, 0, 1], device=weight.device)
        check_grouped_scaled_mm(grouped_scaled_mm(a, weight, offsets, ids), a, weight, offsets, ids)


@pytest.mark.parametrize(
    ("scheme", "shape", "held", "meant"),
    [
        (FP8_ROW, (48, 48), (48,), (48, 1)),
        (FP8_ROW, (48, 48), (1, 48), (48, 1)),
        (FP8_ROW, (3, 40, 256), (3, 40), (3, 40, 1)),
        (FP8_ROW, (3, 3, 256), (3, 1, 3), (3, 3, 1)),
        (FP8_ROW, (3, 40, 256), (3, 1, 1), (3, 1, 1)),
        (FP8_TENSOR, (3, 40, 256), (3, 1, 1), (3, 1, 1)),
        (FP8_TENSOR, (3, 128, 256), (3, 1), (3, 1, 1)),
        (FP8_TENSOR, (3, 3, 256), (3,), (3, 1, 1)),
    ],
    ids=lambda value: "x".join(map(str, getattr(value, "block", value))),
)
def test_scales_by_channel_and_by_expert(scheme, shape, held, meant, device):
    codes = torch.randn(shape, device=device).to(E4M3)
    scale = 0.5 + torch.rand(held, device=device)
    q = Quantized(codes, scale, scheme)
    assert q.scale.data_ptr() == scale.data_ptr()
    assert_same_bits(dequantize(q), codes.float() * scale.view(meant))
    assert_operators_take(q, FP8_GROUP)


def test_a_batch_of_single_rows_keeps_its_scheme():
    assert quantize(torch.randn(3, 1, 16), FP8_ROW).scheme is FP8_ROW


def test_a_static_scale_by_channel():
    x, scale = torch.randn(48, 48), 0.01 + torch.rand(48)
    expected = quantize(x, FP8_ROW, scale=scale[:, None])
    for held in (scale, scale[None]):
        assert_same_bits(quantize(x, FP8_ROW, scale=held), expected)


def test_the_compiler_reads_them_too():
    def values(codes, by_expert, by_channel):
        stack, matrix = Quantized(codes, by_expert, FP8_TENSOR), codes[0]
        return dequantize(stack), dequantize(Quantized(matrix, by_channel, FP8_ROW))

    parts = torch.randn(3, 5, 16).to(E4M3), torch.rand(3), torch.rand(1, 5)
    compiled = torch.compile(values, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*parts), values(*parts))


@pytest.mark.parametrize(
    ("scheme", "shape", "held"),
    [
        pytest.param(FP8_ROW, (4, 4, 16), (4,), id="experts or channels"),
        pytest.param(FP8_ROW, (4, 4, 16), (4, 1), id="experts or channels, as a column"),
        pytest.param(FP8_TENSOR, (4, 4, 16), (1, 4), id="channels for experts"),
        pytest.param(FP8_TENSOR, (4, 16), (4,), id="channels for a tensor"),
        pytest.param(FP8_ROW, (4, 16), (1, 16), id="columns for channels"),
        pytest.param(FP8_ROW, (2, 4, 16), (4, 2), id="transposed"),
        pytest.param(FP8_BLOCK, (256, 256), (4,), id="flat blocks"),
    ],
)
def test_a_shape_that_could_be_misread_is_refused(scheme, shape, held):
    with pytest.raises(ValueError, match=r"dequantize: q\.scale shape must be"):
        dequantize(Quantized(torch.ones(shape).to(E4M3), torch.ones(held), scheme))


@pytest.mark.parametrize("dtype", [E8M0, torch.uint8], ids=str)
@pytest.mark.parametrize("experts", [(), (3,)], ids=["dense", "experts"])
def test_e8m0_scales_of_blocks(dtype, experts, device):
    codes = torch.randn(*experts, 256, 384, device=device).to(E4M3)
    exponents = torch.randint(124, 130, (*experts, 2, 3), dtype=torch.uint8, device=device)
    q = Quantized(codes, exponents.view(dtype), FP8_BLOCK)
    assert q.scheme == replace(FP8_BLOCK, scale_dtype=E8M0)
    as_floats = Quantized(codes, (exponents.int() << 23).view(torch.float32), FP8_BLOCK)
    assert_same_bits(dequantize(q), dequantize(as_floats))
    assert_operators_take(q, FP8_GROUP)


def unswizzled(q, layout=torch.Tensor.contiguous):
    scale = layout(raw(reference.unswizzle_scales(q)))
    return Quantized(q.data, scale, q.scheme, q.global_scale, width=q.shape[-1])


@microscaled
@pytest.mark.parametrize("shape", [(75,), (128, 128), (2, 130, 75), (2, 1, 2, 3, 64)], ids=str)
def test_unswizzled_scales_decode_to_the_same_bits(scheme, shape, device):
    q = normal(shape, scheme, device)
    for layout in (torch.Tensor.contiguous, *LAYOUTS):
        plain = unswizzled(q, layout)
        assert plain.scale_layout != "swizzled"
        assert_same_bits(dequantize(plain), dequantize(q))
        assert_same_bits(dequantize(plain, torch.bfloat16), dequantize(q, torch.bfloat16))
    assert_same_bits(reference.dequantize(plain), reference.dequantize(q))


@microscaled
def test_unswizzled_scales_multiply_to_the_same_bits(scheme, device):
    a, b = normal((130, 160), scheme, device), normal((131, 160), scheme, device)
    for layout in (torch.Tensor.contiguous, *LAYOUTS):
        assert_same_bits(scaled_mm(unswizzled(a, layout), unswizzled(b, layout)), scaled_mm(a, b))
    batch = unswizzled(normal((2, 5, 160), scheme, device))
    check_scaled_mm(scaled_mm(batch, b), batch, b)
    assert_operators_take(unswizzled(normal((3, 40, 160), scheme, device)), scheme)


@microscaled
def test_an_output_has_swizzled_scales(scheme):
    x = torch.randn(2, 64)
    with pytest.raises(ValueError, match=r"out\.scale shape must be \[1, 1, 32, 4, 4\]"):
        quantize(x, scheme, out=unswizzled(quantize(x, scheme)))


def test_modelopts_second_scale_is_the_reciprocal_of_the_global_scale(device):
    def on_device(values, dtype):
        return torch.tensor(values).to(dtype).to(device)

    weight = on_device([[0x72] * 8 + [0xF1] * 8], torch.uint8)  # 1 and 6, then 0.5 and -6.
    weight_scale, weight_scale_2 = on_device([[448.0, 2.0]], E4M3), on_device(2**-10, torch.float32)
    q = Quantized(weight, weight_scale, NVFP4, 1 / weight_scale_2)
    assert (1024 * dequantize(q)).tolist() == [[448, 2688] * 8 + [1, -12] * 8]


@every_preset
def test_safetensors_takes_the_parts(scheme, default_device, tmp_path):
    q = quantize(torch.randn(2, 130, 300, device=default_device), scheme)
    # A GPU lays groups out for its matmul.
    saved = q.to("cpu") if scheme == FP8_GROUP else q
    parts = {"data": saved.data, "scale": saved.scale}
    if saved.global_scale is not None:
        parts["global_scale"] = saved.global_scale
    save_file(parts, tmp_path / "q.safetensors")
    loaded = Quantized(scheme=scheme, **load_file(tmp_path / "q.safetensors"))
    assert_same_bits(dequantize(loaded.to(default_device)), dequantize(q))


@pytest.mark.parametrize(
    "scheme",
    [*PRESETS.values(), Scheme(FNUZ, (1, 100), E8M0), Scheme(E5M2, (3, 0), torch.float16)],
    ids=[*PRESETS, "fnuz", "e5m2"],
)
@pytest.mark.parametrize(
    "copied",
    [
        pytest.param(lambda q: pickle.loads(pickle.dumps(q)), id="pickle"),
        pytest.param(lambda q: pickle.loads(ForkingPickler.dumps(q)), id="multiprocessing"),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_a_copy_has_the_same_parts(scheme, copied):
    q = quantize(torch.randn(2, 5, 131), scheme)
    as_bytes = Quantized(raw(q.data), q.scale, scheme, q.global_scale, width=131)
    for original in (q, as_bytes):
        other = copied(original)
        assert (other.shape, other.scheme, other.data.dtype) == (
            q.shape,
            scheme,
            original.data.dtype,
        )
        assert (other.scale.dtype, other.scale.stride()) == (q.scale.dtype, q.scale.stride())
        assert_same_bits(other, original)
