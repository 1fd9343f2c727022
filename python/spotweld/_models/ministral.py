"""Ministral: Llama with a sliding window in some layers."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Ministral",
    modeling="transformers.models.ministral.modeling_ministral",
    block="MinistralDecoderLayer",
    norm="MinistralRMSNorm",
    attention=AttentionSpec(
        "MinistralAttention", window=lambda attention: attention.sliding_window
    ),
    mlp=MLPSpec("MinistralMLP"),
    rotary=RotarySpec("MinistralRotaryEmbedding"),
)
