"""Tells which function one of transformers' activation modules computes."""

from torch import nn
from transformers import activations

from spotweld.integrations._modules import is_direct

FUSABLE = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def fusable_name(activation: nn.Module) -> str | None:
    """Its name as an epilogue, or None if the module has to be called."""
    name = FUSABLE.get(type(activation))
    return name if name is not None and is_direct(activation, nn.Module) else None
