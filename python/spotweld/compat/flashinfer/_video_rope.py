"""FlashInfer's QK norm and 3-D RoPE for video diffusion, on the kernel of `qk_norm_rope`."""

import torch
from torch import Tensor

from spotweld._core import dispatch, outputs

_OPERATOR = "fused_qk_rmsnorm_rope"

_launch = dispatch.define(_OPERATOR)


def fused_qk_rmsnorm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    *,
    ppf: int,
    pph: int,
    ppw: int,
    num_frame_channels: int,
    num_height_channels: int,
    num_width_channels: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float = 1e-6,
    base: float = 10000.0,
    interleave: bool = True,
    factor: float = 1.0,
    low: float = 0.0,
    high: float = 0.0,
    attention_factor: float = 1.0,
    is_qk_norm: bool = True,
    output_fp8: bool = False,
    output_quant_scale: float = 1.0,
    v_quant_scale: float = 1.0,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `qkv`, normalizes q and k across all their heads, and applies a video model's RoPE.

    The kernel computes the angles from each token's frame, row and column, so there is no table. It
    takes any number and width of heads. It rounds once, where FlashInfer also rounds between the
    norm and the rotation.

    Args:
        qkv: `[B, L, W]` or `[T, W]`, with the heads of q, then those of k, then those of v.
        q_weight, k_weight: A weight for each column of q and of k. They are unused if `is_qk_norm`
            is False.
        ppf, pph, ppw: The numbers of frames, rows and columns of tokens. Their product divides `L`
            or `T`.
        num_frame_channels, num_height_channels, num_width_channels: How many of a head's columns
            rotate with the frame, the row and the column. They are even, and sum to `head_dim`.
        interleave: If True, pair `i` is columns `(2 * i, 2 * i + 1)`. If False, it is columns
            `(i, i + head_dim / 2)`.
        factor, low, high, attention_factor: YaRN scaling, whose ramp runs from pair `low` to pair
            `high` of each axis.
        output_fp8: Converts the FP32 results to float8_e4m3fn, with saturation.
        output_quant_scale, v_quant_scale: Multiply the results before that conversion. The first
            applies to q and k, and the second to v.
        q_out, k_out, v_out: Buffers for the results.

    Returns:
        `(q, k, v)`, each `[B, L, heads, head_dim]` or `[T, heads, head_dim]`.
    """
    q, k, v = _split(
        qkv, head_dim, num_heads_q=num_heads_q, num_heads_k=num_heads_k, num_heads_v=num_heads_v
    )
    weights: dispatch.Tensors = (None, None)
    if is_qk_norm:
        dispatch.require_tensors(_OPERATOR, q_weight=q_weight, k_weight=k_weight)
        weights = (q_weight.flatten(), k_weight.flatten())
    user_outputs = not (q_out is None and k_out is None and v_out is None)
    q_out = _output_for(q, q_out, output_fp8)
    k_out = _output_for(k, k_out, output_fp8)
    v_out = _output_for(v, v_out, output_fp8)
    grid = (ppf, pph, ppw, num_frame_channels, num_height_channels, num_width_channels)
    angles = (base, bool(interleave), factor, low, high, attention_factor)
    fp8 = (True, output_quant_scale, v_quant_scale) if output_fp8 else (False, 1.0, 1.0)
    _launch((q, k, v, *weights, q_out, k_out, v_out), (eps, *grid, *angles, *fp8), user_outputs)
    return q_out, k_out, v_out


def _output_for(x: Tensor, out: Tensor | None, fp8: bool) -> Tensor:
    if out is not None:
        return out
    if fp8:
        return x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return outputs.empty_like(_OPERATOR, x)


def _split(qkv: Tensor, head_dim: int, **heads: int) -> tuple[Tensor, ...]:
    dispatch.require_tensor(_OPERATOR, "qkv", qkv)
    for name, count in {**heads, "head_dim": head_dim}.items():
        dispatch.require_integer(_OPERATOR, name, count)
        if count < 0:
            raise ValueError(f"{_OPERATOR}: {name} must be at least 0, got {count}")
    total = sum(heads.values())
    if qkv.ndim not in (2, 3) or qkv.shape[-1] != total * head_dim:
        raise ValueError(
            f"{_OPERATOR}: qkv shape must be [B, L, W] or [T, W] with W = {total * head_dim}, "
            f"got {list(qkv.shape)}"
        )
    return qkv.view(*qkv.shape[:-1], total, head_dim).split_with_sizes([*heads.values()], -2)
