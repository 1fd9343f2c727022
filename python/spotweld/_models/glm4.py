"""GLM-4, the classes of GLM-4-0414: GLM with a norm after each sublayer too."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="GLM-4",
    modeling="transformers.models.glm4.modeling_glm4",
    block="Glm4DecoderLayer",
    norm="Glm4RMSNorm",
    attention=AttentionSpec("Glm4Attention", interleaved=True),
    mlp=MLPSpec("Glm4MLP", gate_up="gate_up_proj", activation="activation_fn"),
    rotary=RotarySpec("Glm4RotaryEmbedding"),
    post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
)
