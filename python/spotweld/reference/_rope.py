import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spotweld.reference._norm import rmsnorm
from spotweld.rope._scaling import read_base, read_scaling, rotary_width


def precompute_rope_embeddings(
    seq_len: int,
    head_dim: int,
    base: float | None = None,
    *,
    scaling: Mapping[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """`spotweld.precompute_rope_embeddings`, in FP64 on the CPU."""
    s, base = read_scaling(scaling), read_base(scaling, base)
    head_dim = rotary_width(scaling, head_dim)
    pair = torch.arange(head_dim // 2, dtype=torch.float64)
    frequency = base ** (-2 * pair / head_dim)
    slowed, amplitude = torch.ones_like(pair), 1.0
    if s.kind == 1:  # Llama 3.1
        slowed = (s.high - s.context * frequency / math.tau) / (s.high - s.low or 1e-12)
    elif s.kind == 2:  # YaRN
        start, end = (
            head_dim / 2 * math.log(s.context / math.tau / turns, base) for turns in (s.high, s.low)
        )
        if s.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, head_dim - 1)
        slowed = (pair - start) / (end - start or 1e-3)
        default = 1 + math.log(max(s.factor, 1)) / 10
        amplitude = default if s.attention_factor < 0 else s.attention_factor
    frequency = torch.lerp(frequency, frequency / s.factor, slowed.clamp(0, 1))
    angle = torch.outer(torch.arange(seq_len, dtype=torch.float64), frequency)
    return amplitude * angle.cos(), amplitude * angle.sin()


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`spotweld.apply_rotary_pos_emb`, in FP64."""
    batch, length, pairs = q.shape[0] if q.ndim == 4 else 1, q.shape[-3], cos.shape[-1]
    rows = torch.arange(length, device=q.device) if position_ids is None else position_ids
    item = torch.arange(batch, device=q.device)[:, None]
    cos, sin = (
        t.expand(batch, -1, -1)[item, rows].double().view(*q.shape[:-2], 1, pairs)
        for t in (cos, sin)
    )
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)

    def rotated(x: Tensor) -> Tensor:
        a, b = x[..., first].double(), x[..., second].double()
        y = x.to(torch.float64, copy=True)
        y[..., first] = a * cos - b * sin
        y[..., second] = b * cos + a * sin
        return y

    return rotated(q), rotated(k)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`spotweld.qk_norm_rope`, in FP64."""

    def normalized(x: Tensor, weight: Tensor) -> Tensor:
        rows = x if len(weight) == x.shape[-1] else x.flatten(-2)
        return rmsnorm(rows, weight, eps, weight_offset=weight_offset).reshape(x.shape)

    q, k = normalized(q, q_weight), normalized(k, k_weight)
    return apply_rotary_pos_emb(q, k, cos, sin, position_ids, interleaved=interleaved)
