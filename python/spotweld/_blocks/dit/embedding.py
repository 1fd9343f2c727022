"""The embedding of the timestep, which computes each distinct timestep once."""

from typing import Any

import torch
from torch import Tensor, nn

from spotweld._core.dispatch import is_capturing
from spotweld.nn._hooks import is_observed


class TimestepEmbedding(nn.Module):
    """Wan 2.2 5B has a timestep for each token, but at most two distinct values among them.

    If all are equal, the result is a broadcast view, so the blocks' norms read one row of
    modulation instead of one for each token.
    """

    def forward(
        self,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
        timestep_seq_len: int | None = None,
    ) -> Any:
        context = (encoder_hidden_states, encoder_hidden_states_image)
        if timestep_seq_len is None or not self._can_deduplicate(timestep):
            return super().forward(timestep, *context, timestep_seq_len)
        distinct, indices = timestep.view(-1, timestep_seq_len).unique(return_inverse=True)
        temb, modulation, *embedded = super().forward(distinct, *context)
        if len(distinct) == 1:
            shape = (*indices.shape, -1)
            return temb.expand(shape), modulation.expand(shape), *embedded
        return temb[indices], modulation[indices], *embedded

    def _can_deduplicate(self, timestep: Tensor) -> bool:
        """`unique` waits for the GPU, which a graph cannot do. Hooks would see other shapes."""
        if torch.compiler.is_compiling() or type(timestep) is not Tensor or timestep.is_meta:
            return False
        if is_capturing(timestep):
            return False
        return not any(is_observed(module) for module in self.modules() if module is not self)
