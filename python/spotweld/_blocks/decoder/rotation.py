"""What happens to queries and keys between their projection and the cache."""

from typing import Any

from torch import Tensor

from spotweld._blocks.decoder.layers import DecoderRMSNorm
from spotweld._blocks.decoder.paged import Rotation
from spotweld._blocks.decoder.passes import once_per_pass
from spotweld._blocks.specs import AttentionSpec, Layout
from spotweld._patching.modules import is_fusable
from spotweld.nn._distributed import local
from spotweld.nn._norms import as_operand


def prepare_rotation(
    attention: Any, q: Tensor, k: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Rotation | None]:
    """Runs what cannot join RoPE's launch, and describes that launch.

    `q` and `k` are `[B, S, heads, D]`. This takes `position_embeddings` out of `options`.
    """
    spec: AttentionSpec = attention._spec
    tables: Any = options.pop("position_embeddings", None) if spec.rope else None
    rotates = spec.rope(attention) if callable(spec.rope) else spec.rope
    q_weight, k_weight, eps, offset = None, None, 1e-6, 0.0
    if spec.qk_norm is not None:
        q_norm, k_norm = attention._modules[spec.qk_norm[0]], attention._modules[spec.qk_norm[1]]
        if rotates and spec.query_scale is None and _are_fusable(q_norm, k_norm):
            (q_weight, eps), (k_weight, _) = q_norm._arguments(q), k_norm._arguments(k)
            offset = q_norm._spec.weight_offset
        else:
            q, k = _call(q_norm, q, spec.qk_norm_layout), _call(k_norm, k, spec.qk_norm_layout)
    if (query_scale := spec.query_scale) is not None:  # A factor may as well precede the rotation.
        config, positions, dtype = attention.config, options["position_ids"], q.dtype
        q = q * once_per_pass(
            positions,
            attention.layer_idx,
            dtype,
            lambda: query_scale(config, positions)[..., None, None].to(dtype),
        )
    if not rotates:
        return q, k, None
    cos, sin = tables
    half = cos.shape[-1] // 2  # transformers' tables repeat each angle in their second half.
    cos, sin = as_operand(cos[..., :half], q), as_operand(sin[..., :half], q)
    return q, k, Rotation(q_weight, k_weight, cos, sin, eps, offset, spec.interleaved)


def _are_fusable(q_norm: Any, k_norm: Any) -> bool:
    if not (is_fusable(q_norm, DecoderRMSNorm) and is_fusable(k_norm, DecoderRMSNorm)):
        return False
    eps = q_norm._spec.norm_eps
    return q_norm._spec is k_norm._spec and getattr(q_norm, eps) == getattr(k_norm, eps)


def _call(norm: Any, x: Tensor, layout: Layout) -> Any:
    """Gives the norm, and so its hooks, the layout that the stock code gives it."""
    if layout == "flat":
        return local(norm(x.flatten(-2))).unflatten(-1, x.shape[-2:])
    if layout == "heads first":
        return local(norm(x.transpose(1, 2))).transpose(1, 2)
    return local(norm(x))
