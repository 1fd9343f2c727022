"""OLMo 3: OLMo 2 with a sliding window in some layers."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="OLMo 3",
    modeling="transformers.models.olmo3.modeling_olmo3",
    block="Olmo3DecoderLayer",
    norm="Olmo3RMSNorm",
    attention=AttentionSpec(
        "Olmo3Attention",
        qk_norm=("q_norm", "k_norm"),
        qk_norm_layout="flat",
        window=lambda attention: attention.sliding_window,
    ),
    mlp=MLPSpec("Olmo3MLP"),
    rotary=RotarySpec("Olmo3RotaryEmbedding", float32=True),
    attention_norm=None,
    mlp_norm=None,
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
