"""Phi-3, and Phi-4, which uses its classes: Llama with merged projections."""

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec

SPEC = DecoderSpec(
    name="Phi-3",
    modeling="transformers.models.phi3.modeling_phi3",
    block="Phi3DecoderLayer",
    norm="Phi3RMSNorm",
    attention=AttentionSpec(
        "Phi3Attention",
        qkv=("qkv_proj",),
        window=lambda attention: getattr(attention.config, "sliding_window", None),
    ),
    mlp=MLPSpec("Phi3MLP", gate_up="gate_up_proj", activation="activation_fn"),
    rotary=RotarySpec("Phi3RotaryEmbedding"),
    residual_dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
)
