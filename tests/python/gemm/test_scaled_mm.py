"""`scaled_mm` in every scheme, and at every size and layout that picks a kernel or an edge.

A shape is (M, N, K). test_promises_pytorch.py has the promises about PyTorch.
"""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from checks import check_scaled_mm
from factors import (
    BF16,
    BLOCKS,
    E4M3,
    E5M2,
    E8M0,
    FNUZ,
    FP16,
    FP32,
    every_pair,
    far_apart,
    main_pairs,
    nans,
    normal,
    operands,
    usual_pairs,
    whole_numbers,
    whole_operands,
    with_epilogue,
    with_parts,
)
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_equal,
    assert_nothing_written_around,
    assert_same_bits,
    column_major,
    framed,
    launches_of,
    raw,
    short_name,
    spread,
)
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
    quantize,
    reference,
    scaled_mm,
)
from spotweld.gemm import _naive_scaled_mm

# Few and many rows, each with whole and ragged tiles, with and without alignment.
SHAPES = [(1, 64, 128), (5, 37, 75), (16, 136, 272), (40, 64, 256), (131, 37, 139)]
GPU_SHAPES = [(1, 512, 4096), (9, 1032, 1552), (48, 136, 8208), (300, 392, 528), (1100, 2312, 208)]
GPU_ROWS = [1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 1000]
GPU_WEIGHTS = {
    "tiny": [(1, 1), (8, 16), (1, 4096), (4096, 16)],
    "ragged": [(144, 144), (192, 144), (200, 80), (576, 1040), (2336, 4112)],
    "unaligned": [(7, 144), (145, 192), (192, 7), (148, 264), (333, 1001)],
    "long": [(32, 4096), (128, 7168), (136, 16400), (24, 50257)],
    "wide": [(50257, 64), (16904, 144)],
}


def shapes_for(device):
    return SHAPES + GPU_SHAPES * (device.type == "cuda")


def assert_exact(a, b, dtypes=(FP32,)):
    exact = reference.scaled_mm(a, b)
    for dtype in dtypes:
        out = nans(exact.shape, dtype, a.device)
        assert_equal(scaled_mm(a, b, out=out), exact.to(dtype), (a, b))


@every_pair
def test_exact_on_whole_numbers(pair, device):
    for shape in shapes_for(device):
        assert_exact(*whole_operands(shape, pair, device), DTYPES)


@main_pairs
def test_exact_on_ragged_blocks(pair, device):
    for m, n in product([1, 129, 257], [144, 192]):
        assert_exact(*whole_operands((m, n, 144), pair, device))
    for shape in [(1, 1, 1), (2, 3, 20001), (2, 5003, 1)]:
        assert_exact(*whole_operands(shape, pair, device))


@every_pair
@pytest.mark.parametrize("backend", ["avx2", "avx512"])
def test_exact_at_the_edges_of_the_cpus_slices(backend, pair, limit_cpu):
    limit_cpu(backend, 2)
    for shape in [(1, 35, 8416), (3, 133, 1120), (16, 35, 1120)]:
        assert_exact(*whole_operands(shape, pair, "cpu"))


@pytest.mark.parametrize("m", [1, 17])
def test_the_cpu_takes_scales_at_both_ends_of_float32(m):
    a, b = whole_operands((m, 200, 300), (FP8_GROUP, FP8_BLOCK), "cpu")
    b.data.copy_(b.data.float() / 64)
    a.scale.fill_(2.0**-122)
    b.scale.fill_(2.0**122)
    assert_exact(a, b)


@usual_pairs
@pytest.mark.parametrize("weights", GPU_WEIGHTS)
def test_exact_on_whole_numbers_at_gpu_sizes(weights, pair, gpu):
    for n, k in GPU_WEIGHTS[weights]:
        b = whole_numbers((n, k), pair[1], gpu)
        for m in GPU_ROWS:
            assert_exact(whole_numbers((m, k), pair[0], gpu), b, (BF16, FP32))


@usual_pairs
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)])
def test_exact_at_the_shapes_of_deepseek(n, k, pair, gpu):
    b = whole_numbers((n, k), pair[1], gpu)
    for m in (1, 64, 128, 4096):
        assert_exact(whole_numbers((m, k), pair[0], gpu), b, (BF16,))


@every_pair
def test_accurate(pair, device):
    for shape in [*shapes_for(device), (3, 8, 16384), (20, 8, 4096)]:
        arguments = operands(shape, pair, device) | {"out_dtype": FP32}
        check_scaled_mm(scaled_mm(**arguments), **arguments)


@usual_pairs
@pytest.mark.parametrize("m", [1, 17, 200])
def test_sums_reach_fp32_after_every_128_columns(m, pair, device):
    """A large first product may swallow the ones in its own block, but no others."""
    a, b = whole_operands((m, 136, 4096), pair, device)
    for q in (a, b):
        raw(q.data).fill_(0x38)[:, 0] = 0x78  # Ones, after 256.
        q.scale.fill_(1)
    y = scaled_mm(a, b, out_dtype=FP32)
    assert ((y >= 65536 + 4096 - 128) & (y <= 65536 + 4095)).all()


@pytest.mark.parametrize("dtype", [E4M3, FNUZ, E5M2], ids=short_name)
@pytest.mark.parametrize("columns", [1, 128])
def test_every_code_has_its_value(columns, dtype, device):
    codes = torch.zeros(256, columns, dtype=torch.uint8, device=device)
    codes[:, -1] = torch.arange(256)
    every = Quantized(codes, torch.ones(1, device=device), replace(FP8_TENSOR, dtype=dtype))
    ones = reference.quantize(
        torch.ones(1, columns, device=device), every.scheme, scale=every.scale
    )
    for a, b in [(every, ones), (ones, every)]:
        actual, expected = scaled_mm(a, b, out_dtype=FP32), reference.scaled_mm(a, b).float()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "silu"])
def test_every_epilogue(activation, device):
    shapes = [(3, 37, 48), (19, 40, 144)]
    if device.type == "cuda":
        shapes += [(9, 264, 4096), (48, 136, 4096), (300, 392, 528)]
    for m, n, k in shapes:
        factors = operands((m, n, k), BLOCKS, device)
        bias, residual = 2 * torch.randn(n, device=device), torch.randn(m, n, device=device)
        terms = product([None, *map(bias.to, DTYPES)], [None, *map(residual.to, DTYPES)], DTYPES)
        for values in terms:
            options = dict(zip(["bias", "residual", "out_dtype"], values, strict=True))
            arguments = factors | options | {"activation": activation}
            check_scaled_mm(scaled_mm(**arguments), **arguments)


@main_pairs
def test_out_may_be_the_residual(pair, device):
    for shape, dtype in product(shapes_for(device), [BF16, FP32]):
        arguments = with_epilogue(shape, pair, device) | {"out_dtype": dtype}
        residual = arguments["residual"] = arguments["residual"].to(dtype)
        expected = scaled_mm(**arguments)
        check_scaled_mm(expected, **arguments)
        assert_equal(scaled_mm(**arguments, out=residual), expected, shape)


@every_pair
def test_no_columns_to_sum_leaves_the_epilogue(pair, device):
    for m, n in [(1, 8), (17, 136), (300, 37)]:
        arguments = with_epilogue((m, n, 0), pair, device)
        plain = scaled_mm(**arguments)
        check_scaled_mm(plain, **arguments)
        assert_same_bits(scaled_mm(**arguments, quant=FP8_GROUP), quantize(plain, FP8_GROUP))
        assert not scaled_mm(arguments["a"], arguments["b"], out=nans((m, n), FP32, device)).any()


@main_pairs
def test_empty_products(pair, device):
    for m, n in [(0, 64), (5, 0), (0, 0)]:
        arguments = with_epilogue((m, n, 64), pair, device)
        plain = scaled_mm(**arguments)
        assert plain.shape == (m, n)
        for scheme in (FP8_GROUP, FP8_ROW, FP8_TENSOR):
            assert_same_bits(scaled_mm(**arguments, quant=scheme), quantize(plain, scheme))


@main_pairs
def test_zero_rows_blocks_and_tensors_give_zeros(pair, device):
    for m in (3, 140):
        x, weight = torch.randn(m, 256, device=device), torch.randn(256, 256, device=device)
        x[1] = weight[128:] = 0
        a, b = quantize(x, pair[0]), quantize(weight, pair[1])
        y = scaled_mm(a, b)
        check_scaled_mm(y, a, b)
        assert not y[1].any()
        assert not y[:, 128:].any()
        assert not scaled_mm(quantize(0 * x, pair[0]), quantize(0 * weight, pair[1])).any()


@usual_pairs
def test_the_layout_of_the_scales_changes_nothing(pair, device):
    for shape in shapes_for(device):
        a, b = whole_operands(shape, pair, device)
        for layout in [torch.Tensor.contiguous, *LAYOUTS]:
            assert_exact(with_parts(a, scale=layout), b)
            assert_exact(a, with_parts(b, scale=layout))


@usual_pairs
@pytest.mark.parametrize("dtype", [BF16, FP16, E8M0], ids=short_name)
def test_narrow_scales_are_as_if_widened(dtype, pair, device):
    for shape, side in product(shapes_for(device), (0, 1)):
        schemes = list(pair)
        schemes[side] = replace(pair[side], scale_dtype=dtype)
        assert_exact(*whole_operands(shape, schemes, device))
        arguments = operands(shape, schemes, device) | {"out_dtype": FP32}
        check_scaled_mm(scaled_mm(**arguments), **arguments)


@pytest.mark.parametrize("pair", [BLOCKS, (MXFP8, MXFP8), (NVFP4, NVFP4)], ids=["fp8", "mx", "nv"])
def test_codes_as_bytes_or_words(pair, device):
    for shape, dtype in product([(3, 40, 160), (140, 40, 160)], [torch.uint8, torch.int32]):
        a, b = whole_operands(shape, pair, device)
        expected = scaled_mm(a, b)
        a, b = (with_parts(q, lambda data, dtype=dtype: raw(data).view(dtype)) for q in (a, b))
        if a.scale.element_size() == 1:
            a.scale, b.scale = raw(a.scale), raw(b.scale)
        assert_same_bits(scaled_mm(a, b), expected)


@main_pairs
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_nothing_around_an_operand_is_read_or_written(aligned, pair, device):
    frame = partial(framed, aligned=aligned)
    for shape, dtype in product(shapes_for(device), [BF16, FP32]):
        arguments = with_epilogue(shape, pair, device) | {"out_dtype": dtype}
        moved = {name: with_parts(arguments[name], frame, frame) for name in ("a", "b")}
        moved |= {name: frame(arguments[name]) for name in ("bias", "residual")}
        out = frame(nans(shape[:2], dtype, device))
        check_scaled_mm(scaled_mm(**arguments | moved, out=out), **arguments)
        assert_nothing_written_around(out)


@pytest.mark.parametrize("pair", [BLOCKS, (NVFP4, NVFP4)], ids=["blocks", "nvfp4"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_each_operand_in_turn_in_another_layout(layout, pair, device):
    for shape in shapes_for(device):
        arguments = with_epilogue(shape, pair, device)
        moved = {name: with_parts(arguments[name], layout) for name in ("a", "b")}
        moved |= {name: layout(arguments[name]) for name in ("bias", "residual")}
        for name, value in moved.items():
            check_scaled_mm(scaled_mm(**arguments | {name: value}), **arguments)
        for dtype in (BF16, FP32):
            out = layout(nans(shape[:2], dtype, device))
            check_scaled_mm(scaled_mm(**arguments, out=out), **arguments, out_dtype=dtype)
            assert_nothing_written_around(out)


@usual_pairs
def test_rows_that_share_memory(pair, device):
    def repeated(tensor):
        return tensor[:1].expand(tensor.shape)

    for shape in shapes_for(device):
        a, b = whole_operands(shape, pair, device)
        assert_exact(with_parts(a, repeated), with_parts(b, scale=repeated))
        assert_exact(with_parts(a, scale=repeated), with_parts(b, repeated))
        residual = torch.randn(shape[1], device=device)
        check_scaled_mm(scaled_mm(a, b, residual=residual), a, b, residual=residual)


@every_pair
def test_any_leading_dimensions(pair, device):
    b = whole_numbers((40, 144), pair[1], device)
    for leading in [(), (5, 1), (2, 3), (20, 3), (2, 130), (2, 2, 3, 2)]:
        a = whole_numbers((*leading, 144), pair[0], device)
        exact = reference.scaled_mm(a, b).float()
        assert_equal(scaled_mm(a, b, out_dtype=FP32), exact, leading)
        out = spread(nans(exact.shape, FP32, device))
        assert_equal(scaled_mm(with_parts(a, spread, column_major), b, out=out), exact, leading)
        residual = exact[:1] if leading else exact
        assert_equal(scaled_mm(a, b, residual=residual, out=out), exact + residual, leading)


@usual_pairs
@pytest.mark.parametrize("quant", [None, FP8_GROUP], ids=["plain", "fp8_group"])
def test_a_batch_of_single_tokens_is_one_launch(quant, pair, gpu):
    a, b = normal((24, 1, 512), pair[0], gpu), normal((256, 512), pair[1], gpu)
    assert len(launches_of(lambda: scaled_mm(a, b, quant=quant))) == 1


@usual_pairs
@pytest.mark.parametrize(("rows", "stride"), [(3, 2**31), (33, 2**27)])
def test_offsets_past_32_bits(rows, stride, pair, gpu):
    move = partial(far_apart, stride_bytes=stride)
    a, b = whole_operands((rows, 136, 144), pair, gpu)
    assert_exact(with_parts(a, move), b)
    assert_exact(with_parts(a, scale=move), b)
    exact = reference.scaled_mm(a, b).float()
    assert_equal(scaled_mm(a, b, out=move(torch.full_like(exact, torch.nan))), exact, "out")
    assert_equal(scaled_mm(a, b, residual=move(exact), out_dtype=FP32), 2 * exact, "residual")
    for m in (8, 136):
        a, b = whole_operands((m, rows, 144), pair, gpu)
        assert_exact(a, with_parts(b, move))


@main_pairs
def test_nan_stays_in_its_row_or_column(pair, device):
    for shape in shapes_for(device):
        a, b = whole_operands(shape, pair, device)
        if a.scheme == NVFP4:
            raw(a.scale)[0, 0, 0, 0, 0] = raw(b.scale)[0, 0, 1, 0, 0] = 0x7F
        else:
            raw(a.data)[0, -1] = raw(b.data)[1, 0] = 0x7F
        y, expected = scaled_mm(a, b, out_dtype=FP32), reference.scaled_mm(a, b).float()
        assert expected.isnan().sum() == shape[0] + shape[1] - 1
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [3, 140])
def test_a_nan_scale_stays_in_its_block(m, device):
    a, b = whole_operands((m, 264, 272), BLOCKS, device)
    a.scale[1, 2] = b.scale[1, 0] = torch.nan
    y, expected = scaled_mm(a, b, out_dtype=FP32), reference.scaled_mm(a, b).float()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert dequantize(scaled_mm(a, b, quant=FP8_GROUP)).isnan().equal(expected.isnan())


def scales_across_rows(scheme, device):
    """The keywords that keep `quantize` from deriving a scale from several rows."""
    if scheme == FP8_TENSOR:
        return {"scale": torch.tensor([0.01], device=device)}
    return {"global_scale": torch.tensor([37.0], device=device)} if scheme == NVFP4 else {}


@main_pairs
def test_up_to_16_rows_get_the_bits_that_they_get_alone(pair, device):
    weights = [(40, 528), (7, 33)]
    if device.type == "cuda":
        weights += [(32, 4096), (333, 1001), (2336, 4112), (4096, 7168)]
    static = scales_across_rows(pair[0], device)
    for n, k in weights:
        arguments = with_epilogue((16, n, k), pair, device) | {"out_dtype": FP32}
        x = torch.randn(16, k, device=device)

        def of(rows, x=x, arguments=arguments):
            """Every row is as well aligned as every other."""
            a = with_parts(quantize(x[rows], pair[0], **static), partial(framed, aligned=True))
            residual = framed(arguments["residual"][rows], aligned=True)
            return scaled_mm(**arguments | {"a": a, "residual": residual})

        alone = torch.cat([of(slice(row, row + 1)) for row in range(16)])
        for m in range(2, 17):
            assert_same_bits(of(slice(-m, None)), alone[-m:])


@main_pairs
def test_the_same_call_gives_the_same_bits(pair, device):
    for shape in shapes_for(device):
        arguments = operands(shape, pair, device) | {"out_dtype": FP32}
        first = scaled_mm(**arguments)
        for _ in range(5):
            assert_equal(scaled_mm(**arguments), first, shape)


@main_pairs
def test_cpu_builds_and_thread_counts_agree(pair, limit_cpu):
    calls = [operands((m, 200, 700), pair, "cpu") | {"out_dtype": FP32} for m in (1, 11, 140)]
    expected = [scaled_mm(**arguments) for arguments in calls]
    for backend, threads in [("baseline", 2), ("avx2", 5), ("avx512", 1)]:
        limit_cpu(backend, threads)
        assert_same_bits([scaled_mm(**arguments) for arguments in calls], expected)


@every_pair
def test_the_naive_kernel_is_exact_on_whole_numbers(pair, device):
    for shape, dtype in [((5, 37, 75), FP16), ((131, 3, 139), BF16), ((2, 136, 272), FP32)]:
        a, b = whole_operands(shape, pair, device)
        out = framed(nans(shape[:2], dtype, device), aligned=False)
        assert_equal(_naive_scaled_mm(a, b, out), reference.scaled_mm(a, b).to(dtype), shape)
        assert_nothing_written_around(out)


@main_pairs
def test_the_naive_kernel_has_the_same_bits_on_every_device(pair, gpu):
    a, b = operands((19, 37, 300), pair, "cpu").values()
    expected = _naive_scaled_mm(a, b, nans((19, 37), FP32, "cpu"))
    check_scaled_mm(expected, a, b, FP32)
    assert_same_bits(_naive_scaled_mm(a.to(gpu), b.to(gpu), nans((19, 37), FP32, gpu)), expected)


@pytest.mark.parametrize("scheme", [FP8_TENSOR, FP8_ROW], ids=["tensors", "rows"])
def test_pytorch_takes_the_same_parts(scheme, gpu):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch._scaled_mm needs a newer GPU")
    for m in (16, 304):
        a, b = whole_operands((m, 256, 256), (scheme, scheme), gpu)
        scales = a.scale.flatten().unsqueeze(1), b.scale.flatten().unsqueeze(0)
        theirs = torch._scaled_mm(a.data, b.data.T, *scales, out_dtype=BF16)
        assert_equal(scaled_mm(a, b), theirs, m)


def test_the_reference_applies_each_blocks_scales():
    codes = torch.tensor([[1.0, 2, 3], [4, 5, 6]]).to(E4M3)
    a = Quantized(codes, torch.tensor([[1.0, 10], [2, 20]]), Scheme(E4M3, (1, 2), FP32))
    b = Quantized(codes, torch.tensor([[3.0, 100]]), Scheme(E4M3, (2, 2), FP32))
    expected = [[9015 + 1, 18042 - 1], [36084 + 1, 72246 - 1]]
    assert reference.scaled_mm(a, b, torch.tensor([1, -1])).tolist() == expected
