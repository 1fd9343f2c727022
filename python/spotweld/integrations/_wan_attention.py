"""Wan's attention processor, with QK norm and RoPE in one launch. The attention is diffusers'."""

from collections.abc import Sequence
from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor

from spotweld._scheme import Scheme
from spotweld.integrations._linears import Activations, input_scheme, shared_input
from spotweld.integrations._modules import is_direct, is_observed
from spotweld.nn import RMSNorm
from spotweld.nn._norms import readable
from spotweld.rope import apply_rotary_pos_emb, qk_norm_rope

_TEXT_TOKENS = 512  # An image-to-video model's context is an image's tokens, and then these.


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
        q, k = _normalize_and_rotate(attn, q, k, rotary_emb)

        # Only the video's own tokens are split over ranks.
        parallel_config = self._parallel_config if context is None else None
        attended = self._attend(q, k, _heads(attn, v), attention_mask, parallel_config)
        if image is not None:
            fused = attn.fused_projections
            layers = (attn.to_added_kv,) if fused else (attn.add_k_proj, attn.add_v_proj)
            k, v = _outputs(layers, image, 2)
            k = attn.norm_added_k(k)
            attended = attended + self._attend(q, _heads(attn, k), _heads(attn, v), None, None)
        return attn.to_out[1](attn.to_out[0](attended))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, parallel_config: Any) -> Any:
        attended = dispatch_attention_fn(
            q, k, v, mask, backend=self._attention_backend, parallel_config=parallel_config
        )
        return attended.flatten(2).type_as(q)


def query_scheme(attn: Any, attends_to_itself: bool) -> Scheme | None:
    """What the norm before an attention module may quantize its output to, if anything."""
    if type(attn) is not stock.WanAttention or is_observed(attn):
        return None
    if type(attn.processor) is not WanAttnProcessor:
        return None
    return input_scheme(*(_own_readers(attn) if attends_to_itself else (attn.to_q,)))


def _own_readers(attn: Any) -> Sequence[Any]:
    return (attn.to_qkv,) if attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)


def _outputs(layers: Sequence[Any], x: Activations, count: int) -> Sequence[Tensor]:
    """Of `count` layers, or of the one that diffusers has fused them into."""
    x = shared_input(layers, x)
    outputs: Sequence[Tensor] = [layer(x) for layer in layers]
    return outputs if len(layers) == count else outputs[0].chunk(count, -1)


def _heads(attn: Any, x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], attn.heads, -1)


def _normalize_and_rotate(
    attn: Any, q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    q_norm, k_norm = attn.norm_q, attn.norm_k
    if tables is None:
        return _heads(attn, q_norm(q)), _heads(attn, k_norm(k))
    # The tables are [1, S, 1, D], with each angle twice.
    cos, sin = readable(tables[0][:, :, 0, 0::2], q), readable(tables[1][:, :, 0, 1::2], q)
    if is_direct(q_norm, RMSNorm) and is_direct(k_norm, RMSNorm):
        (q_weight, eps), (k_weight, k_eps) = q_norm._arguments(q), k_norm._arguments(k)
        if eps == k_eps:
            q, k = _heads(attn, q), _heads(attn, k)
            return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=eps, interleaved=True)
    q, k = _heads(attn, q_norm(q)), _heads(attn, k_norm(k))
    return apply_rotary_pos_emb(q, k, cos, sin, interleaved=True)
