"""Makes a decoder family's classes from its spec."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn
from transformers import pytorch_utils

from spotweld._blocks.decoder.attention import DecoderAttention
from spotweld._blocks.decoder.block import DecoderBlock
from spotweld._blocks.decoder.layers import Conv1D, DecoderRMSNorm
from spotweld._blocks.decoder.mlp import ACTIVATIONS, DecoderMLP
from spotweld._blocks.decoder.tables import RotaryEmbedding
from spotweld._blocks.family import Family, find_linears
from spotweld._blocks.linears import GELU_FORMS
from spotweld._blocks.norms import TORCH_NORMS
from spotweld._blocks.specs import DecoderSpec
from spotweld._blocks.sublayer import Sublayer
from spotweld._core.scheme import FP8_GROUP
from spotweld._patching.known import known_function
from spotweld._patching.replacing import derive
from spotweld.nn import QuantizedLinear


def build(spec: DecoderSpec) -> Family:
    modeling, attention, mlp = import_module(spec.modeling), spec.attention, spec.mlp

    def fused(name: str, mixin: type, **members: Any) -> dict[type, type]:
        stock = getattr(modeling, name, None)
        if not isinstance(stock, type):  # A release renamed it, or a patch made it a factory.
            return {}
        return {stock: derive(name, mixin, stock, **members)}

    gate_up = (mlp.gate_up,) if mlp.gate_up else tuple(filter(None, (mlp.gate, mlp.up)))
    is_gated = mlp.gate_up is not None or mlp.gate is not None
    parts = fused(mlp.class_name, DecoderMLP, _spec=mlp, _input_projections=gate_up)
    parts |= fused(
        attention.class_name,
        DecoderAttention,
        _spec=attention,
        _input_projections=attention.qkv,
        _modeling=modeling,
        _default_eager=staticmethod(_default_eager(modeling)),
    )
    if isinstance(spec.norm, str):
        parts |= fused(spec.norm, DecoderRMSNorm, _spec=spec)
    else:
        parts[spec.norm] = TORCH_NORMS[spec.norm]
    outside_blocks = [spec.final_norm, "lm_head"]
    if spec.rotary is not None:
        parts |= fused(spec.rotary.class_name, RotaryEmbedding, _spec=spec.rotary)
        outside_blocks.append(spec.rotary.name)
    if spec.conv1d:
        parts[pytorch_utils.Conv1D] = Conv1D
    linears = (
        *(f"{attention.name}.{name}" for name in (*attention.qkv, attention.out)),
        *(f"{mlp.name}.{name}" for name in (*gate_up, mlp.down)),
        *spec.cross_attention,
    )
    return Family(
        name=spec.name,
        blocks=fused(spec.block, DecoderBlock, _spec=spec),
        parts=parts,
        self_attention=attention.name,
        linears=linears,
        absorbed=tuple(
            kind for kind, name in ACTIVATIONS.items() if is_gated or name in GELU_FORMS
        ),
        outside_blocks=tuple(outside_blocks),
        finish=partial(_prepare_linears, spec, linears),
    )


def _default_eager(modeling: ModuleType) -> Any:
    """The family's eager attention, if we know its code and its models have no SDPA to choose."""
    own = (x for x in vars(modeling).values() if getattr(x, "__module__", "") == modeling.__name__)
    if all(getattr(x, "_supports_sdpa", True) for x in own):
        return None
    return known_function(modeling, "eager_attention_forward")


def _prepare_linears(spec: DecoderSpec, linears: tuple[str, ...], block: nn.Module) -> None:
    for module in block.modules():
        if isinstance(module, Sublayer):
            module.merge_projections()
        elif isinstance(module, Conv1D) and type(module.weight) is nn.Parameter:
            module.weight.data = module.weight.data.t().contiguous().t()
    if spec.norm_outliers:
        # With a scale for each group, an outlier is exact and costs only its own group precision.
        for path, layer in find_linears(block, linears):
            follows_norm = not path.endswith((spec.attention.out, spec.mlp.down))
            if follows_norm and isinstance(layer, QuantizedLinear):
                layer.input_scheme = FP8_GROUP
