"""MAX's scaled matmuls. Its compile-time parameters follow its arguments."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spotweld import gemm
from spotweld._core import dispatch
from spotweld.compat.max import _operands
from spotweld.compat.max._operands import Matmul

Epilogue = Callable[[Tensor, Tensor, Tensor], Tensor | None]


def matmul_dynamic_scaled_fp8(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    input_scale_granularity: str,
    weight_scale_granularity: str,
    m_scale_granularity: int = -1,
    n_scale_granularity: int = -1,
    k_scale_granularity: int = -1,
    transpose_b: bool = False,
) -> None:
    """`c`, `[M, N]`, becomes the scaled product of `a`, `[M, K]`, and `b`, `[K, N]`.

    With `transpose_b`, which is much faster, `b` and `b_scales` are the transposes of these. The
    two granularity names are one of:

    - "tensor" and "tensor": the scales are `a_scales[0, 0]` and `b_scales[0, 0]`.
    - "colwise" and "rowwise": they are `[1, M]` and `[1, N]`.
    - "block" and "block": as in `blockwise_scaled_fp8_with_epilogue`. Only this reads the sizes.
    """
    call = Matmul("matmul_dynamic_scaled_fp8", c, a, b, a_scales, b_scales, transpose_b)
    names = (input_scale_granularity, weight_scale_granularity)
    if names == ("tensor", "tensor"):
        operands = _operands.per_tensor(call)
    elif names == ("colwise", "rowwise"):
        operands = _operands.per_row(call)
    elif names == ("block", "block"):
        sizes = (m_scale_granularity, n_scale_granularity, k_scale_granularity)
        operands = _operands.blockwise(call, sizes)
    else:
        raise ValueError(
            f"{call.operator}: input_scale_granularity and weight_scale_granularity must be "
            f"('tensor', 'tensor'), ('colwise', 'rowwise') or ('block', 'block'), got {names}"
        )
    gemm.scaled_mm(*operands, out_dtype=c.dtype, out=c)


def blockwise_scaled_fp8_with_epilogue(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    scales_granularity_mnk: Sequence[int],
    transpose_b: bool = False,
    elementwise_lambda_fn: Epilogue | None = None,
) -> None:
    """`c` becomes the block-scaled product of `a` and `b`, and then passes through the epilogue.

    Args:
        c: `[M, N]`, as float32, float16 or bfloat16.
        a: `[M, K]`, in an FP8 dtype.
        b: `[K, N]`, in an FP8 dtype.
        a_scales: `[ceil(K / gk), ceil(M / gm)]`.
        b_scales: `[ceil(K / gk), ceil(N / gn)]`.
        scales_granularity_mnk: `(gm, gn, gk)`.
        transpose_b: `b` and `b_scales` are the transposes of the above, which is much faster.
        elementwise_lambda_fn: A second pass, called once with the row indices `[M, 1]`, the column
            indices `[1, N]` and a copy of the rounded product. What it returns goes to `c`,
            unless that is None.
    """
    call = Matmul("blockwise_scaled_fp8_with_epilogue", c, a, b, a_scales, b_scales, transpose_b)
    _require_epilogue(call, elementwise_lambda_fn)
    gemm.scaled_mm(*_operands.blockwise(call, scales_granularity_mnk), out_dtype=c.dtype, out=c)
    _second_pass(call, elementwise_lambda_fn)


def naive_blockwise_scaled_fp8_matmul(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    scales_granularity_mnk: Sequence[int] | None = None,
    transpose_b: bool = False,
    elementwise_lambda_fn: Epilogue | None = None,
) -> None:
    """`blockwise_scaled_fp8_with_epilogue` in plain FP32, with one thread for each output.

    With no granularity, gm is 1 and the others come from the shapes. Blocks must then span their
    axis, or be whole and a power of two in size.
    """
    call = Matmul("naive_blockwise_scaled_fp8_matmul", c, a, b, a_scales, b_scales, transpose_b)
    _naive(call, scales_granularity_mnk, elementwise_lambda_fn)


def naive_blockwise_scaled_fp8_matmul_kernel(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    scales_granularity_mnk: Sequence[int] | None = None,
    transpose_b: bool = False,
    elementwise_lambda_fn: Epilogue | None = None,
) -> None:
    """Launches the kernel of `naive_blockwise_scaled_fp8_matmul` over all of `c`."""
    operator = "naive_blockwise_scaled_fp8_matmul_kernel"
    call = Matmul(operator, c, a, b, a_scales, b_scales, transpose_b)
    _naive(call, scales_granularity_mnk, elementwise_lambda_fn)


def naive_blockwise_scaled_fp8_grouped_matmul(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    a_offsets: Tensor,
    expert_ids: Tensor,
    max_num_tokens_per_expert: int,
    num_active_experts: int,
    scales_granularity_mnk: Sequence[int] | None = None,
    transpose_b: bool = True,
    elementwise_lambda_fn: Epilogue | None = None,
) -> None:
    """`naive_blockwise_scaled_fp8_matmul` with a stack of experts in `b` and `b_scales`.

    Rows `a_offsets[g]` to `a_offsets[g + 1]` use expert `expert_ids[g]`, and id -1 writes zeros.
    Rows in no group are untouched: the epilogue is shown them, but its results for them are unused.

    Args:
        a_offsets: At least `[G + 1]`, as uint32, int32 or int64.
        expert_ids: At least `[G]`, as int32 or int64.
        max_num_tokens_per_expert: Has no effect, as every row of a group is computed.
        num_active_experts: G.
    """
    operator = "naive_blockwise_scaled_fp8_grouped_matmul"
    call = Matmul(operator, c, a, b, a_scales, b_scales, transpose_b, b_rank=3)
    dispatch.require_integer(operator, "max_num_tokens_per_expert", max_num_tokens_per_expert)
    dispatch.require_integer(operator, "num_active_experts", num_active_experts)
    routing = _routing(call, a_offsets, expert_ids, num_active_experts)
    _naive(call, scales_granularity_mnk, elementwise_lambda_fn, routing)


def naive_blockwise_scaled_fp8_grouped_matmul_kernel(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    a_offsets: Tensor,
    expert_ids: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    scales_granularity_mnk: Sequence[int] | None = None,
    transpose_b: bool = True,
    elementwise_lambda_fn: Epilogue | None = None,
) -> None:
    """Launches the kernel of `naive_blockwise_scaled_fp8_grouped_matmul` for all of `expert_ids`.

    As in MAX, the scales come after the offsets and ids here.
    """
    operator = "naive_blockwise_scaled_fp8_grouped_matmul_kernel"
    call = Matmul(operator, c, a, b, a_scales, b_scales, transpose_b, b_rank=3)
    routing = _routing(call, a_offsets, expert_ids)
    _naive(call, scales_granularity_mnk, elementwise_lambda_fn, routing)


def _routing(
    call: Matmul, offsets: Tensor, expert_ids: Tensor, groups: int | None = None
) -> tuple[Tensor, Tensor]:
    """The signed offsets and the ids of the first `groups` groups, or of all."""
    dispatch.require_tensor(call.operator, "c", call.c)
    _operands.require(call, "a_offsets", offsets, (torch.uint32, torch.int32, torch.int64), 1)
    _operands.require(call, "expert_ids", expert_ids, (torch.int32, torch.int64), 1)
    if groups is None:
        groups = len(expert_ids)
    if not 0 <= groups <= len(expert_ids):
        raise ValueError(
            f"{call.operator}: num_active_experts must be from 0 to the length of expert_ids, "
            f"{len(expert_ids)}, got {groups}"
        )
    if len(offsets) <= groups:
        raise ValueError(
            f"{call.operator}: a_offsets length must be at least {groups + 1}, got {len(offsets)}"
        )
    if offsets.dtype == torch.uint32:
        offsets = offsets.view(torch.int32)
    return offsets[: groups + 1], expert_ids[:groups]


def _naive(
    call: Matmul,
    granularity: Sequence[int] | None,
    epilogue: Epilogue | None,
    routing: tuple[Tensor, Tensor] | None = None,
) -> None:
    _require_epilogue(call, epilogue)
    a, b = _operands.blockwise(call, granularity)
    if routing is None:
        gemm._naive_scaled_mm(a, b, call.c)
        _second_pass(call, epilogue)
    else:
        offsets, expert_ids = routing
        gemm._naive_grouped_scaled_mm(a, b, offsets, expert_ids, call.c)
        _second_pass(call, epilogue, offsets)


def _require_epilogue(call: Matmul, epilogue: object) -> None:
    if epilogue is not None and not callable(epilogue):
        kind = type(epilogue).__name__
        raise ValueError(f"{call.operator}: elementwise_lambda_fn must be callable, got {kind}")


def _second_pass(call: Matmul, epilogue: Epilogue | None, offsets: Tensor | None = None) -> None:
    """Given `offsets`, changes only the rows that they span, without reading them on the host."""
    if epilogue is None:
        return
    c = call.c
    rows = torch.arange(c.shape[0], device=c.device)[:, None]
    columns = torch.arange(c.shape[1], device=c.device)[None]
    outside = None if offsets is None else (rows < offsets[0]) | (rows >= offsets[-1])
    # The epilogue may work in place or return a view, so it gets a copy.
    values = epilogue(rows, columns, c.clone())
    if values is None:
        return
    if not (isinstance(values, Tensor) and values.shape == c.shape):
        got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"{call.operator}: elementwise_lambda_fn must return None or a tensor of shape "
            f"{list(c.shape)}, got {got}"
        )
    c.copy_(values if outside is None else torch.where(outside, c, values.to(c.dtype)))
