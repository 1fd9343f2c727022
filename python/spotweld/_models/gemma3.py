"""Gemma 3: Gemma 2 with norms of Q and K in place of the soft cap."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Gemma 3",
    modeling="transformers.models.gemma3.modeling_gemma3",
    block="Gemma3DecoderLayer",
    norm="Gemma3RMSNorm",
    attention=AttentionSpec(
        "Gemma3Attention",
        qk_norm=("q_norm", "k_norm"),
        qk_norm_layout="heads first",
        window=lambda attention: attention.sliding_window,
    ),
    mlp=MLPSpec("Gemma3MLP"),
    rotary=RotarySpec("Gemma3RotaryEmbedding"),
    norm_eps="eps",
    weight_offset=1.0,
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
