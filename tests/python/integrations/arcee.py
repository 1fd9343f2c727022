"""Arcee's AFM: Llama with no gate in its MLP. Spotweld does not ship this family."""

from spotweld.integrations import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Arcee",
    modeling="transformers.models.arcee.modeling_arcee",
    block="ArceeDecoderLayer",
    norm="ArceeRMSNorm",
    attention=AttentionSpec("ArceeAttention"),
    mlp=MLPSpec("ArceeMLP", gate=None),
    rotary=RotarySpec("ArceeRotaryEmbedding"),
)
