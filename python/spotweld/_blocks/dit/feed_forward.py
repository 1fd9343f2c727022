"""diffusers' feed-forward layer, with its GELU in the epilogue of the first matmul."""

from typing import Any

from diffusers.models import activations, attention
from torch import nn

from spotweld._blocks.linears import Activations, input_scheme, project
from spotweld._core.scheme import Scheme
from spotweld._patching.modules import is_fusable, is_noop_dropout
from spotweld._patching.replacing import replaces


@replaces(attention.FeedForward)
class FeedForward(attention.FeedForward):  # type: ignore[misc]
    def forward(self, hidden_states: Activations, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._is_fusable():
            return super().forward(hidden_states, *args, **kwargs)
        up, _, down = self.net
        activation = "gelu_tanh" if up.approximate == "tanh" else "gelu"
        return down(
            project(up.proj, hidden_states, activation=activation, quant=input_scheme(down))
        )

    def accepted_scheme(self) -> Scheme | None:
        """The scheme in which the input may arrive, or None if it must be a plain tensor."""
        return input_scheme(self.net[0].proj) if self._is_fusable() else None

    def _is_fusable(self) -> bool:
        net = self.net
        if len(net) != 3 or type(net[0]) is not activations.GELU:
            return False
        return is_fusable(net[0], nn.Module) and is_noop_dropout(net[1])
