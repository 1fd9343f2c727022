"""Mistral: Llama with one sliding window for all layers."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Mistral",
    modeling="transformers.models.mistral.modeling_mistral",
    block="MistralDecoderLayer",
    norm="MistralRMSNorm",
    attention=AttentionSpec(
        "MistralAttention",
        window=lambda attention: getattr(attention.config, "sliding_window", None),
    ),
    mlp=MLPSpec("MistralMLP"),
    rotary=RotarySpec("MistralRotaryEmbedding"),
)
