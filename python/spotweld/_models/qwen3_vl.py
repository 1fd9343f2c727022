"""Qwen3-VL's language model: Qwen3 with no sliding window."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Qwen3-VL",
    modeling="transformers.models.qwen3_vl.modeling_qwen3_vl",
    block="Qwen3VLTextDecoderLayer",
    norm="Qwen3VLTextRMSNorm",
    attention=AttentionSpec("Qwen3VLTextAttention", qk_norm=("q_norm", "k_norm")),
    mlp=MLPSpec("Qwen3VLTextMLP"),
    rotary=RotarySpec("Qwen3VLTextRotaryEmbedding", multimodal=True),
)
