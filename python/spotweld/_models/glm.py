"""GLM, the classes of GLM-4-9B: interleaved RoPE, and one projection for gate and up."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="GLM",
    modeling="transformers.models.glm.modeling_glm",
    block="GlmDecoderLayer",
    norm="GlmRMSNorm",
    attention=AttentionSpec("GlmAttention", interleaved=True),
    mlp=MLPSpec("GlmMLP", gate_up="gate_up_proj", activation="activation_fn"),
    rotary=RotarySpec("GlmRotaryEmbedding"),
)
