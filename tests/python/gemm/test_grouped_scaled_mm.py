"""`grouped_scaled_mm` under every kind of routing, good and bad.

test_promises_pytorch.py has the promises about PyTorch.
"""

from functools import partial
from itertools import accumulate, product

import pytest
import torch

from checks import check_grouped_scaled_mm
from factors import (
    BF16,
    BLOCKS,
    FP32,
    every_pair,
    far_apart,
    main_pairs,
    nans,
    normal,
    usual_pairs,
    whole_numbers,
    with_parts,
)
from helpers import (
    DTYPES,
    LAYOUTS,
    assert_equal,
    assert_nothing_written_around,
    framed,
    raises_fault,
    raw,
    spread,
)
from spotweld import FP8_BLOCK, FP8_GROUP, MXFP8, grouped_scaled_mm, reference
from spotweld.gemm import _naive_grouped_scaled_mm

both_kernels = pytest.mark.parametrize(
    "multiply", [grouped_scaled_mm, _naive_grouped_scaled_mm], ids=["fast", "naive"]
)
UNEVEN = [3, 0, 130, 1, 0, 17, 9]


def routing(offsets, ids, device, dtype=torch.int32):
    lists = {"offsets": offsets, "expert_ids": ids}
    return {name: torch.tensor(v, dtype=dtype, device=device) for name, v in lists.items()}


def problem(sizes, weight, pair, device, ids=None, make=whole_numbers):
    """Groups of those sizes for a weight of shape (E, N, K). The ids are random unless given."""
    if ids is None:
        ids = torch.randint(-1, weight[0], (len(sizes),)).tolist()
    a, b = make((sum(sizes), weight[-1]), pair[0], device), make(weight, pair[1], device)
    return {"a": a, "b": b} | routing([0, *accumulate(sizes)], ids, device)


def blank_output(arguments, dtype=FP32):
    a, b = arguments["a"], arguments["b"]
    return nans((a.shape[0], b.shape[1]), dtype, a.device)


def exact_in_blank(**arguments):
    """What a `blank_output` is to hold, whose rows in no group are left alone."""
    exact, offsets = reference.grouped_scaled_mm(**arguments), arguments["offsets"]
    exact[: offsets[0]] = exact[offsets[-1] :] = torch.nan
    return exact


def assert_matches(actual, exact):
    """Rows in no group are NaN in both."""
    torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_exact(arguments, dtypes=(FP32,), multiply=grouped_scaled_mm):
    exact = exact_in_blank(**arguments)
    for dtype in dtypes:
        assert_matches(multiply(**arguments, out=blank_output(arguments, dtype)), exact)


@every_pair
def test_exact_on_whole_numbers(pair, device):
    weights = [(3, 136, 144), (3, 37, 75)] + [(3, 576, 1040)] * (device.type == "cuda")
    for weight in weights:
        assert_exact(problem(UNEVEN, weight, pair, device, [2, 1, 1, 0, -1, -1, 2]), DTYPES)


@every_pair
def test_the_naive_kernel_is_exact_on_whole_numbers(pair, device):
    arguments = problem([3, 0, 4, 2], (3, 131, 139), pair, device, [2, 0, -1, 1])
    assert_exact(arguments, [BF16], _naive_grouped_scaled_mm)


@main_pairs
def test_accurate_and_the_same_from_run_to_run(pair, device):
    weight = (4, 1032, 4096) if device.type == "cuda" else (4, 40, 300)
    arguments = problem(UNEVEN, weight, pair, device, [3, 0, 1, 2, 2, -1, 0], normal)
    first = grouped_scaled_mm(**arguments, out_dtype=FP32)
    check_grouped_scaled_mm(first, **arguments, out_dtype=FP32)
    for _ in range(3):
        assert_equal(grouped_scaled_mm(**arguments, out_dtype=FP32), first, "a later run")


@both_kernels
def test_skipped_rows_are_zeros_whatever_they_hold(multiply, device):
    arguments = problem([128, 128, 0, 3], (2, 144, 144), BLOCKS, device, [1, -1, 0, 0])
    raw(arguments["a"].data)[128:256] = 0x7F
    arguments["a"].scale[128:256] = torch.nan
    y = multiply(**arguments, out=blank_output(arguments, BF16))
    assert not y[128:256].any()
    assert_equal(y, reference.grouped_scaled_mm(**arguments).to(BF16), "all rows")


@both_kernels
@pytest.mark.parametrize("offsets", [[5, 5, 8, 139], [0, 0, 0, 0], [150, 150, 150, 150]], ids=str)
def test_rows_in_no_group_are_left_alone(offsets, multiply, device):
    arguments = problem([150], (2, 40, 144), BLOCKS, device) | routing(offsets, [0, -1, 1], device)
    out = multiply(**arguments, out=blank_output(arguments).fill_(7))
    assert_matches(out, exact_in_blank(**arguments).nan_to_num(7))


@usual_pairs
def test_nan_stays_in_its_row_or_with_its_expert(pair, device):
    arguments = problem([5, 70, 3, 60], (3, 136, 144), pair, device, [0, 1, 0, 2])
    raw(arguments["a"].data)[5, 0] = raw(arguments["a"].data)[77, -1] = 0x7F
    raw(arguments["b"].data)[2, 0, 0] = 0x7F
    assert_exact(arguments)


@usual_pairs
@pytest.mark.parametrize("groups", [1, 31, 32, 33, 129, 300])
def test_many_groups(groups, pair, device):
    for most in [3, 200] if device.type == "cuda" else [3]:
        sizes = torch.randint(most, (groups,)) * (torch.rand(groups) < 0.7)
        sizes[-1] += 1
        assert_exact(problem(sizes.tolist(), (5, 136, 144), pair, device), [BF16])


@pytest.mark.parametrize(
    ("sizes", "weight"),
    [
        ([1024] * 4, (4, 4096, 7168)),
        ([1000, 1, 2077, 513], (4, 7168, 2048)),
        ([7 * group % 129 for group in range(32)], (32, 1024, 2048)),
        ([group % 3 for group in range(256)], (256, 512, 512)),
    ],
    ids=["even", "uneven", "batch", "decode"],
)
def test_exact_at_the_shapes_of_models(sizes, weight, gpu):
    ids = torch.randperm(weight[0]).tolist()
    assert_exact(problem(sizes, weight, BLOCKS, gpu, ids), [BF16])


@main_pairs
@pytest.mark.parametrize(
    ("sizes", "weight"),
    [([], (2, 8, 16)), ([0, 0], (2, 8, 16)), ([3], (2, 0, 16)), ([3, 20], (2, 8, 0))],
    ids=["no groups", "no rows", "no columns", "no K"],
)
def test_empty_extents(sizes, weight, pair, device):
    assert_exact(problem(sizes, weight, pair, device, [1] * len(sizes)))


def test_no_groups_and_no_experts(device):
    arguments = problem([20], (0, 16, 128), BLOCKS, device, [-1])
    assert not grouped_scaled_mm(**arguments, out=blank_output(arguments)).any()
    nothing = arguments | routing([0], [], device)
    assert grouped_scaled_mm(**nothing, out=blank_output(arguments)).isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_each_operand_in_turn_in_another_layout(layout, device):
    arguments = problem([3, 40, 9], (3, 136, 144), BLOCKS, device, [2, 0, 1])
    for name, part in product("ab", ["data", "scale"]):
        assert_exact(arguments | {name: with_parts(arguments[name], **{part: layout})})
    out = grouped_scaled_mm(**arguments, out=layout(blank_output(arguments, BF16)))
    assert_matches(out, exact_in_blank(**arguments))
    assert_nothing_written_around(out)


@main_pairs
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_nothing_around_an_operand_is_read_or_written(aligned, pair, device):
    frame = partial(framed, aligned=aligned)
    arguments = problem([3, 40, 9], (3, 40, 160), pair, device, [2, -1, 0])
    moved = {name: with_parts(arguments[name], frame, frame) for name in "ab"}
    out = grouped_scaled_mm(**arguments | moved, out=frame(blank_output(arguments, BF16)))
    assert_matches(out, exact_in_blank(**arguments))
    assert_nothing_written_around(out)


def test_experts_that_share_memory(device):
    arguments = problem([3, 40, 9], (3, 136, 144), BLOCKS, device, [2, 0, 1])
    shared = with_parts(arguments["b"], lambda data: data[:1].expand(data.shape))
    assert_exact(arguments | {"b": shared})


def test_routing_of_either_dtype_and_any_stride(device):
    arguments = problem(UNEVEN, (3, 40, 144), BLOCKS, device)
    for name in ("offsets", "expert_ids"):
        assert_exact(arguments | {name: arguments[name].long()})
        assert_exact(arguments | {name: spread(arguments[name])})


@usual_pairs
def test_offsets_past_32_bits(pair, gpu):
    arguments = problem([20, 4, 9], (3, 136, 144), pair, gpu, [0, 1, 2])
    rows, experts = (partial(far_apart, stride_bytes=stride) for stride in (2**27, 2**31))
    for part in ("data", "scale"):
        assert_exact(arguments | {"a": with_parts(arguments["a"], **{part: rows})})
        assert_exact(arguments | {"b": with_parts(arguments["b"], **{part: experts})})
    out = grouped_scaled_mm(**arguments, out=rows(blank_output(arguments)))
    assert_matches(out, exact_in_blank(**arguments))


@usual_pairs
def test_a_cuda_graph_replays_with_new_routing(pair, gpu):
    arguments = problem([100] * 6, (4, 264, 256), pair, gpu)
    out, graph = blank_output(arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        grouped_scaled_mm(**arguments, out=out)
    for offsets, ids in [
        ([0, 600, 600, 600, 600, 600, 600], [3, 0, 0, 0, 0, 0]),
        ([0, 1, 2, 3, 4, 5, 600], [0, 1, -1, 2, 3, 1]),
        ([7, 7, 136, 265, 265, 394, 523], [2, 2, 2, 1, 0, -1]),
        ([0] * 7, [0] * 6),
    ]:
        for name, values in routing(offsets, ids, gpu).items():
            arguments[name].copy_(values)
        out.fill_(torch.nan)
        graph.replay()
        assert_matches(out, exact_in_blank(**arguments))


@main_pairs
@pytest.mark.parametrize("offsets", [[7, 136, 136, 265], [0, 1], [300, 300], [0], [300]], ids=str)
def test_rows_in_no_group_are_zeros_in_a_new_output(offsets, pair, device, monkeypatch):
    for n, dtype in [(136, BF16), (37, FP32)]:
        arguments = problem([300], (3, n, 256), pair, device)
        arguments |= routing(offsets, [2, 0, 1][: len(offsets) - 1], device)
        with monkeypatch.context() as patch:  # New memory is often zeros already.
            patch.setattr(torch.Tensor, "new_empty", lambda x, n, dtype: nans(n, dtype, x.device))
            y = grouped_scaled_mm(**arguments, out_dtype=dtype)
        assert_equal(y, reference.grouped_scaled_mm(**arguments).to(dtype), "all rows")


BAD_ROUTING = [
    ([-1, 10, 40], [0, 1], "offsets must be from 0 to 40, got -1"),
    ([0, 10, 41], [0, 1], "offsets must be from 0 to 40, got 41"),
    ([0, 10, 2**32 + 20], [0, 1], "offsets must be from 0 to 40, got 4294967316"),
    ([0, 30, 10], [0, 1], "offsets must be in order, got 10 after 30"),
    ([0, 10, 40], [0, 2], "expert_ids must be at least -1 and below 2, got 2"),
    ([0, 10, 40], [-2, 1], "expert_ids must be at least -1 and below 2, got -2"),
    ([0, 10, 40], [2**32, 1], "expert_ids must be at least -1 and below 2, got 4294967296"),
]


@both_kernels
@pytest.mark.parametrize(
    ("offsets", "ids", "message"),
    [
        *BAD_ROUTING,
        ([41], [], "offsets must be from 0 to 40, got 41"),
        ([0] * 5001, [0] * 4999 + [2], "expert_ids must be at least -1 and below 2, got 2"),
    ],
)
def test_bad_routing_is_a_fault(offsets, ids, message, multiply, device):
    arguments = problem([40], (2, 16, 128), BLOCKS, device)
    out = blank_output(arguments)
    with raises_fault(f"^(naive_)?grouped_scaled_mm: {message}"):
        multiply(**arguments | routing(offsets, ids, device, torch.int64), out=out)
    assert device.type == "cuda" or out.isnan().all()


@both_kernels
@pytest.mark.parametrize(("offsets", "ids"), [case[:2] for case in BAD_ROUTING], ids=str)
def test_a_gpu_clamps_bad_offsets_and_gives_bad_ids_nan(offsets, ids, multiply, gpu):
    arguments = problem([40], (2, 136, 128), BLOCKS, gpu)
    out = framed(blank_output(arguments).fill_(7), aligned=True)
    with raises_fault("must be"):
        multiply(**arguments | routing(offsets, ids, gpu, torch.int64), out=out)

    clamped = list(accumulate([min(max(offset, 0), 40) for offset in offsets], max))
    good = [expert if expert in (0, 1) else 0 for expert in ids]
    expected = exact_in_blank(**arguments | routing(clamped, good, gpu)).nan_to_num(7)
    for group in range(2):
        if ids[group] != good[group]:
            expected[clamped[group] : clamped[group + 1]] = torch.nan
    assert_matches(out, expected)
    assert_nothing_written_around(out)


@both_kernels
@main_pairs
def test_random_routing_stays_inside_the_output(pair, multiply, gpu):
    arguments = problem([300], (3, 136, 256), pair, gpu)
    for limit in (5, 400, 2**31):
        offsets, ids = (torch.randint(-limit, limit, (size,)).tolist() for size in (71, 70))
        out = framed(blank_output(arguments, BF16), aligned=True)
        with raises_fault("must be"):
            multiply(**arguments | routing(offsets, ids, gpu), out=out)
        assert_nothing_written_around(out)
    assert_exact(arguments)


def test_the_reference_routes_each_group():
    arguments = problem([2, 1, 3], (2, 5, 7), BLOCKS, "cpu", [1, -1, 0])
    x, weights = (reference.dequantize(arguments[name]) for name in "ab")
    expected = torch.cat([x[:2] @ weights[1].T, torch.zeros(1, 5), x[3:] @ weights[0].T])
    assert reference.grouped_scaled_mm(**arguments).equal(expected)


def codes(*shape, scheme=FP8_BLOCK):
    return reference.quantize(torch.zeros(shape), scheme)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(6, 8)}, "a must be a Quantized, got Tensor"),
        ({"a": codes(1, 6, 8, scheme=FP8_GROUP)}, r"a shape must be \[T, K\], got \[1, 6, 8\]"),
        ({"b": codes(4, 8)}, r"b shape must be \[E, N, 8\] for a of shape \[6, 8\], got \[4, 8\]"),
        ({"b": codes(2, 4, 9)}, r"b shape must be \[E, N, 8\] for a of .*, got \[2, 4, 9\]"),
        ({"b": codes(2, 4, 8, scheme=MXFP8)}, r"b.scheme.block must be 128 .*, got \[1, 32\]"),
        (
            {"b": with_parts(codes(2, 4, 8), scale=lambda scale: scale[0])},
            r"b.scale shape must be \[2, 1, 1\], got \[1, 1\]",
        ),
        ({"offsets": None}, "offsets must be a tensor, got NoneType"),
        ({"offsets": [0, 2, 6]}, "offsets must be a tensor, got list"),
        ({"offsets": torch.zeros(3)}, "offsets dtype must be int32 or int64, got float32"),
        ({"offsets": torch.zeros(0).int()}, r"offsets shape must be \[G \+ 1\], got \[0\]"),
        ({"offsets": torch.zeros(1, 3).int()}, r"offsets shape must be \[G \+ 1\], got \[1, 3\]"),
        ({"expert_ids": torch.zeros(3).int()}, r"expert_ids shape must be \[2\], got \[3\]"),
        ({"expert_ids": torch.zeros(2).short()}, "expert_ids dtype must be .*int64, got int16"),
        ({"out": torch.zeros(4, 6)}, r"out shape must be \[6, 4\], got \[4, 6\]"),
        ({"out": torch.zeros(6, 4).int()}, "out dtype must be float32, .*, got int32"),
        ({"out_dtype": torch.float64}, "out_dtype must be float32, .*, got torch.float64"),
    ],
)
def test_bad_arguments(change, message, default_device):
    moved = {k: v.to(default_device) if hasattr(v, "to") else v for k, v in change.items()}
    with pytest.raises(ValueError, match=f"^grouped_scaled_mm: {message}"):
        grouped_scaled_mm(**problem([2, 4], (2, 4, 8), BLOCKS, default_device) | moved)


def test_routing_must_be_on_the_operands_device(gpu):
    arguments = problem([2, 4], (2, 4, 8), BLOCKS, gpu)
    for name in ("offsets", "expert_ids"):
        with pytest.raises(ValueError, match=f"{name} device must be cuda:0, got cpu"):
            grouped_scaled_mm(**arguments | {name: arguments[name].cpu()})


def test_out_may_not_overlap_the_routing(default_device):
    arguments = problem([2, 4], (2, 4, 8), BLOCKS, default_device)
    out = torch.zeros(6, 4, device=default_device)
    with pytest.raises(ValueError, match="out memory must be apart from offsets"):
        grouped_scaled_mm(**arguments | {"offsets": raw(out)[0, :3]}, out=out)
