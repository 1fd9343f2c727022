"""`scaled_mm` with `quant=`: the bytes of quantizing afterwards, in every scheme and layout."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from arguments import blank_like
from factors import (
    BF16,
    BLOCKS,
    E5M2,
    E8M0,
    FNUZ,
    FP16,
    FP32,
    normal,
    operands,
    usual_pairs,
    whole_numbers,
    with_epilogue,
)
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_nothing_written_around,
    assert_same_bits,
)
from schemes import FUSED_SCHEMES
from spotweld import (
    FP8_BLOCK,
    FP8_GROUP,
    MXFP8,
    NVFP4,
    dequantize,
    quantize,
    scaled_mm,
)


@usual_pairs
@pytest.mark.parametrize("m", [1, 5, 16, 17, 64, 300])
def test_fused_quantization_is_exact(m, pair, device):
    weights = [(128, 128), (200, 144), (37, 75)] + [(136, 4096)] * (m == 1)
    if device.type == "cuda":
        weights += [(128, 4096), (264, 8192), (4104, 528), (7168, 2048), (33152, 272)]
    for (n, k), dtype in product(weights, DTYPES):
        arguments = with_epilogue((m, n, k), pair, device) | {"out_dtype": dtype}
        expected = quantize(scaled_mm(**arguments), FP8_GROUP)
        assert_same_bits(scaled_mm(**arguments, quant=FP8_GROUP), expected)


@usual_pairs
@pytest.mark.parametrize("shape", [(150, 8192, 2048), (270, 4096, 8192)], ids=str)
def test_fusion_is_exact_where_a_plain_output_takes_a_transposed_tile(shape, pair, gpu):
    """The tensor cores' inexact sums must not depend on which operand is which."""
    arguments = with_epilogue(shape, pair, gpu)
    expected = quantize(scaled_mm(**arguments), FP8_GROUP)
    assert_same_bits(scaled_mm(**arguments, quant=FP8_GROUP), expected)


GROUP_SCHEMES = {
    "e5m2": replace(FP8_GROUP, dtype=E5M2, scale_dtype=FP16),
    "fnuz": replace(FP8_GROUP, dtype=FNUZ),
    "e8m0": replace(FP8_GROUP, scale_dtype=E8M0, scale_layout="row_major"),
    "power_of_two": replace(FP8_GROUP, power_of_two=True, scale_layout="column_major"),
    "bounded": replace(FP8_GROUP, scale_dtype=BF16, upper_bound=1.5, reciprocal=True),
}
OUTPUT_SCHEMES = FUSED_SCHEMES | GROUP_SCHEMES


@pytest.mark.parametrize("scheme", OUTPUT_SCHEMES.values(), ids=OUTPUT_SCHEMES)
def test_quantization_to_every_scheme_is_exact(scheme, device):
    global_scale = torch.tensor([19.0], device=device) if scheme == NVFP4 else None
    for shape, pair in [
        ((5, 264, 144), BLOCKS),
        ((131, 144, 48), BLOCKS),
        ((131, 384, 48), BLOCKS),
        ((19, 135, 40), (MXFP8,) * 2),
    ]:
        arguments = with_epilogue(shape, pair, device)
        plain = scaled_mm(**arguments)
        fused = arguments | {"quant": scheme, "quant_global_scale": global_scale}
        expected = quantize(plain, scheme, global_scale=global_scale)
        assert_same_bits(scaled_mm(**fused), expected)

        static = quantize(plain / 3, scheme, global_scale=global_scale).scale
        expected = quantize(plain, scheme, scale=static, global_scale=global_scale)
        assert_same_bits(scaled_mm(**fused, quant_scale=static), expected)


@pytest.mark.parametrize("scale_layout", ["row_major", "column_major", "tma"])
def test_the_scales_of_a_batched_output_do_not_change_the_sums(scale_layout, device):
    scheme = replace(FP8_GROUP, scale_layout=scale_layout)
    a, b = normal((8, 8, 512), FP8_GROUP, device), normal((264, 512), FP8_BLOCK, device)
    expected = quantize(scaled_mm(a, b, out_dtype=FP32), scheme)
    assert_same_bits(scaled_mm(a, b, quant=scheme, out_dtype=FP32), expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_a_quantized_output_in_another_layout(layout, device):
    for leading, n in product([(5,), (131,), (3, 7)], [208, 256]):
        a = whole_numbers((*leading, 144), FP8_GROUP, device)
        b = whole_numbers((n, 144), FP8_BLOCK, device)
        expected = quantize(scaled_mm(a, b), FP8_GROUP)
        out = blank_like(expected, layout)
        assert scaled_mm(a, b, quant=FP8_GROUP, out=out) is out
        assert_same_bits(out, expected)
        assert_nothing_written_around(out.data)
        assert_nothing_written_around(out.scale)


@pytest.mark.parametrize("m", [1, 16, 64, 512])
def test_each_launch_sees_the_codes_and_scales_that_the_last_one_wrote(m, gpu):
    a, b = operands((m, 1024, 1024), BLOCKS, gpu).values()
    values = dequantize(b)

    def chain(between):
        y = a
        for step in range(6):
            weight = quantize(values.roll(step, 0), FP8_BLOCK)
            for _ in range(2):
                between()
                y = scaled_mm(y, weight, quant=FP8_GROUP)
        return y

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)  # So that the launches queue up, back to back.
    assert_same_bits(chain(lambda: None), expected)
