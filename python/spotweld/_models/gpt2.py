"""GPT-2: LayerNorm, one QKV projection, no RoPE, and an MLP without a gate."""

from typing import Any

from torch import nn

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec


def _needs_stock(attention: Any, cache: Any, options: dict[str, Any]) -> bool:
    """Cross-attention, its `EncoderDecoderCache` and the upcast attention have no fused form."""
    if options.get("encoder_hidden_states") is not None or hasattr(cache, "self_attention_cache"):
        return True
    return bool(attention.reorder_and_upcast_attn)


SPEC = DecoderSpec(
    name="GPT-2",
    modeling="transformers.models.gpt2.modeling_gpt2",
    block="GPT2Block",
    norm=nn.LayerNorm,
    attention_norm="ln_1",
    mlp_norm="ln_2",
    final_norm="ln_f",
    attention=AttentionSpec(
        "GPT2Attention",
        name="attn",
        qkv=("c_attn",),
        out="c_proj",
        rope=False,
        grouped_query=False,
        dropout=lambda attention: attention.attn_dropout.p,
        out_dropout="resid_dropout",
        input_by_keyword=False,
        needs_stock=_needs_stock,
        unused=("encoder_hidden_states", "encoder_attention_mask", "output_attentions"),
    ),
    mlp=MLPSpec(
        "GPT2MLP", gate=None, up="c_fc", down="c_proj", activation="act", dropout="dropout"
    ),
    conv1d=True,
    norm_outliers=True,
    cross_attention=("crossattention.q_attn", "crossattention.c_attn", "crossattention.c_proj"),
)
