"""OLMo 2: norms only after the sublayers, and norms of Q and K across all heads."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="OLMo 2",
    modeling="transformers.models.olmo2.modeling_olmo2",
    block="Olmo2DecoderLayer",
    norm="Olmo2RMSNorm",
    attention=AttentionSpec("Olmo2Attention", qk_norm=("q_norm", "k_norm"), qk_norm_layout="flat"),
    mlp=MLPSpec("Olmo2MLP"),
    rotary=RotarySpec("Olmo2RotaryEmbedding", float32=True),
    attention_norm=None,
    mlp_norm=None,
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
