"""Wan's attention processor, with QK norm and RoPE in one launch."""

from collections.abc import Sequence
from typing import Any

from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, _native_attention
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor

from spotweld._core.dispatch import is_distributed
from spotweld._core.scheme import Scheme
from spotweld.integrations._attention import attend, is_offered, suits_kernel
from spotweld.integrations._known import home_of, objection_to
from spotweld.integrations._linears import Activations, input_scheme, shared_input
from spotweld.integrations._modules import is_direct
from spotweld.integrations._replacing import replaces
from spotweld.nn import RMSNorm
from spotweld.nn._distributed import (
    from_local_columns,
    gathered,
    local,
    local_columns,
    norm_across_ranks,
)
from spotweld.nn._norms import as_operand
from spotweld.rope import apply_rotary_pos_emb, qk_norm_rope

_TEXT_TOKENS = 512  # An image-to-video model's context is an image's tokens, and then these.

_dispatch = attention_dispatch.dispatch_attention_fn
_STOCK_DISPATCH = _dispatch if home_of(_dispatch) == attention_dispatch.__name__ else None


@replaces(stock.WanAttnProcessor, "__call__")
class WanAttnProcessor(stock.WanAttnProcessor):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Activations,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Any:
        context, image = encoder_hidden_states, None
        if context is not None and attn.add_k_proj is not None:
            image, context = context[:, :-_TEXT_TOKENS], context[:, -_TEXT_TOKENS:]

        if context is None and not attn.is_cross_attention:
            q, k, v = _outputs(_own_readers(attn), hidden_states, 3)
        else:
            q = attn.to_q(hidden_states)
            layers = (attn.to_kv,) if attn.fused_projections else (attn.to_k, attn.to_v)
            k, v = _outputs(layers, hidden_states if context is None else context, 2)
        width = _head_width(attn, rotary_emb)
        q, k = _normalize_and_rotate(attn, local_columns(q), local_columns(k), rotary_emb, width)

        # Only the video's own tokens are split over ranks.
        parallel_config = self._parallel_config if context is None else None
        attended = self._attend(
            q, k, _heads(local_columns(v), width), attention_mask, parallel_config
        )
        if image is not None:
            fused = attn.fused_projections
            layers = (attn.to_added_kv,) if fused else (attn.add_k_proj, attn.add_v_proj)
            k, v = _outputs(layers, image, 2)
            k = _heads(_normalize(attn.norm_added_k, local_columns(k), attn.add_k_proj), width)
            attended = attended + self._attend(q, k, _heads(local_columns(v), width), None, None)
        return attn.to_out[1](attn.to_out[0](from_local_columns(attended, v)))

    def describe_attention(self, attn: Any) -> str:
        """Which kernel a call with no mask takes."""
        weight, width = attn.to_q.weight, _head_width(attn, None)
        is_default = self._parallel_config is None and self._has_default_backend()
        if not is_default:
            return "diffusers' attention, as a back end or context parallelism was chosen"
        if is_offered(weight.device, getattr(attn.to_q, "dtype", weight.dtype), width):
            return "Spotweld's attention kernel"
        return (
            "PyTorch's attention. Spotweld's needs Hopper, 16-bit heads of 128 and no sdpa_kernel"
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, parallel_config: Any) -> Any:
        is_plain = mask is None and parallel_config is None and self._has_default_backend()
        if is_plain and suits_kernel(q, k, v):
            return attend(q, k, v).flatten(2)
        attended = stock.dispatch_attention_fn(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=0.0,
            is_causal=False,
            backend=self._attention_backend,
            parallel_config=parallel_config,
        )
        return attended.flatten(2).type_as(q)

    def _has_default_backend(self) -> bool:
        _, active = _AttentionBackendRegistry.get_active_backend()
        is_native = self._attention_backend is None and active is _native_attention
        return is_native and stock.dispatch_attention_fn is _STOCK_DISPATCH


def query_scheme(attn: Any, attends_to_itself: bool) -> Scheme | None:
    """What the norm before an attention module may quantize its output to, if anything."""
    if not is_direct(attn, stock.WanAttention) or type(attn.processor) is not WanAttnProcessor:
        return None
    if objection_to(WanAttnProcessor, "__call__") is not None:
        return None
    return input_scheme(*(_own_readers(attn) if attends_to_itself else (attn.to_q,)))


def _own_readers(attn: Any) -> Sequence[Any]:
    return (attn.to_qkv,) if attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)


def _outputs(layers: Sequence[Any], x: Activations, count: int) -> Sequence[Tensor]:
    """Of `count` layers, or of the one that diffusers has fused them into."""
    x = shared_input(layers, x)
    outputs: Sequence[Tensor] = [layer(x) for layer in layers]
    if len(layers) == count:
        return outputs
    y: Tensor = gathered(outputs[0])
    weight: Any = getattr(layers[0], "weight", None)
    if is_distributed(weight) and y.shape[-1] < weight.shape[0]:
        raise ValueError(
            "accelerate: a fused projection's output must be whole, got one rank's columns, which "
            "are not its heads. Shard the model without fuse_qkv_projections."
        )
    return y.chunk(count, -1)


def _head_width(attn: Any, tables: tuple[Tensor, Tensor] | None) -> int:
    """`attn.heads` comes last, as a parallel plan may or may not have divided it by the ranks."""
    width: int | None = attn.cross_attention_dim_head if tables is None else tables[0].shape[-1]
    return width or int(attn.inner_dim // attn.heads)


def _heads(x: Tensor, width: int) -> Tensor:
    return x.view(*x.shape[:2], -1, width)


def _is_shard(x: Tensor, norm: Any) -> bool:
    """Whether it has only some of the heads that the norm spans."""
    return isinstance(norm, RMSNorm) and x.shape[-1] < norm.normalized_shape[0]


def _normalize(norm: Any, x: Tensor, projection: Any) -> Any:
    if _is_shard(x, norm) and is_distributed(projection.weight):
        return norm_across_ranks(norm, x, projection.weight)
    return local(norm(x))


def _normalize_and_rotate(
    attn: Any, q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor] | None, width: int
) -> tuple[Tensor, Tensor]:
    q_norm, k_norm = attn.norm_q, attn.norm_k
    if tables is not None:  # They are [1, S, 1, D], with each angle twice.
        cos, sin = as_operand(tables[0][:, :, 0, 0::2], q), as_operand(tables[1][:, :, 0, 1::2], q)
        if is_direct(q_norm, RMSNorm) and is_direct(k_norm, RMSNorm) and not _is_shard(q, q_norm):
            (q_weight, eps), (k_weight, k_eps) = q_norm._arguments(q), k_norm._arguments(k)
            if eps == k_eps:
                q, k = _heads(q, width), _heads(k, width)
                return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=eps, interleaved=True)
    q = _heads(_normalize(q_norm, q, attn.to_q), width)
    k = _heads(_normalize(k_norm, k, attn.to_k), width)
    return (q, k) if tables is None else apply_rotary_pos_emb(q, k, cos, sin, interleaved=True)
