"""SmolLM3: Llama with no RoPE in some layers."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="SmolLM3",
    modeling="transformers.models.smollm3.modeling_smollm3",
    block="SmolLM3DecoderLayer",
    norm="SmolLM3RMSNorm",
    attention=AttentionSpec(
        "SmolLM3Attention",
        rope=lambda attention: attention.use_rope,
        window=lambda attention: attention.sliding_window,
    ),
    mlp=MLPSpec("SmolLM3MLP"),
    rotary=RotarySpec("SmolLM3RotaryEmbedding"),
)
