"""Qwen2.5-VL's language model, which is that of Qwen2-VL under other names."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Qwen2.5-VL",
    modeling="transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    block="Qwen2_5_VLDecoderLayer",
    norm="Qwen2_5_VLRMSNorm",
    attention=AttentionSpec(
        "Qwen2_5_VLAttention", window=lambda attention: attention.sliding_window
    ),
    mlp=MLPSpec("Qwen2MLP"),
    rotary=RotarySpec("Qwen2_5_VLRotaryEmbedding", multimodal=True),
)
