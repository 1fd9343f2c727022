"""Qwen2-VL's language model: Qwen2. The model folds its three kinds of position into the tables."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Qwen2-VL",
    modeling="transformers.models.qwen2_vl.modeling_qwen2_vl",
    block="Qwen2VLDecoderLayer",
    norm="Qwen2VLRMSNorm",
    attention=AttentionSpec("Qwen2VLAttention", window=lambda attention: attention.sliding_window),
    mlp=MLPSpec("Qwen2MLP"),
    rotary=RotarySpec("Qwen2VLRotaryEmbedding", multimodal=True),
)
