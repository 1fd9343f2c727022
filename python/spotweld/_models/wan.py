"""Wan 2.1 and 2.2, for video from text or from an image."""

from spotweld._blocks.specs import DiTSpec

SPEC = DiTSpec(
    name="Wan",
    modeling="diffusers.models.transformers.transformer_wan",
    model="WanTransformer3DModel",
    block="WanTransformerBlock",
    attention="WanAttention",
    processor="WanAttnProcessor",
    embedding="WanTimeTextImageEmbedding",
    embedding_name="condition_embedder",
    sublayers=("attn1", "attn2", "ffn"),
    norms=("norm1", "norm2", "norm3"),
    modulation_table="scale_shift_table",
    text_tokens=512,
)
