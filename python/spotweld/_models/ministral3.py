"""Ministral 3: Mistral with queries that grow past the context that it was first trained on."""

from typing import Any

from torch import Tensor

from spotweld._blocks.specs import AttentionSpec, DecoderSpec, MLPSpec, RotarySpec


def _query_scale(config: Any, positions: Tensor) -> Any:
    rope = config.rope_parameters
    contexts = positions // rope["original_max_position_embeddings"]
    return 1 + rope["llama_4_scaling_beta"] * contexts.log1p()


SPEC = DecoderSpec(
    name="Ministral 3",
    modeling="transformers.models.ministral3.modeling_ministral3",
    block="Ministral3DecoderLayer",
    norm="Ministral3RMSNorm",
    attention=AttentionSpec(
        "Ministral3Attention",
        query_scale=_query_scale,
        window=lambda attention: getattr(attention.config, "sliding_window", None),
    ),
    mlp=MLPSpec("Ministral3MLP"),
    rotary=RotarySpec("Ministral3RotaryEmbedding"),
)
