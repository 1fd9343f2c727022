"""`linear` at every size and layout that picks a kernel, a tile or an edge.

A shape is (M, N, K). Tests that take `gpu` have the sizes that would be slow on a CPU.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

from checks import check_linear
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_equal,
    assert_nothing_written_around,
    assert_same_bits,
    column_major,
    framed,
    may_use_amx,
    short_name,
    spread,
)
from spotweld import linear, reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
half_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=short_name)

ROWS = [*range(1, 18), 32, 64, 65, 128, 129, 257]
GPU_ROWS = [*ROWS, 33, 192, 256, 512, 1000, 4096]
GPU_WEIGHTS = {
    "tiny": [(1, 1), (7, 7), (8, 8), (1, 4096), (4096, 1), (4096, 8), (16, 64)],
    "ragged": [(144, 144), (192, 144), (144, 192), (200, 72), (1000, 1000), (2336, 4104)],
    "unaligned": [(7, 144), (145, 192), (192, 7), (148, 260), (333, 1001), (257, 4097)],
    "long": [(32, 4096), (128, 4096), (8, 32768), (136, 16392), (512, 16384), (24, 50257)],
    "wide": [(50257, 64), (32768, 512), (16904, 136)],
    "GLM": [(512, 4096), (1536, 4096), (16384, 1536), (4096, 16384)],
    "Llama": [(6144, 4096), (28672, 4096), (4096, 14336)],
}
# Few and many rows, each with whole and ragged tiles, with and without alignment.
SHAPES = [(1, 64, 128), (5, 37, 75), (16, 72, 136), (40, 64, 128), (131, 37, 75)]
GPU_SHAPES = [(1, 512, 4096), (9, 4104, 1544), (48, 136, 8200), (300, 392, 520), (2100, 4360, 200)]


def shapes_for(device):
    return SHAPES + GPU_SHAPES * (device.type == "cuda")


def normal(shape, dtype, device):
    """x and a weight whose product has unit variance, so that activations bend it."""
    m, n, k = shape
    x, weight = torch.randn(m, k, device=device), torch.randn(n, k, device=device) / k**0.5
    return {"x": x.to(dtype), "weight": weight.to(dtype)}


def with_epilogue(shape, dtype, device):
    m, n, _ = shape
    bias, residual = (torch.randn(size, device=device).to(dtype) for size in [(n,), (m, n)])
    return normal(shape, dtype, device) | {"bias": bias, "activation": "gelu", "residual": residual}


def whole_numbers(size, dtype, device):
    return torch.randint(-4, 5, size, dtype=dtype, device=device)


def assert_exact_at_every_height(rows, n, k, dtype, device):
    """Sums of small whole numbers are exact in any order, so one lost product shows."""
    x, weight = whole_numbers((max(rows), k), dtype, device), whole_numbers((n, k), dtype, device)
    exact = reference.linear(x, weight)
    for m, out_dtype in product(rows, dict.fromkeys([dtype, FP32])):
        out = torch.full((m, n), torch.nan, dtype=out_dtype, device=device)
        assert_equal(linear(x[-m:], weight, out=out), exact[-m:].to(out_dtype), (m, n, k))


@every_dtype
def test_exact_on_whole_numbers(dtype, device):
    for n, k in [(1, 1), (7, 144), (144, 7), (33, 545)]:
        assert_exact_at_every_height(ROWS, n, k, dtype, device)
    for n, k in [(50257, 1), (3, 50257), (260, 192)]:
        assert_exact_at_every_height([1, 17], n, k, dtype, device)


@every_dtype
@pytest.mark.parametrize("weights", GPU_WEIGHTS)
def test_exact_on_whole_numbers_at_gpu_sizes(weights, dtype, gpu):
    for n, k in GPU_WEIGHTS[weights]:
        rows = [1, 16, 129] if dtype == FP32 and n * k > 2**23 else GPU_ROWS
        assert_exact_at_every_height(rows, n, k, dtype, gpu)


@every_dtype
def test_accurate(dtype, device):
    shapes = [*SHAPES, (3, 8, 16384), (20, 8, 16384)]
    if device.type == "cuda":
        weights = [(192, 144), (333, 1001), (128, 16384), (1536, 4096), (8200, 1536)]
        shapes += [(m, n, k) for m in (1, 16, 17, 64, 129, 512, 4096) for n, k in weights]
    for shape, out_dtype in product(shapes, dict.fromkeys([dtype, FP32])):
        arguments = normal(shape, dtype, device) | {"out_dtype": out_dtype}
        check_linear(linear(**arguments), **arguments)


@every_dtype
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "silu"])
def test_every_epilogue(activation, dtype, device):
    dtypes = list(dict.fromkeys([dtype, FP32]))
    for m, n, k in shapes_for(device) if device.type == "cuda" else [(3, 37, 40), (19, 37, 40)]:
        operands = normal((m, n, k), dtype, device)
        bias, residual = 2 * torch.randn(n, device=device), torch.randn(m, n, device=device)
        for terms in product([None, *map(bias.to, dtypes)], [None, *map(residual.to, dtypes)]):
            arguments = operands | {"bias": terms[0], "residual": terms[1]}
            for out_dtype in dtypes:
                options = {"activation": activation, "out_dtype": out_dtype}
                check_linear(linear(**arguments, **options), **arguments, **options)


@every_dtype
def test_no_columns_to_sum_leaves_the_epilogue(dtype, device):
    for m, n in [(1, 8), (16, 37), (17, 136), (300, 37)]:
        arguments = with_epilogue((m, n, 0), dtype, device)
        check_linear(linear(**arguments), **arguments)
        out = torch.full((m, n), torch.nan, device=device)
        assert not linear(arguments["x"], arguments["weight"], out=out).any()


def test_no_rows_of_weight(device):
    assert linear(**with_epilogue((5, 0, 64), BF16, device)).shape == (5, 0)


@every_dtype
def test_up_to_16_rows_get_the_bits_that_they_get_alone(dtype, device):
    weights = [(40, 1100), (7, 33)]
    if device.type == "cuda":
        weights += [(32, 4096), (333, 1001), (2336, 4104), (24, 50257), *GPU_WEIGHTS["GLM"]]
    for (n, k), out_dtype in product(weights, dict.fromkeys([dtype, FP32])):
        arguments = with_epilogue((16, n, k), dtype, device) | {"out_dtype": out_dtype}
        # Every row is as well aligned as every other.
        x, residual = (framed(arguments.pop(name), aligned=True) for name in ("x", "residual"))
        alone = torch.stack([linear(x[i], residual=residual[i], **arguments) for i in range(16)])
        for m in range(2, 17):
            assert_same_bits(linear(x[-m:], residual=residual[-m:], **arguments), alone[-m:])


@every_dtype
def test_a_batch_of_drafts_gets_the_bits_of_its_rows(dtype, device):
    """Its leading dimensions do not merge."""
    arguments = with_epilogue((36, 40, 1104), dtype, device)
    x, residual = (arguments.pop(name).unflatten(0, (4, 9))[:, -4:] for name in ("x", "residual"))
    expected = linear(x.contiguous(), residual=residual.contiguous(), **arguments)
    assert_same_bits(linear(x, residual=residual, **arguments, out=spread(expected * 0)), expected)


def test_the_same_call_gives_the_same_bits(device):
    for shape in shapes_for(device):
        arguments = normal(shape, BF16, device) | {"out_dtype": FP32}
        first = linear(**arguments)
        for _ in range(10):
            assert_equal(linear(**arguments), first, shape)


@every_dtype
def test_cpu_builds_and_thread_counts_agree(dtype, limit_cpu):
    for shape in [(1, 100, 1100), (11, 100, 1100), (20, 600, 150), (70, 70, 600)]:
        arguments = with_epilogue(shape, dtype, "cpu") | {"out_dtype": FP32}
        limit_cpu("avx512", 1)
        best = linear(**arguments)
        limit_cpu("baseline", 2)
        baseline = linear(**arguments)
        for backend, threads in [("avx2", 5), ("avx512", 7)]:
            limit_cpu(backend, threads)
            # AMX adds in its own order, so its result need only be the same with other threads.
            assert_same_bits(linear(**arguments), best if may_use_amx(dtype) else baseline)


@pytest.mark.parametrize("backend", ["avx2", "avx512"])
@every_dtype
def test_exact_at_the_edges_of_the_cpus_tiles_and_slices(dtype, backend, limit_cpu):
    limit_cpu(backend, 1)  # One thread gets the largest tiles.
    assert_exact_at_every_height([*range(17, 34), 600], 550, 545, dtype, "cpu")
    assert_exact_at_every_height([1, 9, 16], 81, 33000, dtype, "cpu")


@every_dtype
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_nothing_around_an_operand_is_read_or_written(aligned, dtype, device):
    for shape, out_dtype in product(shapes_for(device), dict.fromkeys([dtype, FP32])):
        arguments = with_epilogue(shape, dtype, device) | {"out_dtype": out_dtype}
        moved = {k: framed(v, aligned) for k, v in arguments.items() if torch.is_tensor(v)}
        out = framed(torch.full(shape[:2], torch.nan, dtype=out_dtype, device=device), aligned)
        check_linear(linear(**arguments | moved, out=out), **arguments)
        assert_nothing_written_around(out)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_each_operand_in_turn_in_another_layout(layout, device):
    for shape in shapes_for(device):
        arguments = with_epilogue(shape, BF16, device)
        for name in ("x", "weight", "bias", "residual"):
            check_linear(linear(**arguments | {name: layout(arguments[name])}), **arguments)
        for out_dtype in (BF16, FP32):
            out = layout(torch.full(shape[:2], torch.nan, dtype=out_dtype, device=device))
            check_linear(linear(**arguments, out=out), **arguments, out_dtype=out_dtype)
            assert_nothing_written_around(out)


@every_dtype
def test_transposed_operands(dtype, device):
    for shape in shapes_for(device):
        arguments = normal(shape, dtype, device)
        x, weight = map(column_major, arguments.values())
        check_linear(linear(arguments["x"], weight), **arguments)
        check_linear(linear(x, weight), **arguments)


def test_rows_that_share_memory(device):
    for m, n, k in shapes_for(device):
        arguments = with_epilogue((m, n, k), BF16, device)
        x, weight, residual = (arguments[name] for name in ("x", "weight", "residual"))
        for change in [
            {"x": x[:1].expand(m, k)},
            {"x": x.as_strided((m, k), (8, 1))},
            {"weight": weight[:1].expand(n, k)},
            {"residual": residual[0]},
        ]:
            check_linear(linear(**arguments | change), **arguments | change)


@pytest.mark.parametrize("leading", [(2, 3), (3, 20), (20, 3), (2, 2, 17, 2)], ids=str)
def test_leading_dimensions_that_do_not_merge(leading, device):
    weight = normal((1, 40, 72), BF16, device)["weight"]
    x, residual = (torch.randn(*leading, width, device=device).to(BF16) for width in (72, 40))
    for arguments in [
        {"x": framed(x, aligned=True), "residual": residual},
        {"x": x.transpose(0, 1).contiguous().transpose(0, 1)},
        {"x": x, "residual": residual[:1]},
        {"x": x, "residual": residual[..., :1, :]},
    ]:
        check_linear(linear(weight=weight, **arguments), weight=weight, **arguments)
    check_linear(linear(x, weight, out=spread(residual)), x, weight)


@every_dtype
def test_out_may_be_the_residual(dtype, device):
    for shape, out_dtype in product(shapes_for(device), dict.fromkeys([dtype, FP32])):
        arguments = with_epilogue(shape, dtype, device)
        residual = arguments.pop("residual").to(out_dtype)
        expected = linear(**arguments, residual=residual, out_dtype=out_dtype)
        assert_equal(linear(**arguments, residual=residual, out=residual), expected, shape)


@pytest.mark.parametrize("name", ["x", "weight", "residual", "out"])
@pytest.mark.parametrize(("rows", "stride"), [(3, 2**30), (33, 2**26)])
def test_offsets_past_32_bits(name, rows, stride, device):
    buffer = torch.empty(2**31 + 136, dtype=FP16, device=device)  # Only the rows get backed.
    for other in [8, 136] if name == "weight" else [136]:
        m, n = (other, rows) if name == "weight" else (rows, other)
        arguments = with_epilogue((m, n, 136), FP16, device)
        tensor = arguments.get(name, torch.full((m, n), torch.nan))
        far_apart = buffer.as_strided(tensor.shape, (stride, 1)).copy_(tensor)
        check_linear(linear(**arguments | {name: far_apart}), **arguments)


@half_dtypes
def test_nan_and_infinity_stay_in_their_row_or_column(dtype, device):
    for m, n, k in shapes_for(device):
        x, weight = whole_numbers((m, k), dtype, device), whole_numbers((n, k), dtype, device)
        x[-1, -1], weight[0, 0], weight[-1, -1] = torch.inf, torch.nan, -torch.inf
        expected = reference.linear(x, weight).to(dtype)
        torch.testing.assert_close(linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [1, 17])
def test_only_the_result_has_to_fit_in_float16(m, device):
    x = torch.full((m, 256), 256, dtype=FP16, device=device)
    weight = torch.full((8, 256), 256, dtype=FP16, device=device)
    weight[0, 128:] = -256
    bias = torch.tensor([0, 3 - 2**24, 0, 0, 0, 0, 0, 0], dtype=FP32, device=device)
    assert linear(x, weight, bias).tolist() == [[0, 3, *[torch.inf] * 6]] * m


@pytest.mark.parametrize("m", [1, 4])
def test_a_slice_at_the_end_of_wide_rows(m, device):
    arguments = normal((m, 256, 128), BF16, device)
    wide = torch.full((m, 6288), torch.nan, dtype=BF16, device=device)
    x = wide[:, 6144 : 6144 + 128].copy_(arguments["x"])
    for out_dtype in (BF16, FP32):
        result = linear(x, arguments["weight"], out_dtype=out_dtype)
        assert_same_bits(result, linear(**arguments, out_dtype=out_dtype))
        check_linear(result, **arguments, out_dtype=out_dtype)


def test_a_stream_that_saturates_memory_changes_no_bit(gpu):
    shapes = [(1, 512, 4096), (16, 1536, 4096), (8, 32, 4096), (4, 4096, 1536), (64, 128, 8192)]
    calls = [normal(shape, BF16, gpu) | {"out_dtype": FP32} for shape in shapes]
    quiet = [linear(**arguments) for arguments in calls]
    traffic, other = torch.zeros(2**27, device=gpu), torch.cuda.Stream()
    torch.cuda.synchronize()
    results = []
    for _ in range(250):
        with torch.cuda.stream(other):
            traffic.add_(1)  # A gigabyte, which outlasts the launches of a round.
        results.append([linear(**arguments) for arguments in calls])
    torch.cuda.synchronize()
    for shape, expected, runs in zip(shapes, quiet, zip(*results, strict=True), strict=True):
        assert_equal(torch.stack(runs), expected.expand(len(runs), -1, -1), shape)


@pytest.mark.parametrize("m", [1, 16, 64, 1024])
@pytest.mark.parametrize("graphed", [False, True], ids=["queued", "graph"])
def test_each_launch_sees_the_operands_that_the_last_one_wrote(m, graphed, gpu):
    x, weight = normal((m, 1024, 1024), BF16, gpu).values()
    mixer = normal((1, 1024, 1024), BF16, gpu)["weight"]

    def chain(between):
        y, w = x, weight
        for _ in range(4):
            w = linear(w, mixer)
            between()
            y = linear(y, w)
            between()
            y = linear(y, w, y[0], activation="silu", residual=y)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(lambda: None)
        graph.replay()
        graph.replay()
    else:
        torch.cuda._sleep(20_000_000)  # So that the launches queue up, back to back.
        result = chain(lambda: None)
    assert_equal(result, expected, m)


def test_the_first_call_of_a_thread(device):
    """With `out`, nothing else gives the thread a CUDA context."""
    for shape in shapes_for(device):
        arguments = normal(shape, BF16, device)
        out = torch.full(shape[:2], torch.nan, dtype=BF16, device=device)
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(linear, **arguments, out=out).result()
        check_linear(out, **arguments)


def test_the_reference_is_pytorchs_formula():
    x, weight, bias, _, residual = with_epilogue((3, 5, 7), torch.float64, "cpu").values()
    functional = torch.nn.functional
    z = functional.linear(x, weight, bias)
    expected = {None: z, "gelu": functional.gelu(z), "silu": functional.silu(z)}
    for name, y in (expected | {"gelu_tanh": functional.gelu(z, approximate="tanh")}).items():
        actual = reference.linear(x, weight, bias, activation=name, residual=residual)
        torch.testing.assert_close(actual, y + residual)


def zeros(*size, dtype=BF16):
    return torch.zeros(size, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": zeros(4, 9)}, r"weight shape must be \[N, 8\] for x of .*, got \[4, 9\]"),
        ({"weight": zeros(8)}, r"weight shape must be \[N, 8\] for x of .*, got \[8\]"),
        ({"weight": zeros(4, 8, dtype=FP32)}, "weight dtype must be bfloat16, got float32"),
        ({"weight": None}, "weight must be a tensor, got NoneType"),
        ({"x": zeros()}, "x rank must be at least 1, got 0"),
        ({"bias": zeros(8)}, r"bias shape must be \[4\], got \[8\]"),
        ({"residual": zeros(2, 1)}, r"residual shape must be \[2, 4\] or .*, got \[2, 1\]"),
        ({"activation": "relu"}, "activation must be None, .*, got 'relu'"),
        ({"out_dtype": FP16}, "out.dtype must be .*, got .*float16"),
        ({"out_dtype": "float32"}, "out.dtype must be .*float32"),
    ],
)
@pytest.mark.parametrize("with_out", [False, True])
def test_bad_arguments(change, message, with_out, default_device):
    arguments = {"x": zeros(2, 8), "weight": zeros(4, 8), "out": zeros(2, 4) if with_out else None}
    moved = {
        name: value.to(default_device) if torch.is_tensor(value) else value
        for name, value in (arguments | change).items()
    }
    with pytest.raises(ValueError, match=f"^linear: {message}"):
        linear(**moved)


@pytest.mark.parametrize("name", ["x", "weight"])
def test_out_may_not_be_a_factor(name, default_device):
    arguments = normal((8, 8, 8), BF16, default_device)
    with pytest.raises(ValueError, match=f"out memory must be apart from {name}"):
        linear(**arguments, out=arguments[name])
