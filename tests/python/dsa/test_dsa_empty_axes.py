"""The DSA operators with no heads, no columns, no keys or no pools."""

import pytest
import torch

from dsa_calls import (
    BF16,
    attention_call,
    check_attention,
    check_head_linear,
    check_scores,
    check_selection,
    head_linear_call,
    scores_call,
    select_call,
)
from spotweld import dsa


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("operator", "make", "check", "size"),
    [
        *((dsa.index_scores, scores_call, check_scores, size) for size in ("heads", "width")),
        *(
            (dsa.sparse_attention, attention_call, check_attention, size)
            for size in ("heads", "keys")
        ),
        *(
            (dsa.head_linear, head_linear_call, check_head_linear, size)
            for size in ("heads", "n", "k")
        ),
    ],
)
def test_an_empty_axis(operator, make, check, size, dtype, device):
    arguments = make(device, dtype=dtype, **{size: 0})
    check(operator(**arguments), arguments)


def test_a_selection_with_no_pools(device):
    arguments = select_call(device, pools=0)
    indices = dsa.select_tokens(**arguments)
    assert indices[0, :4].tolist() == [0, 1, 2, -1]
    check_selection(indices, arguments)
