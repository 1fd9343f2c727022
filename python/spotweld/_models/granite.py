"""Granite: Llama with a factor on each sublayer's output."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Granite",
    modeling="transformers.models.granite.modeling_granite",
    block="GraniteDecoderLayer",
    norm="GraniteRMSNorm",
    attention=AttentionSpec("GraniteAttention"),
    mlp=MLPSpec("GraniteMLP"),
    rotary=RotarySpec("GraniteRotaryEmbedding"),
    residual_multiplier=lambda block: block.residual_multiplier,
)
