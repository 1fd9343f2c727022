"""What softmax promises beyond the table in operators.py."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checks import check_softmax
from helpers import DTYPES, LAYOUTS, assert_same_bits, column_major, offset, short_name
from spotweld import softmax

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), max_size=4),
    dtype=st.sampled_from(DTYPES),
    data=st.data(),
)
def test_any_dim_mask_and_layout(device, shape, dtype, data):
    layouts = st.sampled_from([torch.clone, *LAYOUTS] if shape else [torch.clone])
    rank = max(len(shape), 1)
    dim = data.draw(st.integers(-rank, rank - 1))
    x = 4 * torch.randn(shape, device=device).to(dtype)
    sizes = [data.draw(st.sampled_from([size, 1])) for size in shape]
    mask = torch.randn(sizes[data.draw(st.integers(0, len(sizes))) :], device=device)
    mask = data.draw(st.sampled_from([None, mask, mask.to(dtype), mask > 0]))
    expected = softmax(x, dim, mask)
    check_softmax(expected, x, dim, mask)
    if mask is not None and mask.ndim:
        mask = data.draw(layouts)(mask)
    out = data.draw(layouts)(torch.zeros_like(x))
    assert_same_bits(softmax(data.draw(layouts)(x), dim, mask, out=out), expected)


@every_dtype
@pytest.mark.parametrize(
    "width", [1, 9, 17, 23, 111, 1001, 4096, 32001, 50257, 128256, 262144, 262208, 600001]
)
def test_every_width_at_any_alignment(dtype, width, device):
    x = 3 * torch.randn(3, width, device=device).to(dtype)
    y = softmax(x)
    check_softmax(y, x)
    assert_same_bits(softmax(offset(x)), y)
    shifted = offset(x)
    assert_same_bits(softmax(shifted, out=shifted), y)
    assert_same_bits(softmax(x, -1, torch.ones(width, dtype=torch.bool, device=device)), y)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float16, 46079), (torch.float32, 368639)], ids=str
)
def test_a_misaligned_row_that_just_fills_its_teams_turns(dtype, width, gpu):
    x = torch.randn(2, width, device=gpu).to(dtype)
    check_softmax(softmax(x, out=torch.full_like(x, torch.nan)), x)


@every_dtype
@pytest.mark.parametrize(("rows", "width"), [(700, 5000), (300, 16392), (64, 50257), (24, 151936)])
def test_a_wide_row_does_not_depend_on_its_batch(dtype, rows, width, gpu):
    x = 3 * torch.randn(rows, width, device=gpu).to(dtype)
    for mask in (None, torch.randn(width, device=gpu)):
        y = softmax(x, -1, mask)
        check_softmax(y, x, -1, mask)
        assert_same_bits(softmax(x[-1:], -1, mask), y[-1:])


@every_dtype
@pytest.mark.parametrize(
    ("length", "columns"),
    [(5, 1000), (300, 77), (1501, 129), (1500, 64), (2048, 16), (9000, 40), (17000, 24)],
)
def test_a_column_has_the_bits_of_the_same_row(dtype, length, columns, device):
    x = 3 * torch.randn(columns, length, device=device).to(dtype)
    additive = torch.randn(columns, length, device=device)
    for mask in (None, additive > -0.5, additive, additive.to(dtype)):
        y = softmax(x, 1, mask)
        assert_same_bits(softmax(column_major(x), 1, mask), y)
        columns_first = x.T.contiguous()
        softmax(columns_first, 0, None if mask is None else mask.T.contiguous(), out=columns_first)
        assert_same_bits(columns_first.T, y)


@every_dtype
@pytest.mark.parametrize("dim", [0, 1])
def test_a_fully_masked_row_gives_zeros(dtype, dim, device):
    x = torch.randn(16, 16, device=device).to(dtype)
    keep = torch.ones(16, 16, dtype=torch.bool, device=device)
    keep.select(1 - dim, 3).fill_(False)
    additive = torch.where(keep, 0, -torch.inf)
    for y in (
        softmax(x, dim, keep),
        softmax(x, dim, additive),
        softmax(x + additive.to(dtype), dim),
    ):
        assert_same_bits(y, softmax(x, dim) * keep)


@every_dtype
def test_what_a_bool_mask_drops_is_ignored(dtype, device):
    x = torch.tensor([torch.nan, 0, torch.inf, 0], dtype=dtype, device=device)
    assert softmax(x, 0, x == 0).tolist() == [0, 0.5, 0, 0.5]


@every_dtype
def test_a_mask_of_the_lowest_float(dtype, device):
    lowest = torch.finfo(dtype).min
    mask = torch.tensor([[lowest, 0, lowest, 0], [lowest] * 4], dtype=dtype, device=device)
    assert softmax(torch.zeros_like(mask), -1, mask).tolist() == [[0, 0.5, 0, 0.5], [0.25] * 4]


@every_dtype
def test_one_finite_logit(dtype, device):
    x = torch.full((128256,), -torch.inf, dtype=dtype, device=device)
    x[-1] = -3
    assert torch.equal(softmax(x), (x == -3).to(dtype))


@every_dtype
@pytest.mark.parametrize("width", [6, 111, 32000, 50257])
def test_bad_rows_leave_their_neighbours_alone(dtype, width, device):
    x = torch.randn(5, width, device=device).to(dtype)
    clean = softmax(x)
    x[1], x[2], x[3, -1] = torch.nan, -torch.inf, torch.inf
    y = softmax(x)
    assert_same_bits(y[::4], clean[::4])
    assert y[1::2].isnan().all()
    assert not y[2].any()


@pytest.mark.parametrize("width", [111, 32000, 32001])
def test_equal_huge_logits_are_uniform(width, device):
    x = torch.full((width,), -1e30, device=device)
    check_softmax(softmax(x), x)


def test_a_long_tail_of_tiny_terms_counts(device):
    x = torch.full((262144,), -17.5, device=device)  # Each is below half an ulp of the peak.
    x[7] = 0
    assert softmax(x)[7].item() == pytest.approx(1 / (1 + 262143 * 2.5109991557e-8), rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 2}, "dim must be from -2 to 1, got 2"),
        ({"dim": 1.0}, "dim must be an integer, got float"),
        (
            {"mask": torch.ones(4, dtype=torch.int64)},
            "mask dtype must be bool or float32, got int64",
        ),
        (
            {"mask": torch.ones(4, dtype=torch.uint8)},
            "mask dtype must be bool or float32, got uint8",
        ),
        ({"mask": torch.ones(4, dtype=torch.int8)}, "mask dtype must be bool, .*, got int8"),
        ({"mask": torch.ones(3)}, r"mask shape must be \[3, 4\] or broadcast to it, got \[3\]"),
        ({"mask": torch.ones(1, 3, 4)}, "mask shape must be"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=f"^softmax: {message}"):
        softmax(torch.ones(3, 4), **arguments)
