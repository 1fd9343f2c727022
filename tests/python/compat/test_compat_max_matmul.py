"""MAX's scaled matmuls, against its block rule written out in FP64."""

from itertools import pairwise

import pytest
import torch

from helpers import DTYPES, FP32_ROUNDOFF, assert_rounded_once, assert_same_bits, short_name
from spotweld import Quantized, grouped_scaled_mm
from spotweld._core import native
from spotweld.compat import max as mx
from spotweld.quant import FP8_BLOCK, FP8_GROUP

E4M3, FP32 = torch.float8_e4m3fn, torch.float32
BLOCKS = (1, 128, 128)
FAST, NAIVE = mx.blockwise_scaled_fp8_with_epilogue, mx.naive_blockwise_scaled_fp8_matmul
GROUPED = mx.naive_blockwise_scaled_fp8_grouped_matmul
# Groups that are empty and unaligned, ids that repeat or ask for zeros, and rows in no group.
ROWS, OFFSETS, IDS = 45, [2, 9, 9, 30, 33, 41], [2, 1, 0, -1, 2]

both_ways = pytest.mark.parametrize("transpose_b", [True, False], ids=["NK", "KN"])
blockwise = pytest.mark.parametrize(
    "function", [FAST, NAIVE, mx.naive_blockwise_scaled_fp8_matmul_kernel], ids=lambda f: f.__name__
)


def operands(shape, granularity, device, experts=(), code=E4M3, scale_dtype=FP32):
    """a, b and their scales, as for `transpose_b`."""
    m, n, k = shape
    down, across, deep = (-(-size // g) for size, g in zip(shape, granularity, strict=True))
    codes = [torch.randn(size).to(code) for size in [(m, k), (*experts, n, k)]]
    scales = [torch.rand(size) + 0.1 for size in [(deep, down), (*experts, across, deep)]]
    return [t.to(device) for t in (*codes, *(scale.to(scale_dtype) for scale in scales))]


def laid_out(transpose_b, a, b, a_scales, b_scales):
    if not transpose_b:
        b, b_scales = b.mT.contiguous(), b_scales.mT.contiguous()
    return a, b, a_scales, b_scales


def blank(m, n, device, dtype=FP32):
    return torch.full((m, n), torch.nan, dtype=dtype, device=device)


def routing(device, dtype=torch.uint32):
    offsets, ids = torch.tensor(OFFSETS, dtype=dtype), torch.tensor(IDS, dtype=torch.int32)
    return offsets.to(device), ids.to(device)


def product(granularity, a, b, a_scales, b_scales):
    """The exact product, and that of the magnitudes."""
    m, n, k = (
        torch.arange(size, device=a.device) // g
        for size, g in zip((len(a), *b.shape), granularity, strict=True)
    )
    x, weight = a.double() * a_scales.double().T[m][:, k], b.double() * b_scales.double()[n][:, k]
    return x @ weight.T, x.abs() @ weight.abs().T


def relative_error(function, a):
    """As in check_linear, but that Hopper's FP8 tensor cores keep about 14 bits."""
    fast = function in (FAST, mx.matmul_dynamic_scaled_fp8, grouped_scaled_mm)
    if fast and a.is_cuda and native.export("cuda_backend")(0) == "tuned":
        return 2.0**-10
    return FP32_ROUNDOFF * (16 + 2 * a.shape[1] ** 0.5)


def assert_product(function, c, granularity, tensors):
    exact, magnitude = product(granularity, *tensors)
    assert_rounded_once(c, exact, relative_error(function, tensors[0]) * magnitude)


def assert_grouped_product(function, c, granularity, tensors):
    a, b, a_scales, b_scales = tensors
    assert c[: OFFSETS[0]].isnan().all()
    assert c[OFFSETS[-1] :].isnan().all()
    for (start, end), expert in zip(pairwise(OFFSETS), IDS, strict=True):
        exact, magnitude = (
            part[start:end] * (expert != -1)
            for part in product(granularity, a, b[expert], a_scales, b_scales[expert])
        )
        assert_rounded_once(c[start:end], exact, relative_error(function, a) * magnitude)


def test_every_name_of_the_module_is_here():
    assert len(set(mx.__all__)) == 13
    assert all(callable(getattr(mx, name)) for name in mx.__all__)


@both_ways
@pytest.mark.parametrize("code", [E4M3, torch.float8_e4m3fnuz], ids=short_name)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_dynamic_scaled(dtype, code, transpose_b, device):
    shape = m, n, k = 21, 192, 272
    for names, sizes, granularity in [
        (("tensor", "tensor"), (-1, -1, -1), shape),
        (("colwise", "rowwise"), (-1, -1, -1), (1, 1, k)),
        (("block", "block"), BLOCKS, BLOCKS),
    ]:
        tensors = operands(shape, granularity, device, code=code, scale_dtype=dtype)
        c = blank(m, n, device, dtype)
        function = mx.matmul_dynamic_scaled_fp8
        function(c, *laid_out(transpose_b, *tensors), *names, *sizes, transpose_b)
        assert_product(function, c, granularity, tensors)


@pytest.mark.parametrize("rows", [0, 5])
def test_takes_what_the_quantizers_write(rows, device):
    _, b, _, b_scales = operands((rows, 24, 256), (1, 24, 256), device)
    x, c = torch.randn(rows, 256, device=device), blank(rows, 24, device)
    a, a_scales = torch.empty_like(x, dtype=E4M3), x.new_empty(2, rows)
    mx.quantize_tensor_dynamic_scaled_fp8(x, 128, a, a_scales)
    function = mx.matmul_dynamic_scaled_fp8
    function(c, a, b, a_scales, b_scales, "tensor", "tensor", transpose_b=True)
    assert_product(function, c, (1, 24, 256), (a, b, a_scales, b_scales))

    mx.quantize_dynamic_scaled_fp8(x, 128, a, a_scales)
    tensors = (a, b, a_scales, b_scales.expand(1, 2))
    FAST(c, *tensors, BLOCKS, transpose_b=True)
    assert_product(FAST, c, BLOCKS, tensors)


@blockwise
@both_ways
def test_blockwise(function, transpose_b, device):
    for shape, granularity, scale_dtype in [
        ((5, 192, 272), BLOCKS, FP32),
        ((40, 192, 272), (1, 64, 128), torch.bfloat16),
        ((19, 37, 75), (4, 5, 6), torch.float16),
        ((19, 8, 96), (1, 1, 32), torch.float8_e8m0fnu),
        ((0, 8, 128), BLOCKS, FP32),
        ((3, 0, 128), BLOCKS, FP32),
        ((3, 8, 0), BLOCKS, FP32),  # Zeros are written.
    ]:
        tensors = operands(shape, granularity, device, scale_dtype=scale_dtype)
        c = blank(*shape[:2], device)
        function(c, *laid_out(transpose_b, *tensors), granularity, transpose_b)
        assert_product(function, c, granularity, tensors)


@both_ways
def test_a_granularity_is_inferred_only_where_it_is_plain(transpose_b, default_device):
    for shape, granularity in [((5, 192, 256), (1, 64, 128)), ((5, 37, 75), (1, 128, 128))]:
        tensors, c = operands(shape, granularity, default_device), blank(*shape[:2], default_device)
        NAIVE(c, *laid_out(transpose_b, *tensors), transpose_b=transpose_b)
        assert_product(NAIVE, c, granularity, tensors)
    for shape, found in [((5, 192, 256), "N = 192"), ((5, 128, 129), "K = 129")]:
        tensors, c = operands(shape, BLOCKS, default_device), blank(*shape[:2], default_device)
        with pytest.raises(
            ValueError, match=f"granularity_mnk must be given.* 2 scales for {found}"
        ):
            NAIVE(c, *laid_out(transpose_b, *tensors), transpose_b=transpose_b)


@both_ways
@pytest.mark.parametrize("offset_dtype", [torch.uint32, torch.int64], ids=short_name)
def test_grouped(offset_dtype, transpose_b, device):
    offsets, ids = routing(device, offset_dtype)
    for shape, granularity, given in [
        ((ROWS, 192, 272), BLOCKS, BLOCKS),
        ((ROWS, 37, 75), (4, 5, 6), (4, 5, 6)),
        ((ROWS, 24, 40), (1, 24, 40), None),  # One scale for each expert.
    ]:
        tensors = operands(shape, granularity, device, experts=(3,))
        a, b, *scales = laid_out(transpose_b, *tensors)
        c, by_kernel = blank(*shape[:2], device), blank(*shape[:2], device)
        # A bound on the rows that is too small drops none.
        GROUPED(c, a, b, *scales, offsets, ids, 1, len(IDS), given, transpose_b)
        assert_grouped_product(GROUPED, c, granularity, tensors)
        kernel = mx.naive_blockwise_scaled_fp8_grouped_matmul_kernel
        kernel(by_kernel, a, b, offsets, ids, *scales, given, transpose_b)
        assert_same_bits(by_kernel, c)


@pytest.mark.parametrize("groups", [0, 3])
def test_only_the_active_groups_are_read(groups, default_device):
    tensors = operands((ROWS, 8, 128), BLOCKS, default_device, experts=(3,))
    c, expected = blank(ROWS, 8, default_device), blank(ROWS, 8, default_device)
    GROUPED(c, *tensors, *routing(default_device), ROWS, groups)
    GROUPED(expected, *tensors, *routing(default_device), ROWS, len(IDS))
    expected[OFFSETS[groups] :] = torch.nan
    assert_same_bits(c, expected)


def assert_checked_by_naive(function, fast, naive, magnitude, a):
    error = (relative_error(function, a) + relative_error(NAIVE, a)) * magnitude.double()
    assert_rounded_once(fast, naive.double(), error)


def magnitudes(a, b, *scales):
    return [codes.float().abs().to(E4M3) for codes in (a, b)] + list(scales)


def test_the_naive_kernel_checks_the_fast_ones(device):
    shapes = [(3, 192, 272), (70, 136, 272)]
    if device.type == "cuda":
        shapes += [(16, 2112, 7168), (64, 2112, 7168), (1000, 1160, 2064)]
    for shape in shapes:
        tensors = operands(shape, BLOCKS, device)
        fast, naive, magnitude = (blank(*shape[:2], device) for _ in range(3))
        FAST(fast, *tensors, BLOCKS, True)
        NAIVE(naive, *tensors, BLOCKS, True)
        NAIVE(magnitude, *magnitudes(*tensors), BLOCKS, True)
        assert_checked_by_naive(FAST, fast, naive, magnitude, tensors[0])


def test_the_naive_grouped_kernel_checks_the_fast_one(device):
    stretch, n, k = (23, 1160, 2064) if device.type == "cuda" else (1, 136, 272)
    offsets, ids = routing(device, torch.int32)
    offsets, rows = offsets * stretch, ROWS * stretch
    a, b, a_scales, b_scales = tensors = operands((rows, n, k), BLOCKS, device, experts=(3,))
    fast, naive, magnitude = (torch.zeros(rows, n, device=device) for _ in range(3))
    x, weights = Quantized(a, a_scales.T, FP8_GROUP), Quantized(b, b_scales, FP8_BLOCK)
    grouped_scaled_mm(x, weights, offsets, ids, out_dtype=FP32, out=fast)
    GROUPED(naive, *tensors, offsets, ids, rows, len(IDS), BLOCKS)
    GROUPED(magnitude, *magnitudes(*tensors), offsets, ids, rows, len(IDS), BLOCKS)
    assert_checked_by_naive(grouped_scaled_mm, fast, naive, magnitude, a)


def shift(rows, columns, values):
    return values.float() + (8 * rows - columns)


def shifted(plain):
    rows, columns = (torch.arange(size, device=plain.device) for size in plain.shape)
    return shift(rows[:, None], columns, plain).to(plain.dtype)


@blockwise
def test_the_epilogue_gets_the_rounded_product(function, default_device):
    tensors = operands((5, 24, 128), BLOCKS, default_device)
    plain, c = (blank(5, 24, default_device, torch.bfloat16) for _ in range(2))
    function(plain, *tensors, BLOCKS, True)
    function(c, *tensors, BLOCKS, True, shift)
    assert_same_bits(c, shifted(plain))

    transposed = blank(24, 5, default_device, torch.bfloat16)

    def store_elsewhere(rows, columns, values):
        transposed[columns, rows] = values

    function(c, *tensors, BLOCKS, True, store_elsewhere)
    assert_same_bits((c, transposed.T), (plain, plain))


@pytest.mark.parametrize(
    "epilogue",
    [shift, lambda m, n, values: values.copy_(shift(m, n, values))],
    ids=["new", "in place"],
)
def test_the_grouped_epilogue_leaves_rows_in_no_group(epilogue, default_device):
    tensors = operands((ROWS, 24, 128), BLOCKS, default_device, experts=(3,))
    expected, c = torch.ones(2, ROWS, 24, dtype=torch.bfloat16, device=default_device)
    arguments = (*tensors, *routing(default_device), ROWS, len(IDS))
    GROUPED(expected, *arguments)
    grouped = slice(OFFSETS[0], OFFSETS[-1])
    expected[grouped] = shifted(expected)[grouped]
    GROUPED(c, *arguments, elementwise_lambda_fn=epilogue)
    assert_same_bits(c, expected)


def test_compiles(default_device):
    def steps(a, b, a_scales, b_scales, offsets, ids):
        outs = [a_scales.new_zeros(ROWS, 24) for _ in range(3)]
        dense = (a, b[0], a_scales, b_scales[0])
        mx.matmul_dynamic_scaled_fp8(outs[0], *dense, "tensor", "tensor", transpose_b=True)
        FAST(outs[1], *dense, BLOCKS, True, shift)
        GROUPED(outs[2], a, b, a_scales, b_scales, offsets, ids, ROWS, len(IDS), None, True, shift)
        return outs

    tensors = operands((ROWS, 24, 256), BLOCKS, default_device, experts=(3,))
    arguments = (*tensors, *routing(default_device))
    assert_same_bits(torch.compile(steps, fullgraph=True)(*arguments), steps(*arguments))


C, (A, B, SA, SB) = torch.ones(5, 24), operands((5, 24, 256), BLOCKS, "cpu")
EXPERTS, (STARTS, EXPERT_IDS) = (C, A, B[None], SA, SB[None]), routing("cpu")


def dynamic(*arguments):
    mx.matmul_dynamic_scaled_fp8(C, A, B, *arguments, transpose_b=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dynamic(SA, SB, "tensor", "rowwise"), r"got \('tensor', 'rowwise'\)"),
        (lambda: dynamic(SA, SB, "block", "block"), "must be three integers of at least 1"),
        (lambda: dynamic(SA, SB, "colwise", "rowwise"), r"a_scales shape must be \[1, 5\]"),
        (lambda: dynamic(SA[:1], SB, "colwise", "rowwise"), r"b_scales shape must be \[24, 1\]"),
        (lambda: dynamic(SA[:0], SB, "tensor", "tensor"), "a_scales must hold a scale"),
        (lambda: FAST(C, A, B, SA, SB, BLOCKS), r"\[256, N\].*transpose_b=False, got \[24, 256\]"),
        (lambda: FAST(C, A, B.T, SA, SB, BLOCKS), r"b_scales shape must be \[2, 1\]"),
        (lambda: FAST(C, A, B, SA.T, SB, BLOCKS, True), r"a_scales shape must be \[2, 5\]"),
        (lambda: FAST(C.T, A, B, SA, SB, BLOCKS, True), r"c shape must be \[5, 24\]"),
        (lambda: FAST(C.int(), A, B, SA, SB, BLOCKS, True), "c dtype must be"),
        (lambda: FAST(None, A, B, SA, SB, BLOCKS, True), "c must be a tensor"),
        (lambda: FAST(C, A.half(), B, SA, SB, BLOCKS, True), "a dtype must be float8_e4m3fn, "),
        (lambda: FAST(C, A, B[None], SA, SB, BLOCKS, True), "b rank must be 2"),
        (lambda: FAST(C, A, B, SA, SB.to("meta"), BLOCKS, True), "b_scales device must be cpu"),
        (lambda: FAST(C, A, B, SA, SB, (128, 128), True), "must be three integers"),
        (lambda: FAST(C, A, B, SA, SB, BLOCKS, True, "gelu"), "lambda_fn must be callable"),
        (lambda: FAST(C, A, B, SA, SB, BLOCKS, True, lambda m, n, _: m), r"of shape \[5, 24\]"),
        (lambda: GROUPED(C, A, B, SA, SB, STARTS, EXPERT_IDS, 5, 1), "b rank must be 3"),
        (lambda: GROUPED(*EXPERTS, STARTS, EXPERT_IDS, 5, 6), "num_active_experts must be from"),
        (lambda: GROUPED(*EXPERTS, STARTS[:2], EXPERT_IDS, 5, 2), "length must be at least 3"),
        (lambda: GROUPED(*EXPERTS, STARTS.float(), EXPERT_IDS, 5, 1), "a_offsets dtype must be"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=rf"^\w+_scaled_fp8\w*: .*{message}"):
        call()
