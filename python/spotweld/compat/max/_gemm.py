"""MAX's scaled matmuls. What MAX takes as compile-time parameters comes last in each signature."""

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
    """Writes the scaled product of `a`, `[M, K]`, and `b`, `[K, N]`, to `c`, `[M, N]`.

    With `transpose_b=True`, which is much faster, pass the transposes of `b` and `b_scales`.
    `input_scale_granularity` and `weight_scale_granularity` are one of these pairs:

    - "tensor" and "tensor": the scales are `a_scales[0, 0]` and `b_scales[0, 0]`.
    - "colwise" and "rowwise": the scales are `[1, M]` and `[1, N]`.
    - "block" and "block": the scales are as for `blockwise_scaled_fp8_with_epilogue`. Only this
      pair uses the M, N and K granularities.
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
    """Writes the block-scaled product of `a` and `b` to `c`, and then applies an optional function.

    Args:
        c: `[M, N]`, as float32, float16 or bfloat16.
        a: `[M, K]`, in an FP8 dtype.
        b: `[K, N]`, in an FP8 dtype.
        a_scales: `[ceil(K / gk), ceil(M / gm)]`.
        b_scales: `[ceil(K / gk), ceil(N / gn)]`.
        scales_granularity_mnk: The block sizes `(gm, gn, gk)`.
        transpose_b: If True, pass the transposes of `b` and `b_scales`. That is much faster.
        elementwise_lambda_fn: Runs once in PyTorch, after the matmul. It receives the row indices
            `[M, 1]`, the column indices `[1, N]` and a copy of `c`. Its result is stored in `c`,
            unless it is None.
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
    """Computes `blockwise_scaled_fp8_with_epilogue` slowly, in FP32, to check the fast kernels.

    Without a granularity, `gm` is 1 and the other block sizes are inferred from the shapes. Each
    block must then span its axis, or have a power-of-two size that divides the axis. Anything else
    raises `ValueError`, where MAX would guess.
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
    """Does the same as `naive_blockwise_scaled_fp8_matmul`, whose kernel it is in MAX."""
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
    """Computes `naive_blockwise_scaled_fp8_matmul` with a stack of experts in `b` and `b_scales`.

    Rows `a_offsets[g]` to `a_offsets[g + 1]` use expert `expert_ids[g]`, and an id of -1 writes
    zeros. Rows in no group are left unchanged. `elementwise_lambda_fn` receives those rows too, but
    its results for them are ignored.

    Args:
        a_offsets: At least `G + 1` offsets, as uint32, int32 or int64.
        expert_ids: At least `G` ids, as int32 or int64.
        max_num_tokens_per_expert: Has no effect, because every row of a group is computed.
        num_active_experts: The number of groups, `G`.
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
    """Computes `naive_blockwise_scaled_fp8_grouped_matmul` for all of `expert_ids`.

    As in MAX, this function takes the scales after the offsets and ids.
    """
    operator = "naive_blockwise_scaled_fp8_grouped_matmul_kernel"
    call = Matmul(operator, c, a, b, a_scales, b_scales, transpose_b, b_rank=3)
    routing = _routing(call, a_offsets, expert_ids)
    _naive(call, scales_granularity_mnk, elementwise_lambda_fn, routing)


def _routing(
    call: Matmul, offsets: Tensor, expert_ids: Tensor, groups: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the signed offsets and the ids of the first `groups` groups, or of all."""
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
    """Applies the epilogue to `c`. With `offsets`, only the rows in some group change.

    A mask selects those rows, so that the host never waits to read the offsets.
    """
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
