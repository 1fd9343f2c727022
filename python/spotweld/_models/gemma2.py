"""Gemma 2: norms on both sides of each sublayer, and a soft cap on the attention scores."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Gemma 2",
    modeling="transformers.models.gemma2.modeling_gemma2",
    block="Gemma2DecoderLayer",
    norm="Gemma2RMSNorm",
    attention=AttentionSpec(
        "Gemma2Attention",
        window=lambda attention: attention.sliding_window,
        softcap=lambda attention: attention.attn_logit_softcapping,
    ),
    mlp=MLPSpec("Gemma2MLP"),
    rotary=RotarySpec("Gemma2RotaryEmbedding"),
    norm_eps="eps",
    weight_offset=1.0,
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
