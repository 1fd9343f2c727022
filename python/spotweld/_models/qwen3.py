"""Qwen3: Qwen2 with an RMSNorm on each query head and key head."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Qwen3",
    modeling="transformers.models.qwen3.modeling_qwen3",
    block="Qwen3DecoderLayer",
    norm="Qwen3RMSNorm",
    attention=AttentionSpec(
        "Qwen3Attention",
        qk_norm=("q_norm", "k_norm"),
        window=lambda attention: attention.sliding_window,
    ),
    mlp=MLPSpec("Qwen3MLP"),
    rotary=RotarySpec("Qwen3RotaryEmbedding"),
)
