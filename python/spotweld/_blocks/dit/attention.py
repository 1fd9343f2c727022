"""A DiT's attention module and its processor, which runs QK norm and RoPE in one launch."""

from collections.abc import Sequence
from typing import Any

from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, _native_attention
from torch import Tensor, nn

from spotweld._backends import NAME
from spotweld._backends.operands import PRECISION
from spotweld._blocks.linears import Activations, input_scheme, shared_input
from spotweld._blocks.sdpa import describe_attention, describe_precision, replaces_sdpa
from spotweld._blocks.specs import DiTSpec
from spotweld._core.dispatch import is_distributed
from spotweld._core.scheme import Scheme
from spotweld._patching.known import defining_module, unknown_code
from spotweld._patching.modules import is_fusable
from spotweld.fmha import attention
from spotweld.nn import RMSNorm
from spotweld.nn._distributed import (
    from_local_columns,
    gathered,
    local,
    local_columns,
    norm_across_ranks,
)
from spotweld.nn._libraries import require_fusable
from spotweld.nn._norms import as_operand
from spotweld.rope import apply_rotary_pos_emb, qk_norm_rope

_dispatch = attention_dispatch.dispatch_attention_fn
_STOCK_DISPATCH = _dispatch if defining_module(_dispatch) == attention_dispatch.__name__ else None


class DiTAttention(nn.Module):
    """Keeps the stock `forward`, which only calls the module's processor."""

    _processor_class: Any
    processor: Any

    def fuse_projections(self) -> None:
        require_fusable(self)
        super().fuse_projections()  # type: ignore[misc]

    def fusion_status(self) -> tuple[str, str]:
        """The state and the reason that `report` shows."""
        kind, ours = type(self.processor), self._processor_class
        reason = unknown_code(kind, "__call__") if kind in (ours, ours._stock_class) else None
        if kind is ours and reason is None:
            return "fused", self.processor.describe_attention(self)
        return "left alone", reason or f"Its processor is {kind.__name__}"


class DiTProcessor:
    _spec: DiTSpec
    _modeling: Any
    _attention_backend: Any
    _parallel_config: Any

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
            text = self._spec.text_tokens
            image, context = context[:, :-text], context[:, -text:]

        if context is None and not attn.is_cross_attention:
            q, k, v = _project(_qkv_projections(attn), hidden_states, 3)
        else:
            q = attn.to_q(hidden_states)
            layers = (attn.to_kv,) if attn.fused_projections else (attn.to_k, attn.to_v)
            k, v = _project(layers, hidden_states if context is None else context, 2)
        head_dim = _head_dim(attn, rotary_emb)
        q, k = _normalize_and_rotate(attn, local_columns(q), local_columns(k), rotary_emb, head_dim)

        # Context parallelism shards the video's tokens, but not those of the text or the image.
        parallel_config = self._parallel_config if context is None else None
        precision = attn.__dict__.get(PRECISION)
        attended = self._attend(
            q,
            k,
            _split_heads(local_columns(v), head_dim),
            attention_mask,
            parallel_config,
            precision,
        )
        if image is not None:
            fused = attn.fused_projections
            layers = (attn.to_added_kv,) if fused else (attn.add_k_proj, attn.add_v_proj)
            k, v = _project(layers, image, 2)
            k = _split_heads(
                _normalize(attn.norm_added_k, local_columns(k), attn.add_k_proj), head_dim
            )
            attended = attended + self._attend(
                q, k, _split_heads(local_columns(v), head_dim), None, None, None
            )
        return attn.to_out[1](attn.to_out[0](from_local_columns(attended, v)))

    def describe_attention(self, attn: Any) -> str:
        """Says which kernel a call without a mask runs on."""
        precision = vars(attn).get(PRECISION)
        if self._has_our_backend():
            return describe_precision(attn.to_q, precision)
        if self._parallel_config is not None or not self._has_default_backend():
            return "diffusers' attention, as a back end or context parallelism was chosen"
        return describe_attention(attn.to_q, _head_dim(attn, None), precision)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        parallel_config: Any,
        precision: str | None,
    ) -> Any:
        is_plain = mask is None and parallel_config is None and self._has_default_backend()
        if is_plain and k.shape[0] == q.shape[0] and replaces_sdpa(q, k, v):
            return attention(q, k, v, precision=precision).flatten(2)
        is_ours = precision is not None and self._has_our_backend()
        options = {"attention_kwargs": {"precision": precision}} if is_ours else {}
        attended = self._modeling.dispatch_attention_fn(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=0.0,
            is_causal=False,
            backend=self._attention_backend,
            parallel_config=parallel_config,
            **options,
        )
        return attended.flatten(2).type_as(q)

    def _has_our_backend(self) -> bool:
        return bool((self._attention_backend or _AttentionBackendRegistry._active_backend) == NAME)

    def _has_default_backend(self) -> bool:
        _, active = _AttentionBackendRegistry.get_active_backend()
        is_native = self._attention_backend is None and active is _native_attention
        return is_native and self._modeling.dispatch_attention_fn is _STOCK_DISPATCH


def query_scheme(attn: Any, processor_class: type, is_self_attention: bool) -> Scheme | None:
    """The scheme in which `attn` accepts its hidden states, or None if it needs a plain tensor."""
    if type(getattr(attn, "processor", None)) is not processor_class:
        return None
    if not is_fusable(attn, nn.Module) or unknown_code(processor_class, "__call__") is not None:
        return None
    return input_scheme(*(_qkv_projections(attn) if is_self_attention else (attn.to_q,)))


def _qkv_projections(attn: Any) -> Sequence[Any]:
    return (attn.to_qkv,) if attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)


def _project(layers: Sequence[Any], x: Activations, count: int) -> Sequence[Tensor]:
    """The outputs of `count` layers, or of the one layer that diffusers has fused them into."""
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


def _head_dim(attn: Any, tables: tuple[Tensor, Tensor] | None) -> int:
    """Uses `attn.heads` as a last resort, since some parallel plans divide it by the ranks."""
    head_dim: int | None = attn.cross_attention_dim_head if tables is None else tables[0].shape[-1]
    return head_dim or int(attn.inner_dim // attn.heads)


def _split_heads(x: Tensor, head_dim: int) -> Tensor:
    return x.view(*x.shape[:2], -1, head_dim)


def _is_shard(x: Tensor, norm: Any) -> bool:
    """Whether `x` has only some of the heads that the norm spans."""
    return isinstance(norm, RMSNorm) and x.shape[-1] < norm.normalized_shape[0]


def _normalize(norm: Any, x: Tensor, projection: Any) -> Any:
    if _is_shard(x, norm) and is_distributed(projection.weight):
        return norm_across_ranks(norm, x, projection.weight)
    return local(norm(x))


def _normalize_and_rotate(
    attn: Any, q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor] | None, head_dim: int
) -> tuple[Tensor, Tensor]:
    q_norm, k_norm = attn.norm_q, attn.norm_k
    if tables is not None:  # Each table is [1, S, 1, D], with every angle twice in a row.
        cos, sin = as_operand(tables[0][:, :, 0, 0::2], q), as_operand(tables[1][:, :, 0, 1::2], q)
        if is_fusable(q_norm, RMSNorm) and is_fusable(k_norm, RMSNorm) and not _is_shard(q, q_norm):
            (q_weight, eps), (k_weight, k_eps) = q_norm._arguments(q), k_norm._arguments(k)
            if eps == k_eps:
                q, k = _split_heads(q, head_dim), _split_heads(k, head_dim)
                return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=eps, interleaved=True)
    q = _split_heads(_normalize(q_norm, q, attn.to_q), head_dim)
    k = _split_heads(_normalize(k_norm, k, attn.to_k), head_dim)
    return (q, k) if tables is None else apply_rotary_pos_emb(q, k, cos, sin, interleaved=True)
