"""Makes a DiT family's classes from its spec."""

import copy
from functools import partial
from importlib import import_module
from typing import Any

from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models import activations, attention
from diffusers.models.normalization import FP32LayerNorm
from torch import nn

from spotweld._blocks.dit.attention import DiTAttention, DiTProcessor
from spotweld._blocks.dit.block import DiTBlock
from spotweld._blocks.dit.embedding import TimestepEmbedding
from spotweld._blocks.dit.feed_forward import FeedForward
from spotweld._blocks.family import Family
from spotweld._blocks.norms import RMSNorm
from spotweld._blocks.specs import DiTSpec
from spotweld._patching.known import unknown_code
from spotweld._patching.replacing import derive

_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")
_FUSED_PROJECTIONS = ("to_qkv", "to_kv", "to_added_kv")


def build(spec: DiTSpec) -> Family:
    modeling = import_module(spec.modeling)

    def fused(name: str, mixin: type, **members: Any) -> Any:
        return derive(name, mixin, getattr(modeling, name), **members)

    processor = fused(
        spec.processor, DiTProcessor, method="__call__", _spec=spec, _modeling=modeling
    )
    block = fused(spec.block, DiTBlock, _spec=spec, _processor_class=processor)
    parts = (
        processor,
        fused(spec.attention, DiTAttention, method=None, _processor_class=processor),
        fused(spec.embedding, TimestepEmbedding),
    )
    # diffusers' caches look blocks up by their exact class.
    metadata = TransformerBlockRegistry.get(block._stock_class)
    TransformerBlockRegistry.register(block, copy.copy(metadata))

    *attentions, feed_forward = spec.sublayers
    return Family(
        name=spec.name,
        blocks={block._stock_class: block},
        parts={
            nn.RMSNorm: RMSNorm,
            attention.FeedForward: FeedForward,
            **{part._stock_class: part for part in parts},
        },
        self_attention=attentions[0],
        linears=(
            *(f"{a}.{name}" for a in attentions for name in _PROJECTIONS + _FUSED_PROJECTIONS),
            *(f"{feed_forward}.net.{name}" for name in ("0.proj", "2")),
        ),
        absorbed=(FP32LayerNorm, activations.GELU),
        outside_blocks=(spec.embedding_name,),
        finish=partial(_swap_processors, processor),
    )


def _swap_processors(ours: Any, block: Any) -> None:
    for module in block.children():
        kind = type(getattr(module, "processor", None))
        if kind is ours._stock_class and unknown_code(kind, "__call__") is None:
            module.processor = copy.copy(module.processor)  # Other models may share the original.
            module.processor.__class__ = ours
