"""Qwen2: Llama with a sliding window in some layers."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Qwen2",
    modeling="transformers.models.qwen2.modeling_qwen2",
    block="Qwen2DecoderLayer",
    norm="Qwen2RMSNorm",
    attention=AttentionSpec("Qwen2Attention", window=lambda attention: attention.sliding_window),
    mlp=MLPSpec("Qwen2MLP"),
    rotary=RotarySpec("Qwen2RotaryEmbedding"),
)
