"""Arcee's AFM: Llama with no gate in its MLP. Spotweld does not ship this family."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec

SPEC = DecoderSpec(
    name="Arcee",
    modeling="transformers.models.arcee.modeling_arcee",
    block="ArceeDecoderLayer",
    norm="ArceeRMSNorm",
    attention=AttentionSpec("ArceeAttention"),
    mlp=MLPSpec("ArceeMLP", gate=None),
)
