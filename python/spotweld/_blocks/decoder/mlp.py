"""A decoder's MLP, gated or plain."""

from typing import Any

from torch import Tensor, nn
from transformers import activations

from spotweld._blocks.linears import (
    GELU_FORMS,
    Activations,
    input_scheme,
    project,
    project_gated,
    project_merged,
    shared_input,
)
from spotweld._blocks.specs import MLPSpec
from spotweld._blocks.sublayer import Sublayer
from spotweld._core.dispatch import is_distributed
from spotweld._patching.modules import is_fusable, is_noop_dropout
from spotweld.activation import geglu, swiglu

ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
"""The activation modules that have a fused form, and its name. A plain MLP fuses only the GELUs."""


class DecoderMLP(Sublayer):
    """The three steps are separate methods, so that the block can free the input of each."""

    _spec: MLPSpec

    def forward(self, x: Activations) -> Any:
        return self.project_down(self.apply_gate(*self.project_up(x)))

    def project_up(self, x: Activations) -> tuple[Any, str | None]:
        """Gives `[gate, up]` and the activation's name, or the down projection's input and None."""
        spec, modules = self._spec, self._modules
        activation = modules[spec.activation]
        name = ACTIVATIONS.get(type(activation))
        if name is not None and not is_fusable(activation, nn.Module):
            name = None
        if spec.gate_up is None and spec.gate is None:
            if name not in GELU_FORMS:
                return activation(modules[spec.up](x)), None
            quant = input_scheme(modules[spec.down])
            return project(modules[spec.up], x, activation=name, quant=quant), None

        layers = self.input_projections()
        down = modules[spec.down]
        if name is not None and (gated := project_gated(layers, x, name, down)) is not None:
            return gated, None
        if len(layers) == 1:
            y = project(layers[0], x)
            if name is not None and not is_distributed(y):
                return y, name
            gate, up = y.chunk(2, -1)
            return activation(gate) * up, None
        if name is not None and (gate_up := project_merged(layers, x)) is not None:
            return gate_up, name
        x = shared_input(layers, x)
        return activation(layers[0](x)) * layers[1](x), None

    def apply_gate(self, x: Any, activation: str | None) -> Any:
        """Turns the result of `project_up` into the down projection's input."""
        if activation is None:
            return x
        quant: Any = input_scheme(self._modules[self._spec.down])
        if activation == "silu":
            return swiglu(x, quant=quant)
        return geglu(x, approximate=GELU_FORMS[activation], quant=quant)

    def project_down(self, x: Activations, residual: Tensor | None = None) -> Any:
        spec, modules = self._spec, self._modules
        if spec.dropout is None or is_noop_dropout(modules[spec.dropout]):
            return project(modules[spec.down], x, residual=residual)
        y = modules[spec.dropout](modules[spec.down](x))
        return y if residual is None else residual + y
