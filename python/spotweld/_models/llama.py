"""Llama, whose layout is the default of every field."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Llama",
    modeling="transformers.models.llama.modeling_llama",
    block="LlamaDecoderLayer",
    norm="LlamaRMSNorm",
    attention=AttentionSpec("LlamaAttention"),
    mlp=MLPSpec("LlamaMLP"),
    rotary=RotarySpec("LlamaRotaryEmbedding"),
)
